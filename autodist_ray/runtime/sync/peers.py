"""The collectives that a traced step calls among the replicas, on NumPy arrays."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from autodist_ray.comm.by_host import ByHost
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import aligned_join, sum_dtype, total_of, weighted_mean, weighted_rows
from autodist_ray.comm.work import Work
from autodist_ray.errors import TrainingError
from autodist_ray.runtime.sync.buckets import GradientShard
from autodist_ray.runtime.sync.weights import StepWeights


class Peers:
    def __init__(self, collectives: Collectives, weights: StepWeights, hosts: Sequence[Sequence[int]]) -> None:
        self._means = ByHost(collectives, hosts)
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
        own = [x for part, ids, rows in zip(parts, arrays[::2], arrays[1::2]) for x in part.shard.cut_rows(ids, rows)]
        keeps_repeats = {place for place, part in enumerate(parts) if part.keeps_repeats}
        return self._means.rows(own, self._weights.by_rank, label, keeps_repeats)

    def mean(self, label: int, own: np.ndarray) -> np.ndarray:
        out = np.empty(own.shape, sum_dtype(own.dtype))
        terms = self._alike(label, own)
        return weighted_mean(terms, self._weights.by_rank, out).astype(own.dtype, copy=False)

    def total(self, label: int, own: np.ndarray) -> np.ndarray:
        """Over the replicas that have data."""
        return total_of([term for term, weight in zip(self._alike(label, own), self._weights.by_rank) if weight])

    def total_of_all(self, label: int, own: np.ndarray) -> np.ndarray:
        """With or without data."""
        return total_of(self._alike(label, own))

    def join(self, label: int, axis: int, own: np.ndarray) -> list[np.ndarray]:
        """All replicas' arrays as one, and where this one's starts in it."""
        terms, weights = self._everyones(label, own), self._weights.by_rank
        kept = {rank: term for rank, term in enumerate(terms) if weights[rank] or term.size}
        if len({tuple(np.delete(term.shape, axis)) for term in kept.values()}) > 1:
            raise TrainingError(f"all_gather got the shapes {[x.shape for x in terms]}, which differ off axis {axis}.")
        start = sum(term.shape[axis] for rank, term in kept.items() if rank < self._collectives.rank)
        return [np.concatenate(list(kept.values()), axis), np.array(start, np.int32)]

    def _alike(self, label: int, own: np.ndarray) -> list[np.ndarray]:
        terms = self._everyones(label, own)
        if len({term.shape for term in terms}) > 1:
            raise TrainingError(f"all_reduce needs one shape on all replicas, but got {[x.shape for x in terms]}.")
        return terms

    def _everyones(self, label: int, own: np.ndarray) -> list[np.ndarray]:
        """As bytes, so that any dtype can travel."""
        sent: list[np.ndarray] = [np.array(own.shape, np.int64), np.ascontiguousarray(own).reshape(-1).view(np.uint8)]
        return [data.view(own.dtype).reshape(shape) for shape, data in self._collectives.all_gather(sent, label).wait()]

    def of_first_with_data(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        everyone = self._collectives.all_gather(arrays).wait()
        return next(sent for sent, weight in zip(everyone, self._weights.by_rank) if weight)
