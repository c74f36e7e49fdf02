"""Takes a model's steps on the driver for a while, where sending its data and weights costs more than hosts gain."""

from __future__ import annotations

import statistics
import time
from typing import Callable, TypeVar

T = TypeVar("T")
TRIAL_S = 0.5
_LEAST_STEPS, _MARGIN = 4, 1.1
# The script may have gone on to longer calls or to other data, so the hosts get another try, ever more rarely.
_FIRST_STAY_S = 60.0


class Detour:
    """`begin` starts a trial, on real steps. If the driver loses one, it gets no other."""

    def __init__(self) -> None:
        self.is_on = self.has_lost = False
        self.verdict = ""
        """Why the driver has won the latest trial. Empty until it has."""
        self._cluster_s, self._stay_s = 0.0, _FIRST_STAY_S / 2
        self._seconds: list[float] = []
        self._spent_s = 0.0

    def begin(self, cluster_s: float) -> None:
        """`cluster_s` is a step's time there, with the sending."""
        self.is_on, self.verdict, self._cluster_s = True, "", cluster_s
        self._seconds, self._spent_s, self._stay_s = [], 0.0, 2 * self._stay_s

    def train(self, step: Callable[[], T]) -> T:
        start, result = time.monotonic(), step()
        self.note(time.monotonic() - start)
        return result

    def note(self, seconds: float) -> None:
        if self.verdict:
            self._spent_s += seconds
            self.is_on = self._spent_s < self._stay_s
            return
        self._seconds.append(seconds)
        later = self._seconds[1:]  # The first is mostly tracing.
        if len(later) >= _LEAST_STEPS and sum(later) >= TRIAL_S:
            own_s = statistics.median(later)
            self.is_on = own_s * _MARGIN < self._cluster_s
            self.has_lost = not self.is_on
            if self.is_on:
                self.verdict = (
                    f"a step takes {own_s * 1e3:.1f} ms here, against {self._cluster_s * 1e3:.1f} ms with its data and "
                    "weights on the cluster's links"
                )
