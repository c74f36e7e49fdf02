"""Reads one source of batches pass after pass, and knows its place in it."""

from __future__ import annotations

import itertools
from typing import Callable, Iterator, Protocol

import keras
import tensorflow as tf

from autodist_ray.compiler.ir import Nest
from autodist_ray.data.batch import as_tensors, is_one_shot
from autodist_ray.data.iterators import iterate, raising
from autodist_ray.protocol.job import Data
from autodist_ray.runtime.data.marks import Marker
from autodist_ray.runtime.data.pipeline import Pipeline

END = object()


class Reader(Protocol):
    cardinality: int
    """As `tf.data` counts."""
    length: int
    """The elements in a pass, once one has been read to its end."""
    can_seek: bool
    """Whether a pass can be opened again, anywhere, for little."""

    def open(self, passes: int, index: int, stride: int) -> Iterator[Nest]:
        """Every `stride`-th element of a pass, from `index`. Passes are opened in rising order."""


def reader_of(source: Data, remake: Callable[[int], Data], tick: Callable[[], None]) -> Reader:
    if isinstance(source, tf.data.Dataset):
        return Pipeline(source, tick)
    return _ByIndex(source, tick) if isinstance(source, keras.utils.PyDataset) else _InOrder(source, remake, tick)


class _ByIndex:
    def __init__(self, source: keras.utils.PyDataset, tick: Callable[[], None]) -> None:
        self.cardinality = tf.data.INFINITE_CARDINALITY if source.num_batches is None else tf.data.UNKNOWN_CARDINALITY
        self.length, self.can_seek = 0, True
        self._source, self._tick, self._begun, self._ended = source, tick, 0, 0

    def open(self, passes: int, index: int, stride: int) -> Iterator[Nest]:
        # Its hooks may shuffle, so those of skipped passes are called too.
        while self._begun <= passes:
            self._end_pass()
            self._source.on_epoch_begin()
            self._begun += 1
            self._tick()
        count = self._source.num_batches
        self.length = count or 0
        for number in itertools.count(index, stride) if count is None else range(index, count, stride):
            yield as_tensors(self._source[number])
        self._end_pass()

    def _end_pass(self) -> None:
        if self._ended < self._begun:
            self._ended += 1
            self._source.on_epoch_end()


class _InOrder:
    """An iterator is made again for each pass."""

    def __init__(self, source: Data, remake: Callable[[int], Data], tick: Callable[[], None]) -> None:
        self.cardinality, self.length, self.can_seek = tf.data.UNKNOWN_CARDINALITY, 0, False
        self._source, self._remake, self._tick, self._is_used = source, remake, tick, False

    def open(self, passes: int, index: int, stride: int) -> Iterator[Nest]:
        is_spent = is_one_shot(self._source) and (self._is_used or passes)
        self._is_used, self.length = True, 0
        for number, element in enumerate(iterate(self._remake(passes) if is_spent else self._source)):
            self.length += 1
            self._tick()
            if number >= index and (number - index) % stride == 0:
                yield as_tensors(element)


class Stream:
    """Takes every `stride`-th element from `first`, going on across the source's end as if it were repeated."""

    def __init__(self, reader: Reader, first: int, stride: int) -> None:
        self.passes, self.index = 0, first
        self.reader, self._first, self._stride = reader, first, stride
        self.marker: Marker | None = None
        self.on_open: Callable[[int], None] = lambda passes: None
        """Told of a pass before it is opened, and again before it is read."""
        self._is_touched = False
        self._elements: Iterator[Nest] | None = None
        self._ahead: list[Nest] = []

    def peek(self, depth: int = 0) -> Nest:
        """A coming element of this pass, or `END`."""
        if self._elements is None:
            self.on_open(self.passes)
            self._elements = self.reader.open(self.passes, self.index, self._stride)
            self.on_open(self.passes)
        try:
            while len(self._ahead) <= depth:
                self._ahead.append(next(self._elements, END))
        except Exception:
            # A run that goes on does so after the element that could not be read.
            self.index += self._stride
            raise
        return self._ahead[depth]

    def coming(self) -> Nest:
        """As `peek`, but an error waits until the element's turn."""
        try:
            return self.peek()
        except Exception as error:
            self.index, self._elements = self.index - self._stride, raising(error)
            return END

    def next(self, wrap_around: bool) -> Nest:
        """With `wrap_around`, only an empty source gives `END`."""
        while self.peek() is END and wrap_around and (self.reader.length > 0 or self.index):
            length = self.reader.length
            self.move_to(self.passes + 1, self.index - length if length > 0 else 0)
        self._is_touched = True
        if self._ahead[0] is END:
            return END
        if self.marker:
            self.marker.note(self.passes, self.index, self._ahead[0])
        self.index += self._stride
        return self._ahead.pop(0)

    @property
    def next_whole_pass(self) -> int:
        return self.passes + (self.index != self._first or self._is_touched)

    def move_to(self, passes: int, index: int) -> None:
        if (passes, index) != (self.passes, self.index):
            self.passes, self.index, self._elements, self._ahead = passes, index, None, []
        self._is_touched = False
