"""Lets another thread stop a chunk early, at the same step on all replicas."""

from __future__ import annotations

import sys
import threading


class Gate:
    """To stop, `hold` all replicas, then `release` each with the largest answer. Each chunk counts from 0."""

    def __init__(self) -> None:
        self.done = 0
        """Whole steps. It stays after the chunk."""
        self.has_stopped = False
        self._begun, self._limit, self._is_halted = 0, sys.maxsize, False
        self._open = threading.Event()
        self._open.set()

    def passes(self) -> bool:
        """Whether to take another step."""
        # In this order: either `hold` sees this step, or this step sees the hold.
        self._begun = self.done + 1
        if not self._open.is_set():
            self._open.wait()
        self.has_stopped = self.done >= self._limit
        return not self.has_stopped

    def begin(self) -> None:
        self.done, self.has_stopped = 0, False

    def end(self) -> None:
        self._begun = 0

    def hold(self) -> int:
        """Returns how many steps have been begun. A replica that does not wait for others may have taken all."""
        self._open.clear()
        return self._begun or self.done

    def release(self, limit: int | None) -> None:
        self._limit = sys.maxsize if limit is None else limit
        self._open.set()

    def halt(self, limit: int) -> None:
        """A peer has failed after `limit` steps. Nothing can follow."""
        self._is_halted = True
        self.release(limit)

    def waits_in_vain(self) -> bool:
        return self._is_halted and (self.done >= self._limit or not self._begun)
