"""Makes batches of dealt files. The hosts read the rows, and the driver only learns how many there are.

So the batches have the script's own sizes, and an epoch its own number of steps, though the lanes differ in length.
"""

from __future__ import annotations

import functools
import itertools
import secrets
import weakref
from typing import Callable, Iterator, Optional, Protocol, Sequence, TypeVar

import numpy as np
import ray

from autodist_ray.cluster.team import Team
from autodist_ray.compat.datasets import Stage
from autodist_ray.data.lanes import DealtFiles
from autodist_ray.driver.startup import Run
from autodist_ray.payload.batches import SentBatch
from autodist_ray.payload.decoded import TailRef
from autodist_ray.payload.lanes import Draw, LaneRows, Lanes
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.messages import Lane, RowCount, RowsWanted, readers_of

T = TypeVar("T")
Count = Callable[[Sequence[RowsWanted]], Optional[Sequence[RowCount]]]
_MOST_STEPS_AHEAD = 1000
_seen: weakref.WeakKeyDictionary[Team, dict[bytes, bool]] = weakref.WeakKeyDictionary()
"""Whether a team's hosts have the files, by the id of their `DealtFiles`."""


class Hosts(Protocol):
    def readers(self) -> int:
        """How many hosts a pass should be dealt to."""

    def ask(self, question: Callable[[Run], T]) -> T | None:
        """From any thread, while steps may be running. None if no hosts are there to ask."""


def is_seen_by(run: Run, files: ray.ObjectRef) -> bool:
    known = _seen.setdefault(run.team, {})
    if files.binary() not in known:
        known[files.binary()] = all(run.team.aside(FullEngine.sees_files, [files]))
    return known[files.binary()]


class Dealer:
    """`batch` is the script's stage, and `repeats` says how often it repeats its batches, as in `DealtFiles`."""

    def __init__(self, files: DealtFiles, tail: TailRef, batch: Stage, repeats: int, hosts: Hosts) -> None:
        self._files, self._ref, self._tail, self._hosts = files, ray.put(files), tail, hosts
        self._size, self._drops_remainder, self._repeats = batch.count, batch.drops_remainder, repeats
        self._here = Lanes()
        self.is_refused = False
        """Whether the hosts that were asked last do not have the driver's files."""

    def open_pass(self) -> Iterator[SentBatch]:
        for _ in _times(self._repeats):
            batches = self._batches()
            first = next(batches, None)
            if first is None:
                return
            yield from itertools.chain([first], batches)

    def _batches(self) -> Iterator[SentBatch]:
        draws: list[Draw] = []
        missing = self._size
        for _ in _times(self._files.repeats):
            among = min(len(self._files.source[0]), self._hosts.readers())
            seed = secrets.randbelow(1 << 31)
            lanes = [Lane(self._ref, seed, number, among) for number in range(among)]
            deal = _Pass(lanes, self._count_on_hosts, self._here, self._tail.works_by_rows)
            while draw := deal.draw(missing):
                draws.append(draw)
                missing -= sum(draw.counts)
                if not missing:
                    yield self._batch(draws, self._size, deal)
                    draws, missing = [], self._size
            if not deal.has_rows:
                break
        if draws and not self._drops_remainder:
            yield self._batch(draws, self._size - missing, deal)

    def _batch(self, draws: Sequence[Draw], rows: int, deal: _Pass) -> SentBatch:
        batch = LaneRows(self._tail, draws, rows, int(rows * deal.row_bytes), self._here)
        return batch.read_here() if deal.is_read_here else batch

    def _count_on_hosts(self, wanted: Sequence[RowsWanted]) -> Sequence[RowCount] | None:
        def count(run: Run) -> Sequence[RowCount] | None:
            self.is_refused = not is_seen_by(run, self._ref)
            if self.is_refused:
                return None
            team = run.team
            readers = [readers_of(*each.lane[2:], team.ranks)[0] for each in wanted]
            by_host = [[each for each, rank in zip(wanted, readers) if rank in ranks] for ranks in team.ranks]
            calls = [team.submit_aside(at, FullEngine.count_rows, own) for at, own in enumerate(by_host) if own]
            counts = dict(zip(_numbers(by_host), itertools.chain(*team.gather(calls))))
            return [counts[each.lane.number] for each in wanted]

        return self._hosts.ask(count)


