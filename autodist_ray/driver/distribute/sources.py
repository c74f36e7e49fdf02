"""Turns the data arguments of a Keras call into the batches that Keras would make, in a form that hosts can be sent."""

import functools
import uuid
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import keras
import numpy as np
import ray
import tensorflow as tf

from autodist_ray.common import checks
from autodist_ray.compat import keras_loops, pipeline_reads
from autodist_ray.data.iterators import elements_of
from autodist_ray.driver.distribute import pipeline
from autodist_ray.errors import ConfigError
from autodist_ray.payload.batches import ArrayRows, BlockRows, Columns, SentBatch, Slice, TensorBatch
from autodist_ray.payload.decoded import EncodedRows

_DEFAULT_BATCH_SIZE = 32


class BatchSource(NamedTuple):
    adapter: Any
    open_pass: Callable[[], Iterator[SentBatch]]
    captured: Sequence[tf.Tensor] = ()
    """What a pipeline's functions use, which may be variables of the model."""
    needs_spare_cpu: bool = False


def source_of(model: keras.Model, arguments: Mapping[str, Any]) -> BatchSource:
    """`arguments` are those that Keras would give to its data adapter."""
    if hasattr(arguments["x"], "iter_internal_ref_bundles"):
        return _of_ray_dataset(model, arguments)
    adapter = keras_loops.adapter_for(**arguments)
    arrays = keras_loops.take_arrays(adapter)
    dataset = adapter.get_tf_dataset()
    if arrays is None and (cut := pipeline.for_hosts(dataset)):
        head, function = cut
        encoded = functools.partial(_encoded, head, ray.put(function), function.token)
        return BatchSource(adapter, encoded, pipeline_reads.of_dataset(dataset))
    if arrays is None:
        given = lambda: (batch for batch in map(TensorBatch, elements_of(dataset)) if batch.rows)
        return BatchSource(adapter, given, pipeline_reads.of_dataset(dataset))
    stored, size = ray.put(arrays), adapter.batch_size
    # Taking an element from a dataset costs as much as a small step.
    options = tf.data.Options()
    options.autotune.enabled = False
    numbers = dataset.rebatch(size * max(4096 // size, 1)).with_options(options)

    def picked() -> Iterator[SentBatch]:
        for some in map(np.asarray, elements_of(numbers)):
            yield from (ArrayRows(stored, some[start : start + size]) for start in range(0, len(some), size))

    return BatchSource(adapter, picked)


def _encoded(dataset: tf.data.Dataset, function: ray.ObjectRef, token: str) -> Iterator[SentBatch]:
    columns = lambda batch: [tensor.numpy() for tensor in tf.nest.flatten(batch)]
    return (EncodedRows(function, token, columns(batch)) for batch in elements_of(dataset))


def _of_ray_dataset(model: keras.Model, arguments: Mapping[str, Any]) -> BatchSource:
    from autodist_ray.cluster.ray_data import shared

    names, bundles = shared.reader_of(arguments["x"])
    columns = _columns(model, names, arguments)
    size = checks.whole_number("batch_size", arguments.get("batch_size") or _DEFAULT_BATCH_SIZE, 1)

    def batches() -> Iterator[SentBatch]:
        slices, missing, nbytes = [], size, 0
        for bundle in bundles():
            for block, facts in zip(bundle.block_refs, bundle.metadata):
                start = 0
                while start < facts.num_rows:
                    taken = min(missing, facts.num_rows - start)
                    slices.append(Slice(block, start, start + taken))
                    start, missing, nbytes = (
                        start + taken,
                        missing - taken,
                        nbytes + facts.size_bytes * taken // facts.num_rows,
                    )
                    if not missing:
                        yield BlockRows(slices, columns, nbytes)
                        slices, missing, nbytes = [], size, 0
        if slices:
            yield BlockRows(slices, columns, nbytes)

    return BatchSource(keras_loops.Unsized(), batches, needs_spare_cpu=True)


def _columns(model: keras.Model, names: Sequence[str], arguments: Mapping[str, Any]) -> Columns:
    chosen = {}
    for role in ("y", "sample_weight"):
        given = arguments.get(role)
        chosen[role] = role if given is None and role in names and "x" in names else given
        for name in tf.nest.flatten([] if given is None else given):
            if not isinstance(name, str):
                raise ConfigError(f"With a Ray dataset, {role} names its columns. It cannot be {checks.brief(name)}.")
            if name not in names:
                raise ConfigError(f"The Ray dataset has no column {name!r}. {checks.suggestion(name, names)}")
    if arguments.get("class_weight") and (chosen["sample_weight"] or not isinstance(chosen["y"], str)):
        raise ConfigError("With a Ray dataset, class_weight needs one column as y, and no sample_weight.")
    rest = [name for name in names if name not in tf.nest.flatten(chosen)]
    inputs = getattr(model, "input", None)
    if isinstance(inputs, Mapping):
        x: object = {name: name for name in rest if name in inputs}
    elif "x" in rest or len(rest) == 1:
        x = "x" if "x" in rest else rest[0]
    else:
        x = {name: name for name in rest}
    if not x:
        raise ConfigError(f"The Ray dataset has no column for the model's inputs. It has {list(names)}.")
    weights = chosen["sample_weight"], arguments.get("class_weight")
    return Columns(x, chosen["y"], *weights, keras.config.floatx(), uuid.uuid4().hex)
