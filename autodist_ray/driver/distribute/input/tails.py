"""Decides what of a `tf.data` pipeline's maps can run on the hosts, and packs that as a `Tail`.

    files.shuffle(n).map(read_and_decode).map(flip_at_random).batch(32)

keeps the head `files.shuffle(n).map(read).map(draw).batch(32)`, and gives a tail that decodes and flips. Whatever reads
a file, draws a number, calls Python or uses a variable stays at its place in the head, so the batches are the script's
own.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from dataclasses import replace
from typing import NamedTuple, Sequence

import ray
import tensorflow as tf

from autodist_ray.compat import datasets
from autodist_ray.compat.datasets import Stage, StageType
from autodist_ray.compiler import fragments
from autodist_ray.compiler.fragments import Flat, Fragment
from autodist_ray.compiler.ir import Nest
from autodist_ray.data.cutting import CannotMove, Cut, Cutter, Link, has_one_shape
from autodist_ray.payload.decoded import RowMap, Tail, TailRef
from autodist_ray.payload.tables import contents_of, is_static_table

# A seeded shuffle is copied through its dataset's graph, which holds the arrays beneath it.
_MOST_SERIALIZED_BYTES = 256 << 20
_HANDLES = (tf.resource, tf.variant)


class ForHosts(Cutter[Flat]):
    """Each level of its tail is one function of flat tensors.

    With `keeps_rows`, the head's batches are plain stacks of rows, even where no map comes before the batch.
    """

    def __init__(self, keeps_rows: bool = False) -> None:
        self._keeps_rows = keeps_rows

    def of_base(self, stage: Stage) -> Cut[Flat]:
        cuts = list(map(self.cut, stage.inputs))
        if not any(cut.has_tail for cut in cuts):
            return Cut(stage.dataset, stopped_by=next((cut.stopped_by for cut in cuts if cut.stopped_by), ""))
        is_zip = stage.kind is StageType.IN_MEMORY and all(map(_is_dense, (stage.dataset, *stage.inputs)))
        if not is_zip or any(cut.batch and cut.has_tail for cut in cuts):
            return Cut(stage.dataset, stopped_by=f"its {stage.name}")
        head = tf.data.Dataset.zip(tuple(cut.head for cut in cuts))
        return Cut(head, row_maps=(functools.partial(_side_by_side, cuts),))

    def with_map(self, before: Cut[Flat], stage: Stage) -> Cut[Flat]:
        if not _is_dense(before.head):
            raise CannotMove("a map of ragged or sparse tensors")
        earlier = before.batch_maps if before.batch else before.row_maps
        own = fragments.whole(stage.function, with_shapes=not before.batch)
        late, passed = _mapped_rows(before), _raw_columns(before)
        specs = [*late, *map(_with_any_rows if before.batch else _as_it_is, _specs(before.head)[passed:])]
        both = fragments.traced(lambda tensors: own(earlier[0](tensors) if earlier else tensors), specs)
        halves = fragments.halves(both, len(late), _can_copy)
        if halves is None or (halves.front and fragments.is_costly(halves.front) and before.has_tail):
            raise CannotMove("a map that draws, calls Python or uses a variable on values that earlier maps have made")
        if not (late or halves.between) or any(spec.dtype in _HANDLES for spec in halves.between):
            raise CannotMove("a map that calls Python or uses a variable")
        if front := halves.front:

            @tf.autograph.experimental.do_not_convert
            def stays(*element: Nest) -> tuple[tf.Tensor, ...]:
                flat = tf.nest.flatten(element)
                return (*flat[:passed], *front(flat[passed:]))

            before = before.followed_by(stage, before.head.map(stays, stage.parallel_calls))
        rest = (halves.rest.__call__,)
        return replace(before, batch_maps=rest) if before.batch else replace(before, row_maps=rest)

    def copy_of(self, stage: Stage, source: tf.data.Dataset) -> tf.data.Dataset:
        if source is stage.inputs[0]:
            return stage.dataset
        if stage.kind is not StageType.SHUFFLE or (stage.reshuffles and not stage.is_seeded):
            return stage.on(source)
        # The script may have read its dataset before, and may read it again.
        if datasets.array_bytes(stage.dataset) > _MOST_SERIALIZED_BYTES:
            raise CannotMove("its seeded shuffle of large arrays")
        try:
            return stage.shuffled_in_turn(source)
        except tf.errors.OpError:
            raise CannotMove("its seeded shuffle of rows that Python makes") from None

    def ready_for_batch(self, before: Cut[Flat], stage: Stage) -> Cut[Flat]:
        if not (before.row_maps or (self._keeps_rows and (stage.pads or not has_one_shape(before.head)))):
            return before
        if not (_is_dense(before.head) and _is_dense(stage.inputs[0])):
            raise CannotMove("its batch of ragged or sparse tensors")
        row_map, specs = _row_map(before), _specs(before.head)
        if has_one_shape(before.head):
            return replace(before, row_maps=(row_map,))
        packing = before.head.map(tf.autograph.experimental.do_not_convert(lambda *row: _packed(row, specs)))
        return replace(before.followed_by(stage, packing), row_maps=(lambda row: row_map(_unpacked(row, specs)),))


class Sendable(NamedTuple):
    tail: Tail
    works_by_rows: bool
    why_no_gain: str
    """Empty if running it on the hosts is worth while."""

    def sent(self, dataset: tf.data.Dataset) -> TailRef:
        return TailRef(ray.put(self.tail), self.tail.token, dataset.element_spec, self.works_by_rows)


def tail_of(cut: Cut[Flat], dataset: tf.data.Dataset) -> Sendable:
    """Raises `CannotMove` if the hosts could not share its batches by rows."""
    takes, gives = list(map(_with_any_rows, _specs(cut.head))), tf.nest.flatten(dataset.element_spec)
    if not (_is_dense(dataset) and _is_dense(cut.head) and all(spec.shape.rank for spec in (takes[0], *gives))):
        raise CannotMove("its batches of ragged or sparse tensors, or of unknown ranks")
    passed, of_rows, of_batch, works_by_rows = _raw_columns(cut), None, None, True
    if cut.batch and cut.row_maps:
        row = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in takes[:passed]]
        ops = _for_sending(fragments.whole(fragments.traced(cut.row_maps[0], row)))
        of_rows = RowMap(ops, passed, _specs(cut.batch.inputs[0]), cut.batch.padding if cut.batch.pads else None)
        works_by_rows = passed == len(takes) and all(spec.shape[1:].is_fully_defined() for spec in _mapped_rows(cut))
    for function in cut.batch_maps if cut.batch else cut.row_maps:
        traced = fragments.traced(function, [*_mapped_rows(cut), *takes[passed:]])
        of_batch = _for_sending(fragments.whole(traced, with_shapes=False))
        has_front = any(link.stage.kind is StageType.MAP for link in _after_the_batch(cut))
        works_by_rows &= bool(cut.batch) and not has_front and fragments.works_row_by_row(traced)
    works_by_rows &= all(spec.shape[1:].is_fully_defined() for spec in gives)
    parts = [each for each in (of_rows and of_rows.ops, of_batch) if each]
    why_no_gain = ""
    if not fragments.is_costly(*parts):
        why_no_gain = cut.stopped_by or "maps that cost too little to move"
    elif _row_bytes(takes) > _row_bytes(gives) and all(spec.shape[1:].is_fully_defined() for spec in gives):
        why_no_gain = "maps that make its rows smaller"
    return Sendable(Tail(takes, of_rows, of_batch, _token(takes, of_rows, parts)), works_by_rows, why_no_gain)


def _after_the_batch(cut: Cut[Flat]) -> Sequence[Link]:
    return list(itertools.takewhile(lambda link: link.stage is not cut.batch, reversed(cut.links)))


def _raw_columns(cut: Cut[Flat]) -> int:
    """How many of the head's tensors are rows that the tail maps and joins."""
    if not (cut.batch and cut.row_maps):
        return 0
    return len(_specs(next(link.made for link in reversed(cut.links) if link.stage is cut.batch)))


