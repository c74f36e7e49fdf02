"""Turns the data arguments of a Keras call into the batches that Keras would make, in a form that hosts can be sent."""

import uuid
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import keras
import numpy as np
import ray
import tensorflow as tf

from autodist_ray.common import checks
from autodist_ray.compat import keras_loops, pipeline_reads
from autodist_ray.data.iterators import elements_of
from autodist_ray.driver.distribute.input.dealing import Hosts
from autodist_ray.driver.distribute.input.pipelines import route_of
from autodist_ray.errors import ConfigError
from autodist_ray.payload.batches import ArrayRows, BlockRows, Columns, SentBatch, Slice

_DEFAULT_BATCH_SIZE = 32


class Source(NamedTuple):
    adapter: Any
    open_pass: Callable[[], Iterator[SentBatch]]
    in_words: Callable[[], str]
    """How the data reaches the hosts."""
    captured: Sequence[tf.Tensor] = ()
    """What a pipeline's functions use, which may be variables of the model."""
    needs_spare_cpu: bool = False


def source_of(model: keras.Model, arguments: Mapping[str, Any], hosts: Hosts | None = None) -> Source:
    """`arguments` are those that Keras would give to its data adapter. Files may be dealt to `hosts`."""
    if hasattr(arguments["x"], "iter_internal_ref_bundles"):
        return _of_ray_dataset(model, arguments)
    adapter = keras_loops.adapter_for(**arguments)
    arrays = keras_loops.take_arrays(adapter)
    dataset = adapter.get_tf_dataset()
    if arrays is None:
        route = route_of(dataset, hosts)
        is_python = not isinstance(arguments["x"], tf.data.Dataset)
        in_words = (
            (lambda: "the driver reads the batches, and sends each host its rows") if is_python else route.in_words
        )
        return Source(adapter, route.open_pass, in_words, pipeline_reads.of_dataset(dataset))
    stored, size = ray.put(arrays), adapter.batch_size
    # Taking an element from a dataset costs as much as a small step.
    options = tf.data.Options()
    options.autotune.enabled = False
    numbers = dataset.rebatch(size * max(4096 // size, 1)).with_options(options)

    def picked() -> Iterator[SentBatch]:
        for some in map(np.asarray, elements_of(numbers)):
            yield from (ArrayRows(stored, some[start : start + size]) for start in range(0, len(some), size))

    return Source(adapter, picked, lambda: "each host has the arrays, and the driver sends the numbers of their rows")


def _of_ray_dataset(model: keras.Model, arguments: Mapping[str, Any]) -> Source:
    from autodist_ray.cluster.ray_data import reading

    names, bundles = reading.reader_of(arguments["x"])
    columns = _columns(model, names, arguments)
    size = checks.whole_number("batch_size", arguments.get("batch_size") or _DEFAULT_BATCH_SIZE, 1)

    def batches() -> Iterator[SentBatch]:
        return (
            BlockRows([Slice(*each) for each in own], columns, nbytes)
            for own, nbytes in reading.batches(bundles(), size)
        )

    in_words = "the hosts fetch the Ray dataset's blocks themselves"
    return Source(keras_loops.Unsized(), batches, lambda: in_words, needs_spare_cpu=True)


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
