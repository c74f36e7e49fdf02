"""Keeps row hashes and Ray Data blocks, so that replicas can read the batches since a snapshot again."""

from __future__ import annotations

import contextlib
import itertools
from typing import TYPE_CHECKING

import ray

from autodist_ray.checkpoint.manifest import Header
from autodist_ray.driver.recovery.ledger import Ledger
from autodist_ray.driver.startup import Run
from autodist_ray.errors import AutodistRayError
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.messages import RankMarks
from autodist_ray.protocol.position import Known

if TYPE_CHECKING:
    from autodist_ray.cluster.ray_data.shared import SharedDatasets

_ANSWER_S = 2.0


class Replay:
    def __init__(self, shards_itself: bool, shared_datasets: SharedDatasets | None) -> None:
        self._shards_itself, self._datasets = shards_itself, shared_datasets
        self._ledger, self._is_own = Ledger(shards_itself), True
        self._dealt_before = 0

    @property
    def nbytes(self) -> int:
        """Of the blocks since the snapshot."""
        return self._datasets.dealt_bytes() - self._dealt_before if self._datasets else 0

    def is_full(self, most_bytes: int) -> bool:
        return self._datasets is not None and self.nbytes > min(most_bytes, self._datasets.room // 2)

    def add(self, marks: RankMarks) -> None:
        self._ledger.add(marks)

    def begin(self, header: Header, most_bytes: int) -> None:
        """At a snapshot. No more than `most_bytes` of blocks will be dealt before the next."""
        saved = [replica["position"] for replica in header.replicas]
        self._ledger.forget_before(saved)
        self._is_own, self._dealt_before = True, self._dealt_before + self.nbytes
        if self._datasets:
            self._datasets.keep_from(min((passes for own in saved for passes, _ in own), default=0), 2 * most_bytes)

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