class _Pass:
    """With `spreads`, a draw takes as many rows from each lane, so that a host reads the rows that it trains on.

    Otherwise the lanes take turns, so that the host which makes a whole batch has read it.
    """

    def __init__(self, lanes: Sequence[Lane], count_on_hosts: Count, here: Lanes, spreads: bool) -> None:
        self._lanes, self._count_on_hosts, self._here, self._spreads = lanes, count_on_hosts, here, spreads
        self._used, self._known = np.zeros(len(lanes), np.int64), np.zeros(len(lanes), np.int64)
        self._ends: dict[int, Exception | None] = {}
        """The lanes whose every row is known, each with any error that follows."""
        self._open = tuple(range(len(lanes)))
        self._turns, self._steps_ahead = itertools.count(), 2
        self.row_bytes = 0.0
        self.is_read_here = True
        """Whether the last rows that were counted are on the driver. It reads one lane at a time."""

    @property
    def has_rows(self) -> bool:
        return bool(self._used.any())

    def draw(self, rows: int) -> Draw | None:
        """At most so many. None at the end of the pass."""
        while self._open:
            turn = 0 if self.is_read_here else next(self._turns) % len(self._open)
            among = self._open if self._spreads and not self.is_read_here else self._open[turn : turn + 1]
            counts, wanted = _shared_out(rows, among, len(self._lanes))
            if (self._used + wanted > self._known).any():
                self._learn(self._used + wanted, rows)
                wanted = np.minimum(wanted, self._known - self._used)
                counts = tuple(wanted.tolist())
                self._close_ended_lanes()
            if any(counts):
                starts, self._used = self._used, self._used + wanted
                return Draw(self._lanes, starts, counts)
        return None

    def _learn(self, needed: np.ndarray, rows: int) -> None:
        """One round of calls serves many steps."""
        self._steps_ahead = min(2 * self._steps_ahead, _MOST_STEPS_AHEAD)
        ahead = self._steps_ahead * -(-rows // len(self._open))
        unknown = [at for at in self._open if at not in self._ends]
        short = [at for at in unknown if needed[at] > self._known[at]]
        if not short:
            return
        wanted = {
            at: RowsWanted(self._lanes[at], int(self._used[at]), int(needed[at]), int(needed[at]) + ahead)
            for at in unknown
        }
        counts = self._count_on_hosts(list(wanted.values()))
        self.is_read_here = counts is None
        if counts is None:
            unknown, counts = short, [self._here.count(wanted[at]._replace(most=0)) for at in short]
        for at, count in zip(unknown, counts):
            self._known[at], self.row_bytes = max(count.rows, self._known[at]), count.row_bytes or self.row_bytes
            if count.has_ended:
                self._ends[at] = count.error

    def _close_ended_lanes(self) -> None:
        ended = [at for at in self._open if at in self._ends and self._used[at] == self._known[at]]
        for error in filter(None, map(self._ends.get, ended)):
            raise error
        self._open = tuple(at for at in self._open if at not in ended)


@functools.lru_cache(maxsize=256)
def _shared_out(rows: int, among: tuple[int, ...], lanes: int) -> tuple[tuple[int, ...], np.ndarray]:
    """For each lane, twice over. It is how replicas share a batch."""
    counts = np.zeros(lanes, np.int64)
    counts[list(among)] = np.diff(rows * np.arange(len(among) + 1) // len(among))
    return tuple(counts.tolist()), counts


def _numbers(by_host: Sequence[Sequence[RowsWanted]]) -> list[int]:
    return [each.lane.number for own in by_host for each in own]


def _times(count: int) -> Iterator[None]:
    return itertools.repeat(None) if count < 0 else itertools.repeat(None, count)