def _mapped_rows(cut: Cut[Flat]) -> list[tf.TensorSpec]:
    """What it makes of them."""
    return list(map(_with_any_rows, _specs(cut.batch.dataset))) if cut.batch and cut.row_maps else []


def _row_map(cut: Cut[Flat]) -> Flat:
    return cut.row_maps[0] if cut.row_maps else list


def _side_by_side(cuts: Sequence[Cut[Flat]], row: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    given = iter(row)
    parts = [list(itertools.islice(given, len(_specs(cut.head)))) for cut in cuts]
    return [each for cut, part in zip(cuts, parts) for each in _row_map(cut)(part)]


def _packed(row: Nest, specs: Sequence[tf.TensorSpec]) -> tuple[tf.Tensor, ...]:
    """A tensor whose shape varies becomes one string, so that rows can be stacked."""
    pairs = zip(tf.nest.flatten(row), specs)
    return tuple(each if spec.shape.is_fully_defined() else tf.io.serialize_tensor(each) for each, spec in pairs)


def _unpacked(row: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    return [
        each if spec.shape.is_fully_defined() else tf.ensure_shape(tf.io.parse_tensor(each, spec.dtype), spec.shape)
        for each, spec in zip(row, specs)
    ]


def _can_copy(captured: tf.Tensor) -> bool:
    return is_static_table(captured) if captured.dtype is tf.resource else captured.dtype is not tf.variant


def _for_sending(ops: Fragment) -> Fragment:
    return ops._replace(captured=[contents_of(each) if each.dtype is tf.resource else each for each in ops.captured])


def _token(takes: Sequence[tf.TensorSpec], of_rows: RowMap | None, parts: Sequence[Fragment]) -> str:
    digest = hashlib.sha256(repr((takes, of_rows and of_rows[1:3], [part[:3] for part in parts])).encode())
    for tensor in tf.nest.flatten([[part.captured for part in parts], (of_rows and of_rows.padding) or ()]):
        digest.update(tf.io.serialize_tensor(tensor).numpy())
    return digest.hexdigest()


def _specs(dataset: tf.data.Dataset) -> list[tf.TensorSpec]:
    return tf.nest.flatten(dataset.element_spec)


def _as_it_is(spec: tf.TensorSpec) -> tf.TensorSpec:
    return spec


def _with_any_rows(spec: tf.TensorSpec) -> tf.TensorSpec:
    return (
        tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
        if isinstance(spec, tf.TensorSpec) and spec.shape.rank
        else spec
    )


def _is_dense(dataset: tf.data.Dataset) -> bool:
    return all(isinstance(spec, tf.TensorSpec) and spec.dtype not in _HANDLES for spec in _specs(dataset))


def _row_bytes(specs: Sequence[tf.TensorSpec]) -> int:
    """Of their numbers, as far as shapes tell. A file is smaller than what is decoded from it."""
    numbers = [spec for spec in specs if spec.dtype != tf.string and spec.shape.rank]
    return sum((spec.shape[1:].num_elements() or 0) * spec.dtype.size for spec in numbers)
