"""Reads a `tf.data` pipeline from any place in any pass. Batches that are skipped are dropped before its maps run."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat import datasets, hooks
from autodist_ray.compat.datasets import Stage, StageType
from autodist_ray.compiler.ir import Nest
from autodist_ray.data.cutting import Cut, Cutter
from autodist_ray.data.iterators import elements_of

_FREE = (StageType.IN_MEMORY, StageType.BATCH, StageType.TAKE, StageType.SKIP, StageType.OPTIONS, StageType.PREFETCH)
# How far apart the passes of an endless `repeat` start, in openings of the shuffles beneath it.
_OPENINGS_A_PASS = 1 << 32


class _WholeMaps(Cutter[Stage]):
    """The tail stays in this process, so it can take any map as it is."""

    def with_map(self, before: Cut[Stage], stage: Stage) -> Cut[Stage]:
        if before.batch:
            return replace(before, batch_maps=(*before.batch_maps, stage))
        return replace(before, row_maps=(*before.row_maps, stage))


class Pipeline:
    """A `Reader` of a dataset. `tick` is called for each batch that has to be read only to be skipped."""

    def __init__(self, dataset: tf.data.Dataset, tick: Callable[[], None]) -> None:
        self.dataset, self._tick = dataset, tick
        self.cardinality = self.length = int(dataset.cardinality())
        cut = _WholeMaps().cut(dataset)
        self.base, self.maps, self._batch = cut.base, [*cut.row_maps, *cut.batch_maps], cut.batch
        self._row_maps = list(cut.row_maps) if cut.batch else []
        self._lower = [link.stage for link in cut.links]
        self._upper: list[Stage] | None = None
        self._chain = [cut.base, *(link.made for link in cut.links)]
        """The base, then what each of the lower stages makes of it."""
        self.can_seek = self._is_seekable()
        self._opened = 0
        self._is_as_given = True

    def open(self, passes: int, index: int, stride: int) -> Iterator[Nest]:
        self._is_as_given &= (passes, index, stride) == (self._opened, 0, 1)
        if self._is_as_given:
            self._opened += 1
            return self._counted(elements_of(self.dataset), 0, 1)
        if self.can_seek:
            self.length = self.cardinality
            lower = self._seek(len(self._lower), passes, index)
            return elements_of(self._finished(lower.shard(stride, 0) if stride > 1 else lower))
        self._catch_up(passes)
        if not self.maps:
            return self._counted(elements_of(self._finished(self._chain[-1])), index, stride)
        return self._scanned(index, stride)

    def sample(self) -> list[list[Nest]]:
        """What the maps make of the first rows, twice over. It opens the base."""
        rows = self.base
        if self._batch:
            rows = self._apply(self._batch, rows)
        if self._batch and self._row_maps and self._row_maps == self.maps:
            rows = rows.take(1).unbatch().take(3).cache()
            return [list(_through(self.maps, rows)) for _ in range(2)]
        rows = rows.take(1 if self._batch else 3).cache()
        return [list(self._finished(rows)) for _ in range(2)]

    def _apply(self, stage: Stage, source: tf.data.Dataset) -> tf.data.Dataset:
        if stage is self._batch and self._row_maps:
            return source.batch(stage.count, stage.drops_remainder)
        return stage.on(source)

    def _finished(self, lower: tf.data.Dataset) -> tf.data.Dataset:
        if self._upper is None:
            prefetch = [stage for stage in datasets.stages_of(self.dataset) if stage.kind is StageType.PREFETCH][:1]
            self._upper = [*self._rebatching(lower), *self.maps[len(self._row_maps) :], *prefetch]
        options = tf.data.Options()
        options.deterministic = True
        return _through(self._upper, lower).with_options(self.dataset.options().merge(options))

    def _rebatching(self, lower: tf.data.Dataset) -> list[Stage]:
        """The stage that maps the rows of a batch one by one, if any are."""
        batch, unpacks = self._batch, type(lower.element_spec) is tuple
        if batch is None or not self._row_maps:
            return []

        @hooks.unconverted
        def mapped(*rows: Nest) -> tf.data.Dataset:
            return _through([*self._row_maps, batch], tf.data.Dataset.from_tensor_slices(rows if unpacks else rows[0]))

        return [Stage(lower.flat_map(mapped))]

    def _is_seekable(self) -> bool:
        if any(stage.kind not in _FREE for stage in datasets.stages_of(self.base)):
            return False
        for stage, source in zip(self._lower, self._chain):
            if stage.kind in (StageType.SHUFFLE, StageType.REPEAT) and source.cardinality() <= 0:
                return False
            if stage.kind is StageType.SHUFFLE and not stage.is_seeded:
                return False
        return self.cardinality != tf.data.UNKNOWN_CARDINALITY

    def _seek(self, depth: int, epoch: int | tf.Tensor, start: int, lengths: Sequence[int] = ()) -> tf.data.Dataset:
        """`_chain[depth]` as it is when opened for the `epoch`-th time, from `start`. At most a pass is read."""
        if depth == 0:
            return self.base.skip(start) if start else self.base
        lengths = lengths or [int(each.cardinality()) for each in self._chain]
        stage, below = self._lower[depth - 1], lambda epoch, start: self._seek(depth - 1, epoch, start, lengths)
        if stage.kind is StageType.SHUFFLE:
            return stage.shuffled_as_in(epoch, below(epoch, 0)).skip(start)
        count = stage.count
        if stage.kind is StageType.BATCH:
            return self._apply(stage, below(epoch, start * count))
        if stage.kind is StageType.TAKE:
            return below(epoch, start).take(max(count - start, 0) if count >= 0 else count)
        if stage.kind is StageType.SKIP:
            return below(epoch, start + count) if count >= 0 else below(epoch, 0).take(0)
        done, offset = divmod(start, lengths[depth - 1])
        rounds = count if count >= 0 else _OPENINGS_A_PASS
        if done >= rounds and count >= 0:
            return below(epoch, 0).take(0)
        first = below(epoch * rounds + done, offset)
        if all(each.kind is not StageType.SHUFFLE for each in self._lower[: depth - 1]):
            return first.concatenate(below(epoch, 0).repeat(count - done - 1 if count >= 0 else -1))
        later = tf.data.Dataset.range(epoch * rounds + done + 1, (epoch + 1) * rounds)
        return first.concatenate(later.flat_map(hooks.unconverted(lambda each: below(each, 0))))

    def _catch_up(self, passes: int) -> None:
        """Open the passes that were skipped, because each moves a shuffle on to its next order."""
        if self._opened < passes and any(stage.kind is StageType.SHUFFLE for stage in datasets.stages_of(self.dataset)):
            whole = datasets.reopens_inputs(self.dataset) and self.cardinality != tf.data.INFINITE_CARDINALITY
            for _ in range(self._opened, passes):
                for _ in itertools.islice(elements_of(self._chain[-1]), None if whole else 1):
                    self._tick()
        self._opened = passes + 1

    def _counted(self, elements: Iterator[Nest], index: int, stride: int) -> Iterator[Nest]:
        self.length = 0
        for element in elements:
            self.length += 1
            if self.length > index and (self.length - 1 - index) % stride == 0:
                yield element
            else:
                self._tick()

    def _scanned(self, index: int, stride: int) -> Iterator[Nest]:
        """Drop the others' batches between the lower stages and the maps, and count them all."""
        seen = tf.Variable(0, dtype=tf.int64, trainable=False)

        def skipped() -> np.bool_:
            self._tick()
            return np.False_

        @hooks.unconverted
        def is_wanted(number: tf.Tensor, batch: Nest) -> tf.Tensor:
            seen.assign(number + 1)
            skip = lambda: tf.reshape(tf.numpy_function(skipped, [], tf.bool), [])
            return tf.cond(number < index, skip, lambda: tf.equal((number - index) % stride, 0))

        own = self._chain[-1].enumerate().filter(is_wanted).map(hooks.unconverted(lambda _, batch: batch))
        yield from elements_of(self._finished(own))
        self.length = int(seen.numpy())


def _through(stages: Sequence[Stage], source: tf.data.Dataset) -> tf.data.Dataset:
    for stage in stages:
        source = stage.on(source)
    return source
