"""The hashes of the rows that a trainer's replicas have read, from the start of the snapshot's pass. Pure."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Sequence

import numpy as np

from autodist_ray.protocol import position
from autodist_ray.protocol.messages import RankMarks
from autodist_ray.protocol.position import Known, KnownPass, Marks, Position

MOST_ROWS = 1 << 23
"""Of one pass of one stream. A longer one is known only by places."""


@dataclass
class _Pass:
    """Its batches from the first on, with no gap."""

    runs: list[Marks] = field(default_factory=list)
    batches: int = 0
    rows: int = 0
    has_places: bool = True

    def add(self, marks: Marks) -> None:
        """What it had from that place on has been read again."""
        while self.runs and self.batches > marks.first:
            last = self.runs.pop()
            self.batches, self.rows = last.first, self.rows - len(last.hashes)
            if last.first < marks.first:
                sizes = last.sizes[: marks.first - last.first]
                self.add(last._replace(sizes=sizes, hashes=last.hashes[: sizes.sum()]))
        if marks.first == self.batches and self.rows <= MOST_ROWS:
            self.runs.append(marks)
            self.batches, self.rows = self.batches + len(marks.sizes), self.rows + len(marks.hashes)
        else:
            self.runs, self.batches, self.rows = [], 0, 0

    def by_batch(self) -> list[np.ndarray]:
        return [own for run in self.runs for own in np.split(run.hashes, np.cumsum(run.sizes)[:-1])]


class Ledger:
    def __init__(self, shards_itself: bool) -> None:
        self._shards_itself = shards_itself
        self._passes: dict[tuple[int, int, int], _Pass] = defaultdict(_Pass)
        """By rank, stream and pass."""

    def add(self, marks: RankMarks, is_salvaged: bool = False) -> None:
        """What is salvaged may stop short of what the ledger has, and is then left out."""
        for rank, streams in marks.items():
            for stream, own in streams.items():
                for each in own:
                    known = self._passes[rank, stream, each.passes]
                    if not is_salvaged or each.first + len(each.sizes) > known.batches:
                        known.add(each)

    def forget_before(self, saved: Sequence[Position]) -> None:
        """`saved` is by rank."""
        for rank, stream, passes in list(self._passes):
            if rank >= len(saved) or stream >= len(saved[rank]) or passes < saved[rank][stream][0]:
                del self._passes[rank, stream, passes]

    def known(self, saved: Sequence[Position], size: int) -> dict[int, dict[int, Known]]:
        """For `size` replicas that go on from there, by rank and stream."""
        if self._shards_itself and size != len(saved):
            self._pool(saved, size)
        found: dict[int, dict[int, Known]] = defaultdict(lambda: defaultdict(dict))
        for (rank, stream, passes), own in self._passes.items():
            found[rank][stream][passes] = KnownPass(own.by_batch(), own.has_places)
        return {rank: dict(streams) for rank, streams in found.items()}

    def _pool(self, saved: Sequence[Position], size: int) -> None:
        """The shards are new, so any replica may come across a row that any other has used."""
        before, self._passes = self._passes, defaultdict(_Pass)
        for stream, (passes, index) in enumerate(position.resumed(saved, 0, size, True)):
            in_that_pass = [(rank, own[stream][1]) for rank, own in enumerate(saved) if own[stream][0] == passes]
            used = [each for rank, count in in_that_pass for each in before[rank, stream, passes].by_batch()[:count]]
            if used and index:
                hashes = np.concatenate(used)
                sizes = np.array([len(part) for part in np.array_split(hashes, index)])
                for rank in range(size):
                    own = self._passes[rank, stream, passes] = _Pass(has_places=False)
                    own.add(Marks(passes, 0, sizes, hashes))
