"""What counts as a source of batches, and how its elements become tensors."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Tuple

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import checks
from autodist_ray.engine.builtin.data.iterators import elements_of
from autodist_ray.errors import ConfigError

Types = Tuple[object, ...]
"""The step's inputs, with a `tf.TypeSpec` for each tensor."""


def is_stream(source: Any) -> bool:
    if isinstance(source, (tf.data.Dataset, keras.utils.PyDataset)) or is_one_shot(source):
        return True
    is_whole = isinstance(source, (list, tuple, dict, str, bytes, range)) or tf.is_tensor(source)
    return isinstance(source, Iterable) and not is_whole and not hasattr(source, "__array__")


def is_one_shot(source: Any) -> bool:
    return hasattr(source, "get_next") or hasattr(source, "__next__")


def as_tensors(value: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if leaf is None or (tf.is_tensor(leaf) and not isinstance(leaf, (tf.Variable, keras.Variable))):
            return leaf
        try:
            return tf.convert_to_tensor(leaf)
        except (TypeError, ValueError):
            raise ConfigError(
                f"data_creator gave {checks.brief(leaf)}, which is not a tf.data.Dataset, an object with "
                "get_next(), an array, or a tuple of those."
            ) from None

    if isinstance(value, list) and all(isinstance(x, (int, float, np.number)) for x in tf.nest.flatten(value)):
        return convert(value)
    return tf.nest.map_structure(convert, value) if tf.nest.is_nested(value) else convert(value)


def iterate(source: Any) -> Iterator[Any]:
    if isinstance(source, keras.utils.PyDataset):
        yield from map(source.__getitem__, range(source.num_batches))
        source.on_epoch_end()
    elif hasattr(source, "get_next"):
        try:
            while True:
                yield source.get_next()
        except (StopIteration, tf.errors.OutOfRangeError):
            return
    else:
        yield from elements_of(source) if isinstance(source, tf.data.Dataset) else source


def rows_in(leaf: Any) -> int | None:
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows())
    return leaf.shape[0] if leaf is not None and leaf.shape.rank else None


def types_of(inputs: tuple[object, ...]) -> Types:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf), inputs)
