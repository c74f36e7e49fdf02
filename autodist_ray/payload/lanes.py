"""Batches that name rows of dealt files, and the reading of those rows. `data/lanes.py` says what a lane is."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict, deque
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np
import ray
import tensorflow as tf

from autodist_ray.compiler.ir import Nest
from autodist_ray.data.iterators import elements_of
from autodist_ray.data.lanes import DealtFiles
from autodist_ray.payload.batches import Fetch, SentBatch, bytes_of
from autodist_ray.payload.decoded import EncodedRows, TailRef, Unfinished
from autodist_ray.protocol.messages import Lane, RowCount, RowsWanted

Columns = Sequence[np.ndarray]
# Taking an element from a dataset costs as much as a hundred short rows do.
_BLOCK_ROWS = 128
_AHEAD_BYTES = 8 << 20
# A fit's training and validation may each be between two passes.
_PASSES_KEPT = 4


class _OpenLane:
    """Keeps the rows from `start` to `stop`."""

    def __init__(self, files: DealtFiles, lane: Lane) -> None:
        self.lock = threading.Lock()
        self._files, self._lane = files, lane
        self._begin()

    def _begin(self) -> None:
        self.start = self.stop = 0
        self.error: tf.errors.OpError | None = None
        self.has_ended, self.row_bytes = False, 0.0
        self._blocks: deque[Columns] = deque()
        self._coming: Iterator[Nest] | None = None

    def read(self, start: int, stop: int, tick: Callable[[], None]) -> None:
        """If it has nothing that lies before `start`, it will not keep any such rows."""
        if start < self.start:
            self._begin()
        skips = not self._blocks
        while self.stop < stop and not self.has_ended:
            self._read_block()
            if skips:
                self.forget_before(start)
            tick()

    def between(self, start: int, stop: int) -> list[Columns]:
        pieces: list[Columns] = []
        first = self.start
        for block in self._blocks:
            if first >= stop:
                break
            if first + len(block[0]) > start:
                pieces.append([column[max(start - first, 0) : stop - first] for column in block])
            first += len(block[0])
        return pieces

    def forget_before(self, position: int) -> None:
        while self._blocks and self.start + len(self._blocks[0][0]) <= position:
            self.start += len(self._blocks.popleft()[0])

    def _read_block(self) -> None:
        try:
            with tf.device("/device:CPU:0"):
                self._coming = self._coming or elements_of(self._files.rows_of(self._lane).batch(_BLOCK_ROWS))
                tensors = next(self._coming, None)
        except tf.errors.OpError as error:
            tensors, self.error = None, error
        if tensors is None:
            self.has_ended, self._coming = True, None
            return
        block = [tensor.numpy() for tensor in tf.nest.flatten(tensors)]
        self._blocks.append(block)
        self.stop += len(block[0])
        self.row_bytes = sum(map(bytes_of, block)) / len(block[0])


class Lanes:
    """The lanes that one process reads. Any thread may call it."""

    def __init__(self) -> None:
        self._passes: OrderedDict[tuple[bytes, int], tuple[DealtFiles, dict[int, _OpenLane]]] = OrderedDict()
        self._lock = threading.Lock()

    def count(self, wanted: RowsWanted) -> RowCount:
        lane = self._open(wanted.lane)
        with lane.lock:
            lane.read(max(wanted.start, lane.start), wanted.least, lambda: None)
            most = min(wanted.most, wanted.start + int(_AHEAD_BYTES / max(lane.row_bytes, 1)))
            lane.read(max(wanted.start, lane.start), most, lambda: None)
            return RowCount(lane.stop, lane.row_bytes, lane.has_ended, lane.error)

    def rows(self, which: Lane, start: int, stop: int, tick: Callable[[], None] = lambda: None) -> list[Columns]:
        """In pieces."""
        lane = self._open(which)
        with lane.lock:
            lane.read(start, stop, tick)
            if lane.stop < stop:
                raise lane.error or tf.errors.DataLossError(None, None, "A file has changed while it was being read.")
            return lane.between(start, stop)

    def forget_before(self, which: Lane, position: int) -> None:
        lane = self._open(which)
        with lane.lock:
            lane.forget_before(position)

    def _open(self, lane: Lane) -> _OpenLane:
        key = lane.files.binary(), lane.seed
        with self._lock:
            if key not in self._passes:
                self._passes[key] = ray.get(lane.files), {}
                if len(self._passes) > _PASSES_KEPT:
                    self._passes.popitem(last=False)
            self._passes.move_to_end(key)
            files, lanes = self._passes[key]
            if lane.number not in lanes:
                lanes[lane.number] = _OpenLane(files, lane)
            return lanes[lane.number]


@functools.lru_cache(maxsize=None)
def lanes_of(host: str) -> Lanes:
    """They outlive an engine, so that a new plan need not read a pass again from its start."""
    return Lanes()


class Draw(NamedTuple):
    """So many rows from each lane of a pass, in the order of the lanes."""

    lanes: Sequence[Lane]
    starts: np.ndarray
    counts: tuple[int, ...]


class LaneRows(Unfinished):
    """The rows of its `draws`. The driver can read them too, from `lanes`, but the hosts are meant to."""

    is_described = True

    def __init__(self, tail: TailRef, draws: Sequence[Draw], rows: int, nbytes: int, lanes: Lanes) -> None:
        super().__init__(tail, rows, nbytes)
        self.draws, self._lanes = draws, lanes

    def __getstate__(self) -> dict[str, TailRef | Sequence[Draw] | int]:
        return {name: value for name, value in vars(self).items() if name != "_lanes"}

    @property
    def first_lane(self) -> Lane:
        return next(lane for lane, count in zip(self.draws[0].lanes, self.draws[0].counts) if count)

    def read_here(self) -> EncodedRows:
        pieces = []
        for draw in self.draws:
            for lane, start, count in zip(draw.lanes, draw.starts.tolist(), draw.counts):
                if count:
                    pieces += self._lanes.rows(lane, start, start + count)
                    self._lanes.forget_before(lane, start)
        return joined(self.tail, pieces)

    def cut(self, rows: slice) -> SentBatch:
        return self.read_here().cut(rows)

    def load(self, fetch: Fetch | None = None) -> Nest:
        return self.read_here().load(fetch)

    def load_s(self) -> float:
        return self.read_here().load_s() if self.tail.row_s is None else self.tail.row_s * self.rows


def joined(tail: TailRef, pieces: Sequence[Columns]) -> EncodedRows:
    columns = pieces[0] if len(pieces) == 1 else [np.concatenate(each) for each in zip(*pieces)]
    return EncodedRows(tail, columns or [np.empty(0)])
