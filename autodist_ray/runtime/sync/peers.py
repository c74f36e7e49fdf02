"""The collectives that a traced step calls among the replicas, on NumPy arrays."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from autodist_ray.comm.by_host import ByHost
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import aligned_join, total_of, weighted_rows
from autodist_ray.comm.work import Work
from autodist_ray.runtime.sync.buckets import GradientShard
from autodist_ray.runtime.sync.weights import StepWeights


class Peers:
    def __init__(self, collectives: Collectives, weights: StepWeights, means: ByHost) -> None:
        self._means = means
        self.size, self.has_leaders = collectives.size, self._means.has_leaders
        self._collectives, self._weights = collectives, weights

    def weights_of_all(self, own: float) -> Work[Sequence[float]]:
        gathered = self._collectives.all_gather([np.array(own)])
        return Work(lambda: [float(sent[0]) for sent in gathered.wait()])

    def bucket_mean(self, label: int, with_leftover: bool, flat: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """The mean, and if it is asked for, what rounding it has lost."""
        leftover = [np.zeros(flat.size, np.float32)] if with_leftover else []
        work = self._means.dense(flat, self._weights.by_rank, label, *leftover)
        return Work(lambda: [*work.wait(), *leftover])

    def even_mean(self, label: int, flat: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """In which every replica counts the same, with or without data."""
        return self._means.dense(flat, [1.0] * self.size, label)

    def joined_factors(self, label: int, a: np.ndarray, b: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """Two matrices whose product `aᵀb` is the mean of everyone's."""
        gathered = self._collectives.all_gather([a, b] if self._weights.own else [a[:0], b[:0]], label)
        return Work(lambda: weighted_rows(gathered.wait(), self._weights.by_rank))

    def slice_means(self, label: int, *gradients: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """Of this replica's slice of each."""
        return self._means.slices(gradients, self._weights.by_rank, label)

    def joined_slices(self, label: int, *slices: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """The whole of each variable, from this replica's slice of it."""
        gathered = self._collectives.all_gather(slices, label)
        return Work(lambda: [aligned_join(terms) for terms in zip(*gathered.wait())])

    def row_means(self, parts: Sequence[GradientShard], label: int, *arrays: np.ndarray) -> Work[Sequence[np.ndarray]]:
        """Takes and gives row numbers, then rows, for each shard. Summing repeated rows gives the mean."""
        own = [x for part, ids, rows in zip(parts, arrays[::2], arrays[1::2]) for x in part.cut_rows(ids, rows)]
        keeps_repeats = {place for place, part in enumerate(parts) if part.keeps_repeats}
        return self._means.rows(own, self._weights.by_rank, label, keeps_repeats)

    def total_of_all(self, label: int, own: np.ndarray) -> np.ndarray:
        """With or without data."""
        return total_of([sent[0] for sent in self._collectives.all_gather([own], label).wait()])

    def of_first_with_data(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        everyone = self._collectives.all_gather(arrays).wait()
        return next(sent for sent, weight in zip(everyone, self._weights.by_rank) if weight)
