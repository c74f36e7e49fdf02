"""Collectives on NumPy arrays, among the replicas."""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Sequence

import numpy as np

from autodist_ray.comm import schedule
from autodist_ray.comm.means import Counts, aligned_empty, aligned_join, divisor, sum_dtype, weighted_mean
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import MessageType, Tag
from autodist_ray.comm.work import Work
from autodist_ray.errors import TrainingError

Arrays = Sequence[np.ndarray]
Merge = Callable[[Arrays, Arrays], Arrays]
_GAVE_UP = -1


class Collectives:
    """One replica's side. All replicas must make the same calls in the same order.

    No call blocks; only `Work.wait` does. `label` names the call's place in the step, and waiting raises if a peer
    gave another. Means are summed in one order, so every replica gets the same bits.
    """

    def __init__(self, endpoint: Endpoint, size: int, members: Sequence[int] | None = None) -> None:
        self.endpoint, self._members = endpoint, members or range(size)
        self.rank, self.size = self._members.index(endpoint.number), size
        # The messages of a group are told from everyone's by the sign of their sequence.
        self._stride = -1 if members else 1
        self.was_abandoned = False
        """Set when a wait raises because a peer gave up. Whoever handles that clears it."""
        # Starting at the next rank spreads the first sends over all links.
        self._others = [(self.rank + i) % size for i in range(1, size)]
        self.sequence = 0
        self._first_rounds: list[Work[None]] = []

    def among(self, ranks: Sequence[int]) -> Collectives:
        """For the one group of replicas that also meets by itself. In it they count from 0."""
        return Collectives(self.endpoint, len(ranks), ranks)

    def all_gather(self, arrays: Sequence[np.ndarray], label: int = 0) -> Work[list[Sequence[np.ndarray]]]:
        """Every replica's arrays, by rank. Their shapes may differ."""
        tag = Tag(MessageType.GATHER, self._next_sequence())
        self._send(self._others, tag, arrays, label)
        return Work(lambda: [arrays if r == self.rank else self.receive(r, tag, label) for r in range(self.size)])

    def all_to_all(self, by_rank: Sequence[Sequence[np.ndarray]], label: int = 0) -> Work[list[Sequence[np.ndarray]]]:
        """Sends each replica its own arrays. Gives those that came for this one, by rank."""
        tag = Tag(MessageType.GATHER, self._next_sequence())
        for rank in self._others:
            self._send([rank], tag, by_rank[rank], label)
        return Work(lambda: [by_rank[r] if r == self.rank else self.receive(r, tag, label) for r in range(self.size)])

    def merged_at_once(self, own: Arrays, merge: Merge, label: int = 0) -> Arrays:
        """All replicas' arrays as one, in one round. `merge` is given those of earlier and of later ranks."""
        return functools.reduce(merge, self.all_gather(own, label).wait())

    def merged_in_pairs(self, own: Arrays, merge: Merge, label: int = 0) -> Work[Arrays]:
        """As `merged_at_once`, in log n rounds. Those go on only in `wait`, so all must wait in the same order."""
        if not schedule.goes_in_pairs(0, self.size):
            gathered = self.all_gather(own, label)
            return Work(lambda: functools.reduce(merge, gathered.wait()))
        tag, (helps, is_helped, partners) = (
            Tag(MessageType.PAIRS, self._next_sequence()),
            schedule.pairing(self.rank, self.size),
        )

        def finish() -> Arrays:
            if is_helped:
                self._send([self.rank - 1], tag, own, label)
                return self.receive(self.rank - 1, tag, label)
            arrays = own if helps is None else merge(own, self.receive(helps, tag, label))
            for partner in partners:
                self._send([partner], tag, arrays, label)
                theirs = self.receive(partner, tag, label)
                # Both merge the same two in the same order, and so get the same bits.
                arrays = merge(arrays, theirs) if self.rank < partner else merge(theirs, arrays)
            if helps is not None:
                self._send([helps], tag, arrays, label)
            return arrays

        return Work(finish)

    def gathered_in_pairs(self, arrays: Arrays) -> list[Arrays]:
        """As `all_gather`, for small arrays."""
        own = [np.array([len(arrays)]), *arrays]
        counts, *flat = self.merged_in_pairs(own, lambda a, b: [np.concatenate([a[0], b[0]]), *a[1:], *b[1:]]).wait()
        given = iter(flat)
        return [list(itertools.islice(given, count)) for count in counts.tolist()]

    def reduce_scatter(
        self, flat: np.ndarray, weights: Sequence[float], label: int = 0, out: np.ndarray | None = None
    ) -> Work[np.ndarray]:
        """This rank's `schedule.segment` of the weighted mean. It is written at its place in `out`, if given."""
        sequence, pieces = self._next_sequence(), schedule.pieces(flat.size, flat.itemsize, self.size)
        for index, (rank, span) in sorted(enumerate(pieces), key=lambda item: (item[1].rank - self.rank) % self.size):
            if rank != self.rank:
                self._send([rank], Tag(MessageType.SCATTER, sequence, index), [flat[span]], label)

        def finish() -> np.ndarray:
            mean = aligned_empty(flat.shape, sum_dtype(flat.dtype)) if out is None else out
            for index, (rank, span) in enumerate(pieces):
                if rank == self.rank:
                    weighted_mean(
                        self._terms(flat[span], Tag(MessageType.SCATTER, sequence, index), label), weights, mean[span]
                    )
            return mean[schedule.segment(flat.size, self.rank, self.size)]

        return Work(finish)

    def all_reduce(
        self, flat: np.ndarray, weights: Sequence[float], label: int = 0, leftover: np.ndarray | None = None
    ) -> Work[np.ndarray]:
        """The weighted mean, in float32 at least. What rounding a sum to half width loses is written to `leftover`."""
        if schedule.goes_in_pairs(flat.nbytes, self.size) and sum_dtype(flat.dtype) == flat.dtype:
            return self._in_pairs(flat, weights, label)
        if schedule.takes_one_round(flat.nbytes, self.size):
            return self._in_one_round(flat, weights, label)
        mean = aligned_empty(flat.shape, sum_dtype(flat.dtype))
        summed, sequence = self.reduce_scatter(flat, weights, label, mean), self._next_sequence()
        pieces = list(enumerate(schedule.pieces(flat.size, flat.itemsize, self.size)))
        gain = 1 if isinstance(weights, Counts) else self.size

        def share() -> None:
            summed.wait()
            for index, (rank, span) in pieces:
                if rank == self.rank:
                    shared = _rounded(mean[span], flat.dtype, None if leftover is None else leftover[span], gain)
                    self._send(self._others, Tag(MessageType.SHARE, sequence, index), [shared], label)

        def finish() -> np.ndarray:
            # All that are under way share their sums first, so that their second rounds overlap.
            while self._first_rounds:
                self._first_rounds.pop(0).wait()
            for index, (rank, span) in pieces:
                if rank != self.rank:
                    (mean[span],) = self.receive(rank, Tag(MessageType.SHARE, sequence, index), label)
            return mean

        self._first_rounds.append(Work(share))
        return Work(finish)

    def barrier(self) -> Work[list[Sequence[np.ndarray]]]:
        return self.all_gather([])

    def give_up(self) -> None:
        """In place of an `all_gather` or `all_to_all` that this replica cannot reach. The others' wait then raises."""
        self._send(self._others, Tag(MessageType.GATHER, self._next_sequence()), (), _GAVE_UP)

    def _in_pairs(self, flat: np.ndarray, weights: Sequence[float], label: int) -> Work[np.ndarray]:
        def added(earlier: Arrays, later: Arrays) -> Arrays:
            with np.errstate(all="ignore"):  # Loss scaling makes infinities on purpose.
                return [earlier[0] + later[0]]

        share = weights[self.rank] / divisor(weights)
        with np.errstate(all="ignore"):
            term = (flat * share).astype(flat.dtype, copy=False) if share else np.zeros_like(flat)
        total = self.merged_in_pairs([term], added, label)
        return Work(lambda: aligned_join(total.wait()))

    def _in_one_round(self, flat: np.ndarray, weights: Sequence[float], label: int) -> Work[np.ndarray]:
        sequence, spans = self._next_sequence(), schedule.spans(slice(0, flat.size), flat.itemsize)
        for index, span in enumerate(spans):
            self._send(self._others, Tag(MessageType.SCATTER, sequence, index), [flat[span]], label)

        def finish() -> np.ndarray:
            mean = aligned_empty(flat.shape, sum_dtype(flat.dtype))
            for index, span in enumerate(spans):
                weighted_mean(
                    self._terms(flat[span], Tag(MessageType.SCATTER, sequence, index), label), weights, mean[span]
                )
            return mean

        return Work(finish)

    def _next_sequence(self) -> int:
        self.sequence += self._stride
        return self.sequence

    def _terms(self, own: np.ndarray, tag: Tag, label: int) -> list[np.ndarray]:
        return [own if rank == self.rank else self.receive(rank, tag, label)[0] for rank in range(self.size)]

    def _send(self, ranks: Sequence[int], tag: Tag, arrays: Sequence[np.ndarray], label: int) -> None:
        self.endpoint.send([self._members[rank] for rank in ranks], tag, arrays, label)

    def receive(self, rank: int, tag: Tag, label: int) -> Sequence[np.ndarray]:
        message = self.endpoint.receive(self._members[rank], tag)
        if message.label == _GAVE_UP:
            self.was_abandoned = True
            raise TrainingError(f"Rank {message.sender} failed in this step.")
        if message.label != label:
            raise TrainingError(
                f"Ranks {self.endpoint.number} and {message.sender} reached different optimizer calls or operations "
                "across replicas. Every replica must take the same branch around a call of apply, apply_gradients, "
                "all_reduce or all_gather."
            )
        return message.arrays


def _rounded(mean: np.ndarray, dtype: np.dtype, leftover: np.ndarray | None, gain: int) -> np.ndarray:
    """`mean` as it travels. It is rounded in place too, so that its owner has the same bits as the others."""
    shared = mean.astype(dtype, copy=False)
    if shared is not mean:
        if leftover is not None:
            with np.errstate(all="ignore"):
                leftover[...] = (mean - shared) * gain
        mean[...] = shared
    return shared
