"""The `BatchSource` of the batches that the driver has chosen for one chunk of steps.

A replica loads its own rows where it can. Two kinds of batch need the others:

- Rows of dealt files may have been read by another replica. All that a chunk needs are traded before its first step.
- A batch that must be made whole is made by one replica, which deals its rows. The replicas take turns, and trade their
  batches once a round.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np
import ray
import tensorflow as tf

from autodist_ray.comm import any_dtype
from autodist_ray.comm.collectives import Collectives
from autodist_ray.compiler.ir import Nest
from autodist_ray.data.batch import Batch, Sharding, as_batch
from autodist_ray.payload import lanes
from autodist_ray.payload.batches import SentBatch, TensorBatch
from autodist_ray.payload.decoded import Unfinished
from autodist_ray.payload.lanes import Columns, LaneRows, Lanes
from autodist_ray.payload.shares import Deal, Shares
from autodist_ray.protocol.messages import Lane, readers_of

Hosts = Tuple[Tuple[int, ...], ...]
"""The ranks of each."""
_AHEAD = ThreadPoolExecutor(1, "autodist-loader")
_STEPS_AHEAD = 2
_LABEL = -(1 << 40)


class _Move(NamedTuple):
    """Rows of a lane, on their way to the replica that loads them."""

    lane: Lane
    start: int
    stop: int
    sender: int
    """The receiver itself if its own host reads the lane."""
    receiver: int


class ReplicaShares:
    """It ends early, on all replicas, at a batch that has failed or has come out otherwise than the driver foresaw."""

    def __init__(
        self, shares: Shares, collectives: Collectives, hosts: Hosts, read: Lanes, tick: Callable[[], None]
    ) -> None:
        self._deals, self._collectives, self._lanes, self._tick = shares.deals, collectives, read, tick
        self._rank = rank = collectives.rank
        self._hosts = hosts
        self._own: dict[int, SentBatch] = {}
        """By step, what this replica is to load."""
        self._shardings: dict[int, Sharding] = {}
        self._of_lanes = {step: batch for step, batch in shares.wholes.items() if isinstance(batch, LaneRows)}
        for step, batch in shares.wholes.items():
            sharding, taker, _ = self._deals[step]
            if step not in self._of_lanes and taker in (None, rank):
                self._own[step] = (
                    batch.part(rank, sharding.split) if taker is None and sharding and sharding.split else batch
                )
        for first, (like, columns) in shares.stacks.get(rank, {}).items():
            self._own.update(enumerate(map(like.with_columns, zip(*columns)), first))
        for step, (batch, sharding) in shares.parts.get(rank, {}).items():
            self._own[step], self._shardings[step] = batch, sharding
        self._step = 0
        self._unmade = {step for step, deal in enumerate(self._deals) if _is_dealt_by_taker(deal)}
        self._loading: dict[int, Future[Nest]] = {}
        self._ahead: Batch | None = None
        self._fetched: dict[ray.ObjectRef, Nest] = {}

    def begin(self) -> None:
        """Start to load this replica's next batches on another thread, if it has their rows."""
        for step in range(self._step, min(self._step + _STEPS_AHEAD * self._collectives.size, len(self._deals))):
            is_due = step < self._step + _STEPS_AHEAD or self._deals[step].taker == self._rank
            if is_due and step not in self._loading:
                moves = self._moves(step) if step in self._of_lanes and step not in self._own else []
                moves = [move for move in moves if move.receiver == self._rank]
                if moves and all(move.sender == self._rank for move in moves):
                    pieces = [piece for move in moves for piece in self._read(move)]
                    self._own[step] = lanes.joined(self._of_lanes[step].tail, pieces)
                if step in self._own:
                    self._loading[step] = _AHEAD.submit(self._loaded, self._own[step])

    def next(self, wrap_around: bool) -> Batch | None:
        if self._of_lanes:
            self._trade_rows()
        if self._step in self._unmade:
            self._trade_batches()
        ahead, self._ahead = self._ahead, None
        if self._step >= len(self._deals):
            return None
        batch = ahead or self._batch(self._step)
        self._step += 1
        return batch

    def coming(self) -> Batch | None:
        step = self._step
        if self._ahead is None and step < len(self._deals) and not (self._of_lanes or step in self._unmade):
            with contextlib.suppress(Exception):  # `next` will raise it, in the step that it belongs to.
                self._ahead = self._batch(step)
        return self._ahead

    def rows_by_rank(self, step: int) -> Sequence[int] | None:
        return self._deals[step].rows if step < len(self._deals) else None

    def abandon(self) -> None:
        """No other replica reads from this one between two trades."""

    def rewind(self, collectives: Collectives) -> None:
        """The driver starts the passes."""

    def _batch(self, step: int) -> Batch | None:
        share = self._own.get(step)
        if share is None:
            return Batch((), [], 0)
        loaded = self._whole(step) if share.is_made_whole else self._load(step)
        if loaded is None:
            return None
        del self._own[step]
        return as_batch((loaded,))._replace(sharding=self._shardings.get(step) or self._deals[step].sharding)

    def _load(self, step: int) -> Nest:
        loading = self._loading.pop(step, None)
        return loading.result() if loading else self._own[step].load(self._fetch)

    def _whole(self, step: int) -> Nest:
        """None if the driver must make it, and so raise the script's own error, or trace the step for it."""
        batch = self._own[step]
        assert isinstance(batch, Unfinished)
        try:
            loaded = self._load(step)
        except tf.errors.OpError:
            return None
        return loaded if batch.is_as_foreseen(loaded) else None

    def _loaded(self, batch: SentBatch) -> Nest:
        with tf.device("/device:CPU:0"):
            return batch.load(self._fetch)

    def _trade_batches(self) -> None:
        """Those of the next round, in which each replica makes one."""
        size = self._collectives.size
        steps = [step for step in range(self._step, self._step + size) if step in self._unmade]
        outgoing: list[list[np.ndarray]] = [[] for _ in range(size)]
        for step in steps:
            sharding, taker, _ = self._deals[step]
            if taker == self._rank and sharding and sharding.split:
                loaded = self._whole(step)
                whole = None if loaded is None else TensorBatch(tuple(tf.nest.flatten(loaded)))
                for rank, arrays in enumerate(outgoing):
                    part = (whole and whole.part(rank, sharding.split).columns()) or ()
                    arrays += [np.array(len(part)), *part]
        came = self._all_to_all(outgoing)
        self._unmade.difference_update(steps)
        for step in steps:
            part = tuple(_next_group(came[self._deals[step].taker or 0]))
            if not part:
                self._deals = self._deals[:step]
                return
            self._own[step] = TensorBatch(part)

    def _trade_rows(self) -> None:
        moves = {step: self._moves(step) for step in self._of_lanes}
        extents = self._extents()
        # A lane that has just been opened skips all before the first row that it is asked for.
        for lane, start, _ in extents:
            self._lanes.rows(lane, start, start + 1, self._tick)
        outgoing: list[list[np.ndarray]] = [[] for _ in range(self._collectives.size)]
        later = []
        for step, own in moves.items():
            for move in own:
                if move.receiver != self._rank:
                    columns = [np.concatenate(each) for each in zip(*self._read(move))]
                    outgoing[move.receiver] += [np.array(len(columns)), *columns]
            if step not in self._own and self._deals[step].taker in (None, self._rank):
                later.append(
                    (
                        step,
                        [
                            self._read(move) if move.sender == self._rank else move
                            for move in own
                            if move.receiver == self._rank
                        ],
                    )
                )
        came = self._all_to_all(outgoing)
        for step, items in later:
            pieces = [
                piece
                for item in items
                for piece in ([_next_group(came[item.sender])] if isinstance(item, _Move) else item)
            ]
            self._own[step] = lanes.joined(self._of_lanes[step].tail, pieces)
        # The trade has shown that the host's other replicas have their rows too.
        for lane, _, stop in extents:
            self._lanes.forget_before(lane, stop)
        self._of_lanes = {}

    def _extents(self) -> list[tuple[Lane, int, int]]:
        """The chunk's first row and its end, in each lane that this host reads."""
        found: dict[tuple[int, int], tuple[Lane, int, int]] = {}
        for draw in (draw for batch in self._of_lanes.values() for draw in batch.draws):
            for at in _read_by(self._rank, len(draw.lanes), self._hosts):
                lane, start = draw.lanes[at], int(draw.starts[at])
                if draw.counts[at]:
                    first = found.get((lane.seed, at), (lane, start))[1]
                    found[lane.seed, at] = lane, first, start + draw.counts[at]
        return list(found.values())

    def _read(self, move: _Move) -> list[Columns]:
        return self._lanes.rows(move.lane, move.start, move.stop, self._tick)

    def _moves(self, step: int) -> list[_Move]:
        """Those of the step in which this replica has a part, in the order of the batch's rows."""
        batch, (sharding, taker, _), size = self._of_lanes[step], self._deals[step], self._collectives.size
        if taker is None and sharding and sharding.split and sharding.split.lengths:
            spans = _spans(sharding.split.lengths[0])
        else:
            spans = tuple((0, batch.rows if taker in (None, rank) else 0) for rank in range(size))
        moves, first = [], 0
        for draw in batch.draws:
            for at, offset, count, sender, receiver in _overlaps(draw.counts, first, spans, self._rank, self._hosts):
                start = int(draw.starts[at]) + offset
                moves.append(_Move(draw.lanes[at], start, start + count, sender, receiver))
            first += sum(draw.counts)
        return moves

    def _all_to_all(self, outgoing: Sequence[Sequence[np.ndarray]]) -> list[Iterator[np.ndarray]]:
        parts = [[part for array in arrays for part in any_dtype.encoded(array)] for arrays in outgoing]
        return [any_dtype.decoded(iter(each)) for each in self._collectives.all_to_all(parts, _LABEL).wait()]

    def _fetch(self, ref: ray.ObjectRef) -> Nest:
        if ref not in self._fetched:
            self._fetched[ref] = ray.get(ref)
        return self._fetched[ref]


