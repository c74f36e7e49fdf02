"""How much each replica's gradient counts in the step that is running."""

from __future__ import annotations

from typing import Callable, Sequence

from autodist_ray.engine.builtin.data.sources import Batch

NO_BATCH = -1.0


def weight_of(batch: Batch | None, by_rows: bool) -> float:
    return NO_BATCH if batch is None else float(batch.rows) if by_rows else 1.0


class StepWeights:
    """The loop sets them before a step, and every exchange reads them here."""

    def __init__(self, rank: int, size: int) -> None:
        self.by_rank: Sequence[float] = [1.0] * size
        self.own = 1.0
        self.listeners: list[Callable[[], None]] = []
        """Called when `share` changes."""
        self._rank = rank

    @property
    def share(self) -> float:
        """This replica's fraction of all."""
        return self.by_rank[self._rank] / sum(self.by_rank)

    def set_all(self, by_rank: Sequence[float]) -> None:
        self.own = by_rank[self._rank]
        before, self.by_rank = self.share, by_rank
        if self.share != before:
            for listener in self.listeners:
                listener()

    def set_own(self, weight: float) -> None:
        """For a replica that waits for no other. Only its owners learn of it."""
        self.own = weight
