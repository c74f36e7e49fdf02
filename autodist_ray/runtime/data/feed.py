"""Gives one replica every `stride`-th batch, from its own copy of a source or from rank 0."""

from __future__ import annotations

import functools
from typing import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.compat import datasets
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.data.batch import Batch, as_batch, as_tensors, is_stream
from autodist_ray.protocol.job import Data
from autodist_ray.protocol.position import Known, Marks, Position
from autodist_ray.runtime.data import fingerprints
from autodist_ray.runtime.data.backup import Backup
from autodist_ray.runtime.data.marks import Marker
from autodist_ray.runtime.data.pipeline import Pipeline
from autodist_ray.runtime.data.recall import Recalled
from autodist_ray.runtime.data.scatter import ScatterLink, ScatterReceiver, ScatterSender
from autodist_ray.runtime.data.streams import END, Reader, Stream, reader_of

# Hashing a batch by itself would cost a third of the quickest steps, which only a pipeline in memory can feed.
_HASHING_DELAY_S = 0.005
_UNKNOWN = tf.data.UNKNOWN_CARDINALITY


class Feed:
    """The `BatchSource` of the data that a replica reads for itself. With arrays alone, a pass is one step.

    Until `settle`, it can only `peek`. `remake(passes)` calls the creator again.
    """

    def __init__(
        self,
        sources: Sequence[Nest],
        remake: Callable[[int], Sequence[Nest]],
        first: int,
        stride: int,
        tick: Callable[[], None],
    ) -> None:
        self._remake, self._first, self._stride, self._tick = remake, first, stride, tick
        self._inputs = [None if is_stream(source) else as_tensors(source) for source in sources]
        self.on_rows: Callable[[int], None] | None = None
        """Told about how many rows of the pass have been taken."""
        self._arrays_used = False
        self._streams: dict[int, Stream | ScatterSender | ScatterReceiver] = {}
        self._whole: dict[int, Stream] = {}
        """Those that give every batch, and so may come from a source that no other copy has been seen to agree with."""
        self._fingerprints: dict[int, bytes | None] = {}
        self._copies: dict[int, Stream | None] = {}
        """By the input's place. None where only rank 0 will read."""
        counts = []
        for number, source in enumerate(sources):
            if is_stream(source):
                reader = self._reader(number, source)
                counts.append(reader.cardinality)
                self._copies[number] = self._copy(number, reader) if stride > 1 else Stream(reader, 0, 1)
        self.has_only_arrays = not counts
        self.is_endless = bool(counts) and all(count == tf.data.INFINITE_CARDINALITY for count in counts)
        shortest = min((count for count in counts if count != tf.data.INFINITE_CARDINALITY), default=1)
        self.steps_per_pass = None if self.is_endless or shortest < 0 else -(-shortest // stride)

    def peek(self, depth: int = 0) -> Batch | None:
        """A coming batch of the first pass, which stays to come."""
        return self._batch({number: copy.peek(depth) if copy else END for number, copy in self._copies.items()})

    def settle(self, link: ScatterLink, types: Types, skips_empty: bool) -> None:
        """Compare copies with the other replicas, which call it too. `types` are those of a batch."""
        for number, copy in self._copies.items():
            own = self._fingerprints.get(number)
            agree = self._stride == 1 or _all_equal(own, link.collectives)
            if agree and copy:
                self._streams[number] = copy
                self._whole.update({number: copy} if self._stride == 1 else {})
            elif self._first:
                self._streams[number] = ScatterReceiver(types[number], link, number)
            else:
                whole = copy if copy and own is None else Stream(self._reader(number, self._remake(0)[number]), 0, 1)
                self._streams[number] = ScatterSender(whole, link, number, skips_empty)
                self._whole[number] = whole
        self._copies = {}

    def next(self, wrap_around: bool) -> Batch | None:
        if self._arrays_used and not wrap_around:
            return None
        self._arrays_used = not self._streams
        batch = self._batch({number: stream.next(wrap_around) for number, stream in self._streams.items()})
        if batch and self.on_rows:
            self.on_rows(min((stream.index for stream in self._streams.values()), default=0) * batch.rows)
        return batch

    def coming(self) -> Batch | None:
        """What `next` is likely to give, unless rank 0 scatters it. It raises nothing, and moves no position."""
        return self._batch({n: each.coming() if isinstance(each, Stream) else END for n, each in self._streams.items()})

    def begin(self) -> None:
        """A pipeline prefetches for itself."""

    def rows_by_rank(self, step: int) -> None:
        """No replica knows what another will read."""

    def abandon(self) -> None:
        """End a pass on this replica alone. A `rewind` must follow."""
        for stream in self._streams.values():
            if isinstance(stream, ScatterSender):
                stream.abandon()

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

    def seek(self, position: Position) -> None:
        """For a new feed only: a shuffle cannot go back."""
        for stream, (passes, index) in zip(self._streams.values(), position):
            stream.move_to(passes, index)

    def tell_of_passes(self, listener: Callable[[int], None]) -> None:
        """Before the first `peek`."""
        for copy in filter(None, self._copies.values()):
            copy.on_open = listener

    def mark_rows(self, backup: Backup) -> None:
        """From now on."""
        for place, number in enumerate(self._streams):
            stream = self._whole.get(number)
            if stream and not stream.marker:
                is_quick = self._stride == 1 and stream.reader.can_seek and stream.reader.cardinality != _UNKNOWN
                stream.marker = Marker(functools.partial(backup.add, place), _HASHING_DELAY_S * is_quick)

    def take_marks(self, again: bool = False) -> dict[int, list[Marks]]:
        """By the stream's place in `position`."""
        places = list(self._streams)
        return {places.index(number): each.marker.take(again) for number, each in self._whole.items() if each.marker}

    def recall(self, known: Mapping[int, Known], has_stand_ins: Callable[[], bool]) -> None:
        """For a new feed: give the batches that an earlier one gave, by the stream's place in `position`."""
        for place, number in enumerate(self._streams):
            if place in known and number in self._whole:
                self._whole[number].reader = Recalled(
                    self._whole[number].reader, known[place], self._tick, has_stand_ins
                )

    def _reader(self, number: int, source: Data) -> Reader:
        return reader_of(source, lambda passes: self._remake(passes)[number], self._tick)

    def _copy(self, number: int, reader: Reader) -> Stream | None:
        found = self._fingerprints[number] = (
            fingerprints.fingerprint(reader, self._tick) if isinstance(reader, Pipeline) else None
        )
        if found is None and self._first:
            return None
        if isinstance(reader, Pipeline) and fingerprints.calls_python(reader):
            shuffles = any(stage.kind is datasets.StageType.SHUFFLE for stage in datasets.stages_of(reader.base))
            if found is None or shuffles:  # Taking a sample has moved it on.
                reader = self._reader(number, self._remake(0)[number])
        return Stream(reader, 0, 1) if found is None else Stream(reader, self._first, self._stride)

    def _batch(self, elements: dict[int, Nest]) -> Batch | None:
        if any(element is END for element in elements.values()):
            return None
        inputs = tuple(elements.get(number, constant) for number, constant in enumerate(self._inputs))
        return as_batch(inputs, list(elements.values()) or inputs)


def _all_equal(own: bytes | None, collectives: Collectives) -> bool:
    found = {sent[0].tobytes() for sent in collectives.all_gather([np.frombuffer(own or b"", np.uint8)]).wait()}
    return found == {own}
