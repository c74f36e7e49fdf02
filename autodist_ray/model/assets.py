"""Model state that is not a variable: vocabularies, lookup tables, bin boundaries, and layers' arrays.

It becomes constants of the traced step, so a model must adopt it before it is traced.
"""

from __future__ import annotations

import base64
import functools
import hashlib
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.compat import tf_internals
from autodist_ray.errors import UnsupportedError
from autodist_ray.model.variables import ModelVariables, Table
from autodist_ray.protocol.job import Models

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
# Assets are kept in a checkpoint's manifest. A larger array is taken to be loaded from a file, and not drawn.
_MAX_ARRAY_BYTES = 16 << 20


class _Holder(NamedTuple):
    name: str
    kind: str
    read: Callable[[], object]
    write: Callable[[Any], None]


def read(models: Sequence[Models]) -> list[Asset]:
    return [Asset(holder.name, holder.kind, holder.read()) for holder in _holders(models)]


def adopt(models: Sequence[Models], assets: Sequence[Asset]) -> list[str]:
    """Returns the names of those that were different. With no assets, the models keep their own."""
    holders, replaced = list(_holders(models)) if assets else [], []
    if [holder.kind for holder in holders] != [asset.kind for asset in assets]:
        raise UnsupportedError(
            f"model_creator made the vocabularies and tables {[holder.name for holder in holders]} here, but the "
            f"model has {[asset.name for asset in assets]}. It must make the same model each time."
        )
    for holder, asset in zip(holders, assets):
        if holder.read() != asset.value:
            try:
                holder.write(asset.value)
            except (RuntimeError, ValueError, tf.errors.OpError) as error:
                raise UnsupportedError(
                    f"model_creator made the {holder.kind} of {holder.name} differently here, and it cannot take the "
                    f"chief's: {error} Make it the same each time, for instance by sorting or by seeding the sample."
                ) from None
            replaced.append(f"the {holder.kind} of {holder.name}")
    return replaced


def table_contents(keys: tf.Tensor, values: tf.Tensor) -> list[object]:
    """What a table exports, in an order that does not depend on how it was filled."""
    order = np.argsort(keys.numpy()) if keys.shape.rank == 1 else np.arange(len(keys))
    return [_encoded(keys.numpy()[order]), _encoded(values.numpy()[order])]


def table_digests(concrete: tf_internals.ConcreteFunction) -> list[str]:
    """Of the tables that a traced function looks things up in, wherever they are kept."""
    digests = []
    for handle, inner in concrete.graph.captures:
        find = next((op for op in inner.consumers() if op.type == "LookupTableFindV2"), None)
        if find is not None and handle.dtype == tf.resource:
            exported = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=find.get_attr("Tin"), Tvalues=find.get_attr("Tout")
            )
            digests.append(hashlib.sha256(repr(table_contents(*exported)).encode()).hexdigest()[:16])
    return digests


def _holders(models: Sequence[Models]) -> Iterator[_Holder]:
    found, bind = ModelVariables(models), functools.partial
    owners = {id(value): layer for layer in found.layers for value in vars(layer).values()}
    for layer in found.layers:
        if isinstance(layer, _LOOKUPS):
            if isinstance(layer.lookup_table, tf.lookup.StaticHashTable) and int(layer.lookup_table.size()):
                yield _Holder(layer.name, "vocabulary", bind(_vocabulary, layer), bind(_set_vocabulary, layer))
        elif isinstance(layer, keras.layers.Discretization):
            yield _Holder(
                layer.name, "bin boundaries", bind(_boundaries, layer), bind(setattr, layer, "bin_boundaries")
            )
        else:
            for name in [name for name, value in vars(layer).items() if _is_array(value)]:
                yield _Holder(f"{layer.name}.{name}", "array", bind(_array, layer, name), bind(_set_array, layer, name))
    for table in found.tables:
        owner = owners.get(id(table))
        if not isinstance(owner, _LOOKUPS):
            name = table.name if owner is None else owner.name
            yield _Holder(name, "lookup table", bind(_table, table), bind(_set_table, table))


def _vocabulary(layer: keras.layers.StringLookup) -> object:
    words = [np.asarray(word).item() for word in layer.get_vocabulary()]
    return [words, _encoded(np.asarray(layer.idf_weights)) if layer.output_mode == "tf_idf" else None]


def _set_vocabulary(layer: keras.layers.StringLookup, value: Sequence[Any]) -> None:
    words, weights = value
    layer.set_vocabulary(words, idf_weights=None if weights is None else _decoded(weights)[: len(words)])
    if layer.input_vocabulary is not None:
        # What `get_config`, and so `model.save`, would write.
        layer.input_vocabulary = words


def _boundaries(layer: keras.layers.Discretization) -> object:
    return None if layer.bin_boundaries is None else np.asarray(layer.bin_boundaries).tolist()


def _is_array(value: object) -> bool:
    """Such as the mean of an adapted `Normalization`, or a fixed random projection."""
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        value = np.asarray(value)
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "fiub"
        and value.ndim > 0
        and value.nbytes <= _MAX_ARRAY_BYTES
    )


def _array(layer: keras.Layer, name: str) -> object:
    return _encoded(np.asarray(getattr(layer, name)))


def _set_array(layer: keras.Layer, name: str, value: Sequence[Any]) -> None:
    values = _decoded(value)
    setattr(layer, name, tf.constant(values) if tf.is_tensor(getattr(layer, name)) else values)


def _table(table: Table) -> object:
    return table_contents(*table.export())


def _set_table(table: Table, value: Sequence[Any]) -> None:
    keys, values = (
        tf.constant(_decoded(each), dtype) for each, dtype in zip(value, (table.key_dtype, table.value_dtype))
    )
    if isinstance(table, tf.lookup.StaticHashTable):
        tf_internals.refill_table(table, keys, values)
    else:
        tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=values)


def _encoded(values: np.ndarray) -> list[object]:
    """Dtype, shape and data. Latin-1 keeps any bytes."""
    if values.dtype == object:
        return ["string", list(values.shape), [each.decode("latin-1") for each in values.reshape(-1)]]
    return [values.dtype.name, list(values.shape), base64.b64encode(values.tobytes()).decode()]


def _decoded(value: Sequence[Any]) -> np.ndarray:
    dtype, shape, data = value
    if dtype == "string":
        return np.array([each.encode("latin-1") for each in data], object).reshape(shape)
    return np.frombuffer(base64.b64decode(data), numpy_dtype(dtype)).reshape(shape).copy()
