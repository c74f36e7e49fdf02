"""Rewrites a `tf.data` pipeline so that the driver only chooses and reads the rows, and the hosts decode them.

    files.shuffle(n).map(read_and_decode).map(flip_at_random).batch(32)

becomes `files.shuffle(n).map(read).map(draw).batch(32)` here, and a function of one row that decodes and flips there.
A stage that is not known to commute with that function stays on the driver, with all before it.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from typing import NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compat.datasets import Stage, StageType, stages_of
from autodist_ray.compiler import fragments
from autodist_ray.compiler.fragments import Flat
from autodist_ray.payload.decoded import RowFunction

_MAX_CAPTURED_BYTES = 1 << 20
_REORDERING = (StageType.PREFETCH, StageType.REPEAT, StageType.TAKE, StageType.SKIP)


class _Cut(NamedTuple):
    """A dataset is `head` with `tail` applied to each row. With no `tail`, it is `head` itself."""

    head: tf.data.Dataset
    tail: Flat | None = None
    row: Sequence[tf.TensorSpec] = ()
    """What `tail` takes."""
    is_batched: bool = False


def for_hosts(dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, RowFunction] | None:
    """The driver's batches, and what makes a row of `dataset` from one of theirs. None if nothing costly can move."""
    if not any(stage.kind is StageType.MAP and fragments.is_costly(stage.function) for stage in stages_of(dataset)):
        return None
    try:
        return _rewritten(dataset)
    except (TypeError, ValueError, tf.errors.OpError) as error:  # Not every graph can be imported again.
        logger.info("The pipeline stays on the driver, as it could not be cut. %s", error)
        return None


def _rewritten(dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, RowFunction] | None:
    cut = _cut(dataset)
    if cut.tail is None or not cut.is_batched:
        return None
    rows = tf.nest.map_structure(lambda spec: tf.TensorSpec(spec.shape[1:], spec.dtype), dataset.element_spec)
    function = fragments.traced(cut.tail, cut.row)
    if not (fragments.is_costly(function) and _are_fixed(tf.nest.flatten(rows))) or function.captured_inputs:
        return None
    if _nbytes(cut.row) > _nbytes(tf.nest.flatten(rows)):
        return None  # The links would carry more.
    ops = fragments.whole(function)
    made = RowFunction(ops, cut.row, rows, hashlib.sha256(repr((ops, cut.row, rows)).encode()).hexdigest())
    return cut.head.with_options(dataset.options()), made


def _cut(dataset: tf.data.Dataset) -> _Cut:
    stage, uncut = Stage(dataset), _Cut(dataset)
    if not (stage.inputs and _are_plain(dataset) and all(map(_are_plain, stage.inputs))):
        return uncut
    if stage.kind is StageType.IN_MEMORY:
        return _zipped(list(map(_cut, stage.inputs))) or uncut
    # A seeded shuffle counts its passes, and one that is not repeated has drawn its order. A copy would know neither.
    is_fresh_shuffle = stage.kind is StageType.SHUFFLE and stage.reshuffles and not stage.is_seeded
    if not (is_fresh_shuffle or stage.kind in (*_REORDERING, StageType.OPTIONS, StageType.MAP, StageType.BATCH)):
        return uncut
    before = _cut(stage.inputs[0])
    if stage.kind is StageType.MAP:
        return _mapped(before, stage) or uncut
    if before.tail is None:
        return uncut
    if stage.kind is StageType.BATCH:
        can_batch = not (before.is_batched or stage.pads) and _are_fixed(before.row)
        return before._replace(head=stage.on(before.head), is_batched=True) if can_batch else uncut
    return before if stage.kind is StageType.OPTIONS else before._replace(head=stage.on(before.head))


def _mapped(before: _Cut, stage: Stage) -> _Cut | None:
    function, tail = stage.function, before.tail or list
    if before.tail is None and not fragments.is_costly(function):
        return None
    if any(each.dtype in (tf.resource, tf.variant) for each in function.captured_inputs):
        return None
    captured = [each.numpy() for each in function.captured_inputs]
    if sum(getattr(each, "nbytes", 0) for each in captured) > _MAX_CAPTURED_BYTES:
        return None
    ops = fragments.whole(function, with_shapes=not before.is_batched)
    apply = lambda tensors: ops([*tensors, *map(tf.constant, captured)])
    if before.is_batched:
        on_one_row = lambda row: [each[0] for each in apply([each[None] for each in tail(row)])]
        return before._replace(tail=on_one_row) if fragments.works_row_by_row(function) else None
    both = fragments.traced(lambda row: apply(tail(row)), tf.nest.flatten(before.head.element_spec))
    front, rest, between = fragments.halves(both)
    if not between or both.captured_inputs or any(spec.dtype in (tf.resource, tf.variant) for spec in between):
        return None
    if front is None:
        return _Cut(before.head, rest.__call__, between)
    read = tf.autograph.experimental.do_not_convert(lambda *element: tuple(front(tf.nest.flatten(element))))
    return _Cut(before.head.map(read, stage.parallel_calls), rest.__call__, between)


def _zipped(cuts: Sequence[_Cut]) -> _Cut | None:
    if all(cut.tail is None for cut in cuts) or any(cut.is_batched for cut in cuts):
        return None
    head = tf.data.Dataset.zip(tuple(cut.head for cut in cuts))
    return _Cut(head, functools.partial(_side_by_side, cuts), tf.nest.flatten(head.element_spec))


def _side_by_side(cuts: Sequence[_Cut], row: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    given = iter(row)
    parts = [list(itertools.islice(given, len(tf.nest.flatten(cut.head.element_spec)))) for cut in cuts]
    return [each for cut, part in zip(cuts, parts) for each in (cut.tail or list)(part)]


def _are_plain(dataset: tf.data.Dataset) -> bool:
    return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec))


def _are_fixed(specs: Sequence[tf.TensorSpec]) -> bool:
    return all(spec.shape.is_fully_defined() for spec in specs)


def _nbytes(specs: Sequence[tf.TensorSpec]) -> int:
    """Of their numbers. A file is smaller than what is decoded from it."""
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs if spec.dtype != tf.string)
