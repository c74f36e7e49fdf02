"""The last snapshot and the changes since, and the rule for when the next snapshot is due."""

from __future__ import annotations

import time
from typing import Union

from autodist_ray.cluster.config import FailureConfig
from autodist_ray.common import process
from autodist_ray.driver.chunks import TrainingChunk
from autodist_ray.driver.recovery.changes import Change
from autodist_ray.driver.recovery.replay import Replay
from autodist_ray.driver.recovery.snapshots import Snapshot
from autodist_ray.errors import AutodistRayError
from autodist_ray.protocol.messages import Outcome

JournalEntry = Union[TrainingChunk, Change[Union[Outcome, AutodistRayError, None]]]
# Snapshots take about a hundredth of the time. Until one has been timed, it is taken to copy at this rate.
_LEAST_S, _COSTS_APART, _BYTES_PER_S = 5.0, 100, 500e6
# So many times the state's size may be kept of batches, within these bounds.
_STATES_KEPT, LEAST_BYTES, _MOST_BYTES = 16, 128 << 20, 2 << 30
# While snapshots fail, the changes pile up. Beyond this they are dropped, so that the driver keeps its memory.
_MOST_OVERDUE_BYTES = 2 * _MOST_BYTES
_LONGEST_PAUSE_S = 300.0


class Journal:
    def __init__(self, failure: FailureConfig) -> None:
        self.replay: Replay | None = None
        """None where the driver chooses the batches, which the entries then hold, and on the AutoDist engine."""
        self.is_on = failure.max_failures != 0
        """Whether snapshots are taken as the run goes. If not, there is one only while it has no hosts."""
        self.snapshot: Snapshot | None = None
        self.entries: list[JournalEntry] = []
        self.cost_s: float | None = None
        """Of the last snapshot that copied the state."""
        self._every, self._nbytes, self._state_bytes, self._since = failure.snapshot_every, 0, 0, time.monotonic()
        self._has_gap = False
        self._tried_at_step: int | None = None
        """Of the latest snapshot, if that has failed."""
        self._pause_s = self._paused_until = 0.0

    @property
    def is_whole(self) -> bool:
        """Whether the snapshot and the entries lead to the present state."""
        return self.snapshot is not None and not self._has_gap

    @property
    def is_current(self) -> bool:
        """Whether the snapshot is the present state."""
        return self.is_whole and not self.entries

    def postpone(self, step: int) -> None:
        """A snapshot has failed. The next try waits, twice as long each time."""
        self._pause_s = min(2 * self._pause_s or _LEAST_S, _LONGEST_PAUSE_S)
        self._paused_until, self._tried_at_step = time.monotonic() + self._pause_s, step

    def begin(self, snapshot: Snapshot | None) -> None:
        self.snapshot, self.entries, self._since = snapshot, [], time.monotonic()
        self._has_gap, self._tried_at_step, self._pause_s, self._paused_until = False, None, 0.0, 0.0
        if self._nbytes > LEAST_BYTES // 2:
            # The next batches may be read on another thread, while glibc keeps these ones' pages for this one.
            process.trim_heap()
        self._nbytes = 0
        self._state_bytes = sum(entry.nbytes for entry in snapshot.header.entries) if snapshot else 0
        if snapshot and self.replay:
            self.replay.begin(snapshot.header, self._most_bytes)

    def add(self, entry: JournalEntry) -> None:
        if self.is_whole:
            self.entries.append(entry)
            self._nbytes += entry.nbytes
            if self._tried_at_step is not None and self._nbytes > _MOST_OVERDUE_BYTES:
                self.entries, self._has_gap = [], True

    @property
    def is_full(self) -> bool:
        most = self._most_bytes
        is_full = self._nbytes > most or (self.replay is not None and self.replay.is_full(most))
        return self.is_on and is_full and time.monotonic() >= self._paused_until

    @property
    def _most_bytes(self) -> int:
        return min(max(_STATES_KEPT * self._state_bytes, LEAST_BYTES), _MOST_BYTES)

    @property
    def is_late(self) -> bool:
        cost_s = self._state_bytes / _BYTES_PER_S if self.cost_s is None else self.cost_s
        by_clock = self.is_on and self._every is None
        due = self._paused_until or self._since + max(_LEAST_S, _COSTS_APART * cost_s)
        return by_clock and time.monotonic() > due

    def steps_left(self, step: int) -> int | None:
        """None unless snapshots go by steps."""
        if not self.is_on or self._every is None:
            return None
        last = self.snapshot.header.step if self.snapshot else step
        return max((last if self._tried_at_step is None else self._tried_at_step) + self._every - step, 0)

    def is_due(self, step: int) -> bool:
        return self.is_full or self.is_late or self.steps_left(step) == 0
