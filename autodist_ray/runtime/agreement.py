"""How replicas agree, before each step, on whether there is one and on how much each replica's gradient counts.

A replica's *weight* is its rows, or 1 in a step of the user's own. It is `NO_BATCH` once the replica's data has ended.
"""

from __future__ import annotations

from typing import Callable, Sequence

from autodist_ray.comm.means import Counts
from autodist_ray.comm.work import Work, ready
from autodist_ray.data.batch import Batch, BatchSource
from autodist_ray.runtime.steps.global_traces import GlobalTraces
from autodist_ray.runtime.steps.traces import Traces
from autodist_ray.runtime.sync.build import Links

NO_BATCH = -1.0


class Agreement:
    """For replicas that need none: each has a batch at every step, or none waits for another."""

    knows_the_others = False

    def __init__(self, links: Links, traces: Traces) -> None:
        self._links, self._traces = links, traces
        links.weights.set_all([1.0] * links.collectives.size)

    def begin(self, batch: Batch | None, number: int) -> tuple[Batch | None, float]:
        """Returns the batch to run step `number` on, or None to run it idle, and the largest weight that is known."""
        own = self._weight_of(batch)
        self._links.weights.set_own(own)
        return batch, own

    def end(self) -> None:
        """After a step."""

    def _weight_of(self, batch: Batch | None) -> float:
        return NO_BATCH if batch is None else 1.0 if self._traces.is_own else float(batch.rows)


class OnWeights(Agreement):
    """The replicas tell each other their weights. One that `trains` and has rows begins without waiting for them."""

    knows_the_others = True

    def __init__(
        self, links: Links, traces: Traces, source: BatchSource, trains: bool, on_wait: Callable[[], None]
    ) -> None:
        super().__init__(links, traces)
        self._source, self._trains, self._on_wait = source, trains, on_wait
        self._weights: Work[Sequence[float]] = ready(())

    def begin(self, batch: Batch | None, number: int) -> tuple[Batch | None, float]:
        own, dealt = self._weight_of(batch), self._source.rows_by_rank(number)
        self._weights = self._links.peers.weights_of_all(own) if dealt is None else ready(dealt)
        self._links.weights.expect(max(own, 0.0), self._weights)
        if own > 0 and self._trains:
            return batch, own
        self._on_wait()
        return batch if own > 0 else None, max(self._weights.wait())

    def end(self) -> None:
        self._weights.wait()


class OnGlobalBatch(Agreement):
    """The replicas tell each other their shapes. Their gradients are terms of one sum, so each counts once."""

    knows_the_others = True

    def __init__(
        self, links: Links, traces: GlobalTraces, on_wait: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        super().__init__(links, traces)
        self._agree, self._on_wait, self._on_end = traces.agree, on_wait, on_end
        links.weights.set_all(Counts([1.0] * links.collectives.size))

    def begin(self, batch: Batch | None, number: int) -> tuple[Batch | None, float]:
        self._on_wait()
        return self._agree(batch)

    def end(self) -> None:
        self._on_end()
