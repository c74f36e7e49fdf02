"""Deals one replica its batches, and knows its place in them."""

from __future__ import annotations

import itertools
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.engine.builtin.compat import tf_internals
from autodist_ray.engine.builtin.data.iterators import elements_of
from autodist_ray.engine.builtin.data.position import Position
from autodist_ray.engine.builtin.data.sources import as_tensors, is_one_shot, is_stream, iterate, rows_in

_END = object()


class Batch(NamedTuple):
    inputs: tuple[object, ...]
    flat: list[tf.Tensor]
    rows: int


class _Stream:
    """Takes every `stride`-th element of a source, going on across its end as if it were repeated."""

    def __init__(
        self, source: object, remake: Callable[[int], object], first: int, stride: int, tick: Callable[[], None]
    ) -> None:
        if isinstance(source, tf.data.Dataset) and stride > 1:
            options = tf.data.Options()
            options.deterministic = True
            source = source.with_options(options)
        self.passes, self.index = 0, first
        self.is_touched = False
        self.cardinality = (
            int(source.cardinality()) if isinstance(source, tf.data.Dataset) else tf.data.UNKNOWN_CARDINALITY
        )
        self._source, self._remake, self._first, self._stride, self._tick = (source, remake, first, stride, tick)
        self._opened = 0
        self._length = 0
        self._elements: Iterator[object] | None = None
        self._ahead: list[object] = []

    def peek(self, depth: int = 0) -> object:
        if self._elements is None:
            self._elements = self._open()
        while len(self._ahead) <= depth:
            self._ahead.append(next(self._elements, _END))
        return self._ahead[depth]

    def wrap_around(self) -> None:
        """Move into the next pass if this one has ended, unless the source is empty."""
        while self.peek() is _END and (self._length or self.index):
            self.move_to(self.passes + 1, self.index - self._length if self._length else 0)

    def take(self) -> object:
        self.index += self._stride
        return self._ahead.pop(0)

    @property
    def next_whole_pass(self) -> int:
        return self.passes + (self.index != self._first or self.is_touched)

    def move_to(self, passes: int, index: int) -> None:
        if (passes, index) != (self.passes, self.index):
            self.passes, self.index, self._elements, self._ahead = passes, index, None, []
        self.is_touched = False

    def _open(self) -> Iterator[object]:
        source = self._source
        if isinstance(source, tf.data.Dataset):
            self._catch_up(source)
            if self.cardinality != tf.data.UNKNOWN_CARDINALITY:
                self._length = self.cardinality
                source = source.skip(self.index) if self.index else source
                return elements_of(source.shard(self._stride, 0) if self._stride > 1 else source)
        elif is_one_shot(source) and (self._opened or self.passes):
            source = self._remake(self.passes)
        self._opened = self.passes + 1
        return self._pick(source, self.index)

    def _catch_up(self, dataset: tf.data.Dataset) -> None:
        """Open the passes that were skipped, because each moves a shuffle on to its next order."""
        if self._opened < self.passes and tf_internals.shuffles(dataset):
            whole = tf_internals.reopens_inputs(dataset) and self.cardinality != tf.data.INFINITE_CARDINALITY
            for _ in range(self._opened, self.passes):
                for _ in itertools.islice(elements_of(dataset), None if whole else 1):
                    self._tick()
        self._opened = self.passes + 1

    def _pick(self, source: object, wanted: int) -> Iterator[object]:
        self._length = 0
        for index, element in enumerate(iterate(source)):
            self._length += 1
            self._tick()
            if index == wanted:
                wanted += self._stride
                yield element if isinstance(source, tf.data.Dataset) else as_tensors(element)


class Feed:
    """The step's inputs. With arrays alone, a pass is one step."""

    def __init__(
        self,
        sources: Sequence[object],
        remake: Callable[[int], Sequence[object]],
        first: int,
        stride: int,
        tick: Callable[[], None],
    ) -> None:
        def remaker(index: int) -> Callable[[int], object]:
            return lambda passes: remake(passes)[index]

        self._first = first
        self._inputs = [None if is_stream(source) else as_tensors(source) for source in sources]
        self._streams = {
            index: _Stream(source, remaker(index), first, stride, tick)
            for index, source in enumerate(sources)
            if is_stream(source)
        }
        self._arrays_used = False
        counts = [stream.cardinality for stream in self._streams.values()]
        self.is_endless = bool(counts) and all(count == tf.data.INFINITE_CARDINALITY for count in counts)
        finite = [count for count in counts if count != tf.data.INFINITE_CARDINALITY]
        self.steps_per_pass = (
            None if self.is_endless or min(finite, default=0) < 0 else -(-min(finite, default=1) // stride)
        )

    def peek(self, depth: int = 0) -> Batch | None:
        """A coming batch of this pass, which stays to come."""
        elements = {index: stream.peek(depth) for index, stream in self._streams.items()}
        if any(element is _END for element in elements.values()):
            return None
        inputs = tuple(elements.get(index, constant) for index, constant in enumerate(self._inputs))
        flat = [leaf for leaf in tf.nest.flatten(inputs, expand_composites=True) if leaf is not None]
        first = next((x for x in tf.nest.flatten(list(elements.values()) or inputs) if rows_in(x) is not None), None)
        return Batch(inputs, flat, 1 if first is None else rows_in(first) or 0)

    def next(self, wrap_around: bool) -> Batch | None:
        if wrap_around:
            for stream in self._streams.values():
                stream.wrap_around()
        elif self._arrays_used:
            return None
        batch = self.peek()
        self._arrays_used = not self._streams
        for stream in self._streams.values():
            stream.is_touched = True
            if batch is not None:
                stream.take()
        return batch

    def rewind(self, collectives: Collectives) -> None:
        """Move to the start of the same pass as all other replicas, which call it too."""
        own = np.array([stream.next_whole_pass for stream in self._streams.values()], np.int64)
        passes = np.max([sent[0] for sent in collectives.all_gather([own]).wait()], axis=0)
        self._arrays_used = False
        for stream, number in zip(self._streams.values(), passes):
            stream.move_to(int(number), self._first)

    @property
    def position(self) -> Position:
        return [[stream.passes, stream.index] for stream in self._streams.values()]

    def seek(self, position: Sequence[Sequence[int]]) -> None:
        """For a new feed only: a shuffle cannot go back."""
        for stream, (passes, index) in zip(self._streams.values(), position):
            stream.move_to(passes, index)