def _is_dealt_by_taker(deal: Deal) -> bool:
    return deal.taker is not None and deal.sharding is not None and deal.sharding.split is not None


@functools.lru_cache(maxsize=256)
def _spans(lengths: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    ends = list(itertools.accumulate(lengths))
    return tuple(zip([0, *ends], ends))


@functools.lru_cache(maxsize=256)
def _overlaps(
    counts: tuple[int, ...], first: int, spans: tuple[tuple[int, int], ...], rank: int, hosts: Hosts
) -> list[tuple[int, int, int, int, int]]:
    """Of the rows that each lane gives, from the batch's row `first` on, with those that each rank wants.

    For each that `rank` has a part in: the lane's place, the offset and count in its rows, the sender and the receiver.
    """
    found = []
    for at, (start, stop) in enumerate(_spans(counts)):
        readers = readers_of(at, len(counts), hosts)
        elsewhere = [each for each in range(len(spans)) if each not in readers] if rank == readers[0] else []
        for receiver in (rank, *elsewhere):
            sender = receiver if receiver in readers else readers[0]
            low, high = max(first + start, spans[receiver][0]), min(first + stop, spans[receiver][1])
            if low < high:
                found.append((at, low - first - start, high - low, sender, receiver))
    return found


@functools.lru_cache(maxsize=256)
def _read_by(rank: int, among: int, hosts: Hosts) -> list[int]:
    """The lanes of that rank's host."""
    return [number for number in range(among) if rank in readers_of(number, among, hosts)]


def _next_group(arrays: Iterator[np.ndarray]) -> list[np.ndarray]:
    """Each comes after its length."""
    return list(itertools.islice(arrays, int(next(arrays))))
