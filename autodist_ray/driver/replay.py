"""What lets a trainer's replicas read the batches since the snapshot again: rows' hashes, and Ray datasets' blocks."""

from __future__ import annotations

import contextlib
import itertools
from typing import TYPE_CHECKING

import ray

from autodist_ray.checkpoint.manifest import Header
from autodist_ray.driver.ledger import Ledger
from autodist_ray.driver.startup import Run
from autodist_ray.engine.builtin.data.position import Known
from autodist_ray.engine.protocol import FullEngine, RankMarks
from autodist_ray.errors import AutodistRayError

if TYPE_CHECKING:
    from autodist_ray.cluster.ray_data import Keeper

_ANSWER_S = 2.0


class Replay:
    def __init__(self, shards_itself: bool, keeper: Keeper | None) -> None:
        self._shards_itself, self._keeper = shards_itself, keeper
        self._ledger, self._is_own = Ledger(shards_itself), True
        self._dealt_before = 0

    @property
    def nbytes(self) -> int:
        """Of the blocks since the snapshot."""
        return self._keeper.dealt_bytes() - self._dealt_before if self._keeper else 0

    def is_full(self, most_bytes: int) -> bool:
        return self._keeper is not None and self.nbytes > min(most_bytes, self._keeper.room // 2)

    def add(self, marks: RankMarks) -> None:
        self._ledger.add(marks)

    def begin(self, header: Header, most_bytes: int) -> None:
        """At a snapshot. No more than `most_bytes` of blocks will be dealt before the next."""
        saved = [replica["position"] for replica in header.replicas]
        self._ledger.forget_before(saved)
        self._is_own, self._dealt_before = True, self._dealt_before + self.nbytes
        if self._keeper:
            self._keeper.keep_from(min((passes for own in saved for passes, _ in own), default=0), 2 * most_bytes)

    def forget(self) -> None:
        """The snapshot is a checkpoint's, and what was read before it is not known."""
        self._ledger, self._is_own = Ledger(self._shards_itself), False

    def salvage(self, run: Run) -> None:
        """After a failure, from the runners that are left."""
        team = run.team
        calls = [team.submit_aside(index, FullEngine.last_marks) for index, lives in team.roll_call().items() if lives]
        ready = ray.wait([call.ref for call in calls], num_returns=len(calls), timeout=_ANSWER_S)[0] if calls else []
        for call in calls:
            with contextlib.suppress(AutodistRayError):
                for marks in team.fetch(call.host, call.ref) if call.ref in ready else ():
                    self._ledger.add(marks, is_salvaged=True)

    def known(self, run: Run, header: Header) -> dict[int, dict[int, Known]] | None:
        """For new runners that are about to load the snapshot: the rows that were read, by rank and stream."""
        for marks in itertools.chain(*run.team.everywhere(FullEngine.last_marks)):
            self._ledger.add(marks, is_salvaged=True)
        saved = [replica["position"] for replica in header.replicas]
        return self._ledger.known(saved, len(run.replicas)) if self._is_own else None
