"""Repeats a pass after a failure, in its old order, from a source that now gives it in another.

The rows that came before the snapshot are dropped wherever they turn up. The batches since then are put together again
from their rows, and the pass goes on with the rows that are left. Where rows cannot be known again, as after random
augmentation, only their places count.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Sequence, Tuple

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.ir import Nest
from autodist_ray.protocol.position import Known, KnownPass
from autodist_ray.runtime.data.marks import columns_of, hashes_of
from autodist_ray.runtime.data.streams import Reader

# How much is read ahead in search of rows.
_HELD_BYTES, _HELD_BATCHES = 1 << 30, 2000


class Recalled:
    """A `Reader`, for a stream that takes every batch. While the source `has_stand_ins`, only places count."""

    def __init__(
        self, reader: Reader, known: Known, tick: Callable[[], None], has_stand_ins: Callable[[], bool] = bool
    ) -> None:
        self._has_stand_ins = has_stand_ins
        self.cardinality, self.length, self.can_seek = reader.cardinality, reader.length, reader.can_seek
        self._reader, self._known, self._tick = reader, dict(known), tick

    def open(self, passes: int, index: int, stride: int) -> Iterator[Nest]:
        known, has_places = self._known.pop(passes, KnownPass([]))
        if not known or len(known) < index:
            return self._counted(self._reader.open(passes, index, stride), None)
        if not has_places:
            reordering = _Reordering(self._reader.open(passes, 0, 1), known, index, self._tick, has_places)
            return self._counted(reordering.batches(), index)
        # Such a source has one order, which one batch shows to be the old one.
        if self.can_seek and index and _is_as(next(self._reader.open(passes, index - 1, 1), None), known[index - 1]):
            return self._counted(self._reader.open(passes, index, 1), None)
        return self._counted(self._as_before(self._reader.open(passes, 0, 1), known, index), index)

    def _counted(self, elements: Iterator[Nest], first: int | None) -> Iterator[Nest]:
        count = 0
        for element in elements:
            count += 1
            yield element
        self.length = self._reader.length if first is None else first + count

    def _as_before(self, source: Iterator[Nest], known: Sequence[np.ndarray], index: int) -> Iterator[Nest]:
        for number, element in enumerate(source):
            self._tick()
            if number < len(known) and not self._has_stand_ins() and not _is_as(element, known[number]):
                rest = itertools.chain([element], source)
                yield from _Reordering(rest, known[number:], max(index - number, 0), self._tick).batches()
                return
            if number >= index:
                yield element


def _is_as(element: Nest, hashes: np.ndarray) -> bool:
    return element is not None and np.array_equal(hashes_of(element), hashes)


@dataclass
class _Read:
    number: int
    element: Nest
    hashes: np.ndarray
    is_unused: np.ndarray
    """For each row."""


_Row = Tuple[_Read, int]


class _Reordering:
    """Of the `known` batches, the first `index` are behind the snapshot, and the others are to be repeated."""

    def __init__(
        self,
        source: Iterator[Nest],
        known: Sequence[np.ndarray],
        index: int,
        tick: Callable[[], None],
        has_places: bool = True,
    ) -> None:
        self._known, self._index, self._tick, self._has_places = known, index, tick, has_places
        self._used, self._sought = _counts(known[:index]), _counts(known[index:])
        self._moved = self._stayed = self._size = 0
        self._reads = itertools.starmap(self._read, enumerate(source))

    def batches(self) -> Iterator[Nest]:
        held, first = self._search(), self._index
        if not self._sought and self._knows_rows:
            yield from _repeated(held, self._known[first:])
            first = len(self._known)
        waiting: deque[_Row] = deque()
        for read in itertools.chain(_draining(held), self._reads):
            if not self._knows_rows and read.number >= first:
                yield read.element
                continue
            waiting += [(read, place) for place in np.flatnonzero(read.is_unused).tolist()]
            while self._knows_rows and len(waiting) >= self._size > 0:
                yield _batch_of(_alike(waiting, self._size))
        while self._knows_rows and waiting:
            yield _batch_of(_alike(waiting, self._size))

    @property
    def _knows_rows(self) -> bool:
        """Augmentation leaves some rows as they were, and where they were."""
        return not (self._has_places and (self._used or self._sought)) or self._moved > self._stayed

    def _search(self) -> deque[_Read]:
        """Until all known rows have come, or too much is held."""
        held: deque[_Read] = deque()
        nbytes, is_hopeless = 0, False
        for read in self._reads:
            if read.number >= self._index or (read.is_unused.any() and not is_hopeless):
                held.append(read)
                nbytes += _bytes_of(read.element)
            is_past = read.number + 1 >= self._index
            if not (self._used or self._sought) or read.number > len(self._known) + _HELD_BATCHES:
                break
            if nbytes > _HELD_BYTES:
                if is_past or self._knows_rows:
                    break
                held, nbytes, is_hopeless = deque(), 0, True
        return held

    def _read(self, number: int, element: Nest) -> _Read:
        self._tick()
        hashes = hashes_of(element)
        self._size = max(self._size, len(hashes))
        is_used = _take(self._used, hashes)
        is_known = is_used.copy()
        is_known[~is_used] = _take(self._sought, hashes[~is_used])
        before = self._known[number] if number < len(self._known) else ()
        has_stayed = hashes == before if len(before) == len(hashes) else np.zeros(len(hashes), bool)
        self._stayed += int(has_stayed.sum())
        self._moved += int((is_known & ~has_stayed).sum())
        return _Read(number, element, hashes, ~is_used)


def _counts(batches: Iterable[np.ndarray]) -> Counter[int]:
    return Counter(value for hashes in batches for value in hashes.tolist())


def _take(counts: Counter[int], hashes: np.ndarray) -> np.ndarray:
    """Which were among `counts`, which then has one fewer of each."""
    found = np.zeros(len(hashes), bool)
    for place, value in enumerate(hashes.tolist()):
        if value in counts:
            found[place] = True
            counts[value] -= 1
            if not counts[value]:
                del counts[value]
    return found


def _repeated(held: Iterable[_Read], batches: Sequence[np.ndarray]) -> Iterator[Nest]:
    rows: dict[int, deque[_Row]] = defaultdict(deque)
    for read in held if batches else ():
        for place in np.flatnonzero(read.is_unused).tolist():
            rows[int(read.hashes[place])].append((read, place))
    for hashes in filter(len, batches):
        own = [rows[value].popleft() for value in hashes.tolist()]
        for read, place in own:
            read.is_unused[place] = False
        yield _batch_of(own)


def _draining(held: deque[_Read]) -> Iterator[_Read]:
    while held:
        yield held.popleft()


def _alike(waiting: deque[_Row], most: int) -> list[_Row]:
    """Takes the first rows that can be one batch."""
    shapes_of = lambda read: [column.shape[1:] for column in columns_of(read.element) or ()]
    rows = [waiting.popleft()]
    shapes = shapes_of(rows[0][0])
    fits = lambda read: read is rows[-1][0] or shapes_of(read) == shapes
    while waiting and shapes and len(rows) < most and fits(waiting[0][0]):
        rows.append(waiting.popleft())
    return rows


def _batch_of(rows: Sequence[_Row]) -> Nest:
    first = rows[0][0].element
    if columns_of(first) is None:
        return first
    pieces = []
    for _, own in itertools.groupby(rows, lambda row: row[0].number):
        reads, places = zip(*own)
        pick = lambda leaf, places=places: None if leaf is None else tf.gather(leaf, np.array(places))
        pieces.append(tf.nest.map_structure(pick, reads[0].element))
    return tf.nest.map_structure(lambda *leaves: None if leaves[0] is None else tf.concat(leaves, 0), *pieces)


def _bytes_of(element: Nest) -> int:
    size = lambda leaf: int(tf.reduce_sum(tf.strings.length(leaf))) if leaf.dtype == tf.string else leaf.numpy().nbytes
    return sum(size(leaf) for leaf in tf.nest.flatten(element, expand_composites=True) if leaf is not None)
