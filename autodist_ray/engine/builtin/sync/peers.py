"""What the exchanges among replicas do at each step. NumPy in and out; the traced step calls it."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import weighted_rows
from autodist_ray.comm.work import Work
from autodist_ray.engine.builtin.sync.weights import StepWeights
from autodist_ray.strategy.plan import Shard


class Peers:
    def __init__(self, collectives: Collectives, weights: StepWeights) -> None:
        self.size = collectives.size
        self._collectives, self._weights = collectives, weights

    def bucket_means(self, labels: Sequence[int], leftovers: Sequence[bool]) -> BucketMeans:
        return BucketMeans(self._collectives, self._weights, labels, leftovers)

    def row_means(self, shards: Sequence[Shard], label: int, *arrays: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """Takes and gives row numbers, then rows, for each shard. Summing repeated rows gives the mean."""
        own = [x for shard, ids, rows in zip(shards, arrays[::2], arrays[1::2]) for x in shard.cut_rows(ids, rows)]
        gathered = self._collectives.all_gather(own, label)

        def join() -> list[np.ndarray]:
            by_shard = ([sent[at : at + 2] for sent in gathered.wait()] for at in range(0, len(own), 2))
            return [x for pairs in by_shard for x in weighted_rows(pairs, self._weights.by_rank)]

        return Work(join)

    def of_first_with_data(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        everyone = self._collectives.all_gather(arrays).wait()
        return next(sent for sent, weight in zip(everyone, self._weights.by_rank) if weight)


class BucketMeans:
    """The all-reduces of one optimizer call, which start at different moments of a step and end together."""

    def __init__(
        self, collectives: Collectives, weights: StepWeights, labels: Sequence[int], leftovers: Sequence[bool]
    ) -> None:
        self._collectives, self._weights, self._labels, self._wants_leftover = collectives, weights, labels, leftovers
        self._started: dict[int, tuple[Work[np.ndarray], np.ndarray | None]] = {}

    def send(self, index: int, flat: np.ndarray) -> None:
        leftover = np.zeros(flat.size, np.float32) if self._wants_leftover[index] else None
        work = self._collectives.all_reduce(flat, self._weights.by_rank, self._labels[index], leftover)
        self._started[index] = work, leftover

    def send_last(self, indices: Sequence[int], *flats: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """Gives every bucket's mean, then the leftovers."""
        for index, flat in zip(indices, flats):
            self.send(index, flat)
        started = [self._started.pop(index) for index in range(len(self._labels))]
        return Work(lambda: [work.wait() for work, _ in started] + [x for _, x in started if x is not None])
