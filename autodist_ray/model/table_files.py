"""Under `distribute()`, the driver keeps a large `ShardedEmbedding`, and its optimizers' state, in temporary files.

They are ordinary variables whose memory is mapped. Making, saving and loading them goes a few rows at a time.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import weakref
from typing import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint import mapped
from autodist_ray.checkpoint.state import Entry
from autodist_ray.compat import keras_stores
from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compat.keras_stores import Store
from autodist_ray.compat.patches import PatchSet
from autodist_ray.model import tables, variable_files

Rows = Callable[[int, int], np.ndarray]
"""Those from a start to a stop."""
_blocks: list[None] = []
_tables: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """For the tables, and the other large variables, that are made meanwhile."""
    _blocks.append(None)
    try:
        with variable_files.in_use():
            yield
    finally:
        _blocks.pop()


def takes(shape: Sequence[int], dtype: str) -> bool:
    is_large = math.prod(shape) * tf.as_dtype(dtype).size >= mapped.MAPPED_FROM_BYTES
    is_mappable = dtype in ("float16", "float32", "float64")
    return bool(_blocks) and is_large and is_mappable and not tables.are_left_unallocated()


def keep(table: keras.Variable, rows: Rows) -> None:
    """Give an unallocated table its rows. Keras stays patched for as long as it lives, so it can be saved later."""
    with tf.init_scope():
        raw(table).assign(_tensor_of(table.shape, table.dtype, rows))
    _tables[id(table)], patches = table, contextlib.ExitStack()
    patches.enter_context(_PATCHES.applied())
    weakref.finalize(table, patches.close).atexit = False
    variable_files.stay_patched_for(table)


def save(variables: Sequence[keras.Variable], store: Store) -> None:
    """As Keras's `save_own_variables`."""
    for number, variable in enumerate(variables):
        if _is_like_a_table(variable.shape) and keras_stores.is_plain(store):
            values = np.asarray(memoryview(raw(variable).value()))
            dataset = keras_stores.new_dataset(store, str(number), values.shape, values.dtype)
            for start, stop in mapped.pieces(Entry("", values.shape, values.dtype.name)):
                dataset[start:stop] = values[start:stop]
        else:
            store[str(number)] = variable.numpy()


class Loading:
    """For Keras's `load_own_variables`: a store that gives what has a table's shape as a mapped tensor."""

    def __init__(self, store: Store) -> None:
        self._store, self.keys = store, store.keys

    def __getitem__(self, key: str) -> np.ndarray | tf.Tensor:
        dataset = keras_stores.dataset(self._store, key) if keras_stores.is_plain(self._store) else None
        if dataset is None or dataset.dtype.kind != "f" or not _is_like_a_table(dataset.shape):
            return self._store[key]
        return _tensor_of(dataset.shape, dataset.dtype.name, lambda start, stop: dataset[start:stop])


def _is_like_a_table(shape: Sequence[int]) -> bool:
    return any(tuple(table.shape) == tuple(shape) for table in list(_tables.values()))


def _tensor_of(shape: Sequence[int], dtype: str, rows: Rows | None) -> tf.Tensor:
    with tf.init_scope():
        return tf.experimental.dlpack.from_dlpack(mapped.of_rows(Entry("", tuple(shape), dtype), rows).__dlpack__())


def _new_slot(original: Handler, optimizer: keras.Optimizer, *args: object, **kwargs: object) -> keras.Variable:
    given = inspect.signature(original).bind(optimizer, *args, **kwargs).arguments
    shape, initializer = given["shape"], keras.initializers.get(given.get("initializer", "zeros"))
    is_constant = type(initializer) in (keras.initializers.Zeros, keras.initializers.Constant)
    if not (is_constant and _is_like_a_table(shape)) or np.ndim(value := getattr(initializer, "value", 0)):
        return original(optimizer, *args, **kwargs)

    def create(next_creator: Callable[..., tf.Variable], **settings: str) -> tf.Variable:
        dtype = tf.as_dtype(settings["dtype"]).name
        filled = lambda start, stop: np.full((stop - start, *shape[1:]), value, dtype)
        variable = tables.unallocated_variable(shape, dtype, settings["name"], False)
        with tf.init_scope():
            variable.assign(_tensor_of(shape, dtype, filled if value else None))
        return variable

    with tf.variable_creator_scope(create):
        return original(optimizer, *args, **kwargs)


def _save_optimizer(original: Handler, optimizer: keras.Optimizer, store: Store) -> None:
    save(optimizer.variables, store)


def _load_optimizer(original: Handler, optimizer: keras.Optimizer, store: Store) -> None:
    original(optimizer, Loading(store))


def _patched(event: str, original: Handler) -> Handler:
    own: dict[str, Handler] = {
        "slot": _new_slot,
        "save": _save_optimizer,
        "load": _load_optimizer,
    }

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return own[event](original, *args, **kwargs)

    return patched


_PATCHES = PatchSet("table_files", _patched)
