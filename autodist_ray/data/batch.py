"""A batch of tensors and its types, and what counts as a source of batches."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Protocol, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.common import checks
from autodist_ray.compat.tf_internals import EagerTensor, eager_type
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.compiler.partition.split import Part, Role, Split
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.job import Data


class Sharding(NamedTuple):
    """How a step takes a batch."""

    trace: int
    """The number of the whole step that was traced for it."""
    split: Split | None
    """None if a replica's rows are the batch."""
    rows: int = 0
    """Of the global batch."""


class Batch(NamedTuple):
    inputs: tuple[Nest, ...]
    flat: list[tf.Tensor]
    rows: int
    sharding: Sharding | None = None


class BatchSource(Protocol):
    """What a replica's loop takes its batches from: its own data, or the shares that the driver has sent."""

    def next(self, wrap_around: bool) -> Batch | None:
        """None at the end of a pass. With `wrap_around`, the next pass begins instead."""

    def coming(self) -> Batch | None:
        """What `next` is likely to give. It raises nothing, and moves no position."""

    def begin(self) -> None:
        """A GPU is about to run a step, so the processor may start on the batches after `coming`."""

    def rows_by_rank(self, step: int) -> Sequence[int] | None:
        """Every replica's rows in that step of the chunk, if they are known without asking."""

    def rewind(self, collectives: Collectives) -> None:
        """Move to the start of a pass. All replicas call it together."""

    def abandon(self) -> None:
        """End a pass on this replica alone. A `rewind` must follow."""


def is_stream(source: Data) -> bool:
    if isinstance(source, (tf.data.Dataset, keras.utils.PyDataset)) or is_one_shot(source):
        return True
    is_whole = isinstance(source, (list, tuple, dict, str, bytes, range)) or tf.is_tensor(source)
    return isinstance(source, Iterable) and not is_whole and not hasattr(source, "__array__")


def is_one_shot(source: Data) -> bool:
    return hasattr(source, "get_next") or hasattr(source, "__next__")


def as_tensors(value: Nest) -> Any:
    def convert(leaf: tf.Tensor) -> Any:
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


def as_batch(inputs: tuple[Nest, ...], counted: Nest = None) -> Batch:
    """Its rows are those of the first tensor in `counted`, or else in the inputs."""
    flat = [leaf for leaf in tf.nest.flatten(inputs, expand_composites=True) if leaf is not None]
    return Batch(inputs, flat, first_rows(inputs if counted is None else counted))


def first_rows(tensors: Nest) -> int:
    for leaf in tf.nest.flatten(tensors):
        if type(leaf) is EagerTensor and len(facts := eager_type(leaf)) > 1:
            return facts[1]
        if isinstance(leaf, tf.RaggedTensor):
            return int(leaf.nrows())
        if leaf is not None and leaf.shape.rank:
            return leaf.shape[0] or 0
    return 1


def rows_of_types(types: Types) -> int | None:
    """None if the number is open, and 0 if the inputs are all scalars."""
    return next((spec.shape[0] for spec in tf.nest.flatten(types) if spec is not None and spec.shape.rank), 0)


def parts_of(types: Types, group_of: Callable[[int], int], first_free: int) -> tuple[Part, ...]:
    """For each tensor of a batch. `group_of` takes a number of rows, and each composite's entries get a new group."""
    parts, free = [], itertools.count(first_free)
    for spec in (spec for spec in tf.nest.flatten(types) if spec is not None):
        if isinstance(spec, tf.RaggedTensorSpec):
            parts += [Part(Role.ROWS, next(free)), Part(Role.ROW_SPLITS, group_of(spec.shape[0]))]
            parts += [Part(Role.INNER_SPLITS)] * (spec.ragged_rank - 1)
        elif isinstance(spec, tf.SparseTensorSpec):
            parts += [*[Part(Role.ROWS, next(free))] * 2, Part(Role.DENSE_SHAPE, group_of(spec.shape[0]))]
        else:
            parts.append(Part(Role.ROWS, group_of(spec.shape[0])) if spec.shape.rank else Part(Role.WHOLE))
    return tuple(parts)


def made_up(types: Types, of_ones: bool) -> Batch:
    """Zeros, or ones."""

    def filled(spec: tf.TypeSpec) -> Nest:
        make = tf.ones if of_ones and spec.dtype != tf.string else tf.zeros
        dense = make([1 if length is None else length for length in spec.shape], spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            lengths = [
                tf.fill([math.prod(dense.shape[:axis])], dense.shape[axis]) for axis in range(1, spec.ragged_rank + 1)
            ]
            values = tf.reshape(dense, [-1, *dense.shape[spec.ragged_rank + 1 :]])
            return tf.RaggedTensor.from_nested_row_lengths(values, lengths).with_row_splits_dtype(spec.row_splits_dtype)
        return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense

    return as_batch(tf.nest.map_structure(lambda spec: None if spec is None else filled(spec), types))


def emptied(batch: Batch) -> Batch:
    def without_rows(leaf: tf.Tensor) -> Nest:
        if leaf is None or not leaf.shape.rank or first_rows(leaf) != batch.rows:
            return leaf
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.slice(leaf, [0] * leaf.shape.rank, [0, *leaf.shape[1:]])
        return leaf[:0]

    return as_batch(tf.nest.map_structure(without_rows, batch.inputs))


def types_of(inputs: tuple[Nest, ...]) -> Types:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf), inputs)


def outline(nest: Nest) -> Hashable:
    """The nest without its tensors. `tf.nest` would take longer than a small step."""
    if type(nest) is EagerTensor:
        return False
    if isinstance(nest, (tuple, list)):
        return tuple([outline(item) for item in nest])
    if isinstance(nest, Mapping):
        return frozenset([(key, outline(item)) for key, item in nest.items()])
    return nest is None
