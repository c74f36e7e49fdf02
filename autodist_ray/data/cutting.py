"""Cuts a `tf.data` pipeline in two, so that batches are chosen before its maps have run on them.

    files.shuffle(n).map(decode).batch(32).map(scale)

has the *head* `files.shuffle(n).batch(32)`, which chooses the rows, and a *tail* that decodes each row of such a batch
and then scales the batch. Shuffling, repeating and batching do not look at the elements, so the maps can come after
them. Any other stage is left as it is, with all beneath it. That is the head's *base*.

A trainer's replica uses the cut to skip the other replicas' batches, and `distribute()` to run the tail on the hosts.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import tensorflow as tf

from autodist_ray.compat.datasets import Stage, StageType

M = TypeVar("M")
_ORDERING = (StageType.SHUFFLE, StageType.REPEAT, StageType.TAKE, StageType.SKIP, StageType.BATCH)
_FOR_SPEED = (StageType.PREFETCH, StageType.OPTIONS)
_ALL = 1 << 62


class Link(NamedTuple):
    """A stage of the script's, and the head up to the stage's place in it."""

    stage: Stage
    made: tf.data.Dataset


@dataclass(frozen=True)
class Cut(Generic[M]):
    """`M` is the form in which a cutter keeps a map."""

    base: tf.data.Dataset
    links: tuple[Link, ...] = ()
    row_maps: tuple[M, ...] = ()
    """For each row of a batch of the head. With no `batch`, for each of its elements."""
    batch: Stage | None = None
    """It joins those rows."""
    batch_maps: tuple[M, ...] = ()
    stopped_by: str = ""
    """What has kept maps in the base, if anything has."""

    @property
    def head(self) -> tf.data.Dataset:
        return self.links[-1].made if self.links else self.base

    @property
    def has_tail(self) -> bool:
        return bool(self.row_maps or self.batch_maps)

    def followed_by(self, stage: Stage, made: tf.data.Dataset) -> Cut[M]:
        return replace(self, links=(*self.links, Link(stage, made)))


class CannotMove(Exception):
    """The maps so far cannot move past a stage. The message names it."""


class Cutter(abc.ABC, Generic[M]):
    """A subclass says what it can take into the tail."""

    def cut(self, dataset: tf.data.Dataset) -> Cut[M]:
        stage = Stage(dataset)
        if stage.kind not in (StageType.MAP, *_ORDERING, *_FOR_SPEED):
            return self.of_base(stage)
        (source,) = stage.inputs
        before = self.cut(source)
        try:
            return self._past(before, stage)
        except CannotMove as why:
            stopped_by = str(why) if before.has_tail or stage.kind is StageType.MAP else before.stopped_by
        try:
            return self._past(Cut(source, stopped_by=stopped_by), stage)
        except CannotMove:
            return Cut(dataset, stopped_by=stopped_by)

    @abc.abstractmethod
    def with_map(self, before: Cut[M], stage: Stage) -> Cut[M]:
        """It may raise `CannotMove`, as the next three may."""

    def of_base(self, stage: Stage) -> Cut[M]:
        return Cut(stage.dataset)

    def copy_of(self, stage: Stage, source: tf.data.Dataset) -> tf.data.Dataset:
        """A stage that orders elements, for the head."""
        return stage.on(source)

    def ready_for_batch(self, before: Cut[M], stage: Stage) -> Cut[M]:
        """The head's rows are batched before their maps, so they must have one shape."""
        if before.row_maps and not has_one_shape(before.head):
            raise CannotMove(f"its {stage.name} of rows that differ in shape")
        return before

    def _past(self, before: Cut[M], stage: Stage) -> Cut[M]:
        if stage.kind is StageType.MAP:
            return self.with_map(before, stage)
        if stage.kind in _FOR_SPEED:
            return before
        if stage.kind is not StageType.BATCH:
            return before.followed_by(stage, self.copy_of(stage, _unfused(before, stage)))
        if before.batch:
            raise CannotMove("its second batch")
        before = self.ready_for_batch(before, stage)
        head = before.head
        batched = head.batch(stage.count, stage.drops_remainder) if before.row_maps else self.copy_of(stage, head)
        return replace(before.followed_by(stage, batched), batch=stage)


def has_one_shape(dataset: tf.data.Dataset) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs)


def _unfused(before: Cut[M], stage: Stage) -> tf.data.Dataset:
    """TensorFlow fuses a `repeat` with a `shuffle` just beneath it, which then draws other seeds.

    So where the script has a stage between the two, the head gets one too.
    """
    last = before.links[-1].stage if before.links else None
    if stage.kind is not StageType.REPEAT or last is None or last.kind is not StageType.SHUFFLE:
        return before.head
    return before.head.take(_ALL) if last.is_seeded and stage.inputs[0] is not last.dataset else before.head
