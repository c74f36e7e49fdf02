"""Records what a replica is doing, moment by moment, while it is being profiled."""

from __future__ import annotations

import time

from autodist_ray.comm.collectives import Collectives
from autodist_ray.engine.protocol import Activity, Interval


class Timeline:
    """`lockstep` are the replicas that every step waits for, if it does."""

    def __init__(self, lockstep: Collectives | None) -> None:
        self._lockstep = lockstep
        self._marks: list[tuple[float, Activity]] = []

    def mark(self, activity: Activity) -> None:
        """From now on, the replica does this."""
        self._marks.append((time.time(), activity))

    def meet(self) -> None:
        """Wait for the slowest replica here, so that waiting is not taken for communication."""
        if self._lockstep:
            self.mark(Activity.WAITING)
            self._lockstep.barrier().wait()
        self.mark(Activity.COMMUNICATION)

    def await_owners(self) -> None:
        """Out of lockstep, a late reply means that another replica is behind."""
        if not self._lockstep:
            self.mark(Activity.WAITING)

    def take(self) -> list[Interval]:
        """The activities since the last time."""
        marks, self._marks = self._marks, []
        ends = [*(start for start, _ in marks[1:]), time.time()]
        return [Interval(activity, start, end) for (start, activity), end in zip(marks, ends)]
