"""Works out the joined batch of replicas that each read their own, without moving its rows."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat.tf_internals import eager_type
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.partition.split import Part, Role, Split
from autodist_ray.data.batch import Batch, parts_of, rows_of_types
from autodist_ray.errors import UnsupportedError


class Joined(NamedTuple):
    types: Types
    split: Split
    flat: Sequence[tf.Tensor] | None
    """This replica's tensors as the step takes them. None if they are its batch's own."""


def can_join(types: Types) -> bool:
    """Not if its tensors differ in length, as a graph's nodes and edges do: they may hold places in each other."""
    return len({spec.shape[0] for spec in tf.nest.flatten(types) if spec is not None and spec.shape.rank}) == 1


def assumed(by_rank: Sequence[Types]) -> tuple[Types, Split]:
    """The first joined batch, from types alone. The entries of sparse and ragged tensors are not counted."""
    rows = tuple(rows_of_types(types) or 0 for types in by_rank)
    parts = parts_of(by_rank[0], lambda _: 0, 1)
    groups = max(part.group for part in parts)
    return _joined_types(by_rank, sum(rows)), Split(parts, (rows, *[(2,) * len(rows)] * groups))


def message(batch: Batch | None) -> list[np.ndarray]:
    """What the other replicas must know of a batch: its dtypes and shapes, and what places its entries."""
    if batch is None:
        return []
    facts = [number for tensor in batch.flat for each in [eager_type(tensor)] for number in (len(each), *each)]
    placing = []
    for leaf in tf.nest.flatten(batch.inputs) if len(batch.flat) > 1 else ():
        if isinstance(leaf, tf.RaggedTensor):
            placing += leaf.nested_row_splits
        elif isinstance(leaf, tf.SparseTensor):
            placing.append(leaf.dense_shape)
    return [np.array([batch.rows, *facts], np.int64), *(tensor.numpy() for tensor in placing)]


def join(like: Types, own: Batch | None, sent: Sequence[Sequence[np.ndarray]], rank: int) -> Joined:
    """`sent` has each rank's `message`, and some have rows. `like` are the types of any batch of the same structure."""
    rows = tuple(int(each[0][0]) if each else 0 for each in sent)
    ranks = [at for at, count in enumerate(rows) if count]
    shapes = {at: _shapes(sent[at][0][1:].tolist()) for at in ranks}
    parts = parts_of(like, lambda _: 0, 1)
    if len({tuple((each[0], len(each)) for each in shapes[at]) for at in ranks}) > 1 or len(shapes[ranks[0]]) != len(
        parts
    ):
        raise UnsupportedError("The replicas' batches differ in their dtypes or structure, so they cannot be joined.")
    lengths = {0: rows}
    for place, part in enumerate(parts):
        if part.role is Role.ROWS:
            found = tuple(shapes[at][place][1] if at in ranks else 0 for at in range(len(sent)))
            if lengths.setdefault(part.group, found) != found:
                raise UnsupportedError("A batch's tensors differ in length, though those of the first batch did not.")
    first = shapes[ranks[0]]
    flat = list(own.flat) if own and rows[rank] else list(map(_without_rows, first, parts))
    by_rank = [_types(like, shapes[at], sent[at][1:]) for at in ranks]
    types = _joined_types(by_rank, sum(rows))
    placing = zip(*(sent[at][1:] for at in ranks))
    for place, part in enumerate(parts):
        if part.role is Role.DENSE_SHAPE:
            whole = np.max(next(placing), axis=0)
            flat[place - 2] += [sum(rows[:rank]), *[0] * (len(whole) - 1)]
            flat[place] = tf.constant([sum(rows), *whole[1:]], tf.int64)
        elif part.role in (Role.ROW_SPLITS, Role.INNER_SPLITS):
            counts = np.concatenate([[0], *map(np.diff, next(placing))])
            flat[place] = tf.constant(np.cumsum(counts), flat[place].dtype)
    is_own = bool(rows[rank]) and len(lengths) == 1
    return Joined(types, Split(parts, tuple(lengths.values())), None if is_own else flat)


def _shapes(facts: list[int]) -> list[list[int]]:
    """For each tensor, the number of its dtype and then its shape."""
    found = []
    while facts:
        found.append(facts[1 : 1 + facts[0]])
        facts = facts[1 + facts[0] :]
    return found


def _without_rows(facts: Sequence[int], part: Part) -> tf.Tensor:
    dtype, *shape = facts
    return tf.zeros([0, *shape[1:]] if part.role is Role.ROWS else shape, tf.as_dtype(dtype))


def _types(like: Types, shapes: Sequence[Sequence[int]], placing: Sequence[np.ndarray]) -> Types:
    """Of another replica's batch."""
    tensors, placed = iter(shapes), iter(placing)

    def of(spec: tf.TypeSpec | None) -> tf.TypeSpec | None:
        if spec is None:
            return None
        dtype, *shape = next(tensors)
        if isinstance(spec, tf.SparseTensorSpec):
            dtype, _ = next(tensors)[0], next(tensors)
            return tf.SparseTensorSpec(next(placed).tolist(), tf.as_dtype(dtype))
        if isinstance(spec, tf.RaggedTensorSpec):
            for _ in range(spec.ragged_rank):
                next(tensors), next(placed)
            return _with_shape(spec, [*spec.shape[: spec.ragged_rank + 1], *shape[1:]])
        return tf.TensorSpec(shape, tf.as_dtype(dtype))

    return tf.nest.map_structure(of, like)


def _joined_types(by_rank: Sequence[Types], rows: int) -> Types:
    """An axis on which replicas differ is open, and each keeps its own length. A sparse tensor takes the longest."""

    def joined(*specs: tf.TypeSpec) -> tf.TypeSpec | None:
        if specs[0] is None or not specs[0].shape.rank:
            return specs[0]
        differing = max if isinstance(specs[0], tf.SparseTensorSpec) else lambda _: None
        rest = [sizes[0] if len(set(sizes)) == 1 else differing(sizes) for sizes in zip(*(x.shape[1:] for x in specs))]
        return _with_shape(specs[0], [rows, *rest])

    return tf.nest.map_structure(joined, *by_rank)


def _with_shape(spec: tf.TypeSpec, shape: Sequence[int | None]) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
