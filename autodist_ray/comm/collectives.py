"""All-reduce and all-gather of NumPy arrays among the replicas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np

from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import Tag
from autodist_ray.errors import TrainingError
from autodist_ray.strategy.costs import DIRECT_BYTES

GATHER, SCATTER, SHARE = 1, 2, 3
# A piece is summed while the next one travels. Smaller ones cost more in messages than they gain.
PIECE_BYTES = 4 << 20
EVERYONE = -1


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that TensorFlow can adopt without copying."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def sum_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Half-width floats are summed in float32."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def weighted_mean(arrays: Sequence[np.ndarray], weights: Sequence[float], out: np.ndarray) -> np.ndarray:
    """Sum in the order given, so that every host gets the same bits. A weight of 0 adds nothing."""
    terms = [(array, weight) for array, weight in zip(arrays, weights) if weight]
    total = sum(weights)
    with np.errstate(all="ignore"):  # Loss scaling makes infinities on purpose.
        if len(terms) > 1 and all(weight == terms[0][1] for _, weight in terms):
            np.add(terms[0][0], terms[1][0], out=out, dtype=out.dtype)
            for array, _ in terms[2:]:
                np.add(out, array, out=out, dtype=out.dtype)
            out *= 1 / len(terms)
        else:
            np.multiply(terms[0][0], terms[0][1] / total, out=out, dtype=out.dtype)
            for array, weight in terms[1:]:
                out += np.multiply(array, weight / total, dtype=out.dtype)
    return out


def weighted_rows(parts: Sequence[Sequence[np.ndarray]], weights: Sequence[float]) -> list[np.ndarray]:
    """Join (row numbers, rows) pairs, scaled so that summing repeated rows gives the weighted mean."""
    terms = [(ids, rows, weight / sum(weights)) for (ids, rows), weight in zip(parts, weights) if weight]
    all_ids = np.concatenate([ids for ids, _, _ in terms])
    out = aligned_empty((len(all_ids), *terms[0][1].shape[1:]), sum_dtype(terms[0][1].dtype))
    start = 0
    for ids, rows, share in terms:
        np.multiply(rows, share, out=out[start : start + len(ids)], dtype=out.dtype)
        start += len(ids)
    return [all_ids, out]


def is_direct(nbytes: int, size: int) -> bool:
    """Whether everyone sends everything. Between two replicas that is also the fewest bytes."""
    return size <= 2 or nbytes <= DIRECT_BYTES


def cut(length: int, itemsize: int, size: int) -> list[tuple[int, slice]]:
    """Cut a flat array into pieces, each with the rank that sums it."""
    direct = is_direct(length * itemsize, size)
    segments = [(EVERYONE, 0, length)] if direct else []
    segments = segments or [(rank, length * rank // size, length * (rank + 1) // size) for rank in range(size)]
    step = PIECE_BYTES // itemsize
    return [
        (rank, slice(at, min(at + step, stop))) for rank, start, stop in segments for at in range(start, stop, step)
    ]


@dataclass
class Reduction:
    """An all-reduce in progress."""

    flat: np.ndarray
    sequence: int
    label: int
    pieces: list[tuple[int, slice]]


class Collectives:
    """One replica's side of collectives. Every replica must make the same calls in the same order."""

    def __init__(self, endpoint: Endpoint, size: int) -> None:
        self.endpoint, self.rank, self.size = endpoint, endpoint.number, size
        self.weights: Sequence[float] = [1.0] * size
        """How much each replica's gradient counts in this step."""
        # Starting at the next rank spreads the first sends over all links.
        self._others = [(self.rank + i) % size for i in range(1, size)]
        self._sequence = 0

    def gather(self, arrays: Sequence[np.ndarray], label: int = 0) -> list[Sequence[np.ndarray]]:
        """Every replica's arrays, by rank. Their shapes may differ."""
        return self.start_gather(arrays, label)()

    def start_gather(self, arrays: Sequence[np.ndarray], label: int) -> Callable[[], list[Sequence[np.ndarray]]]:
        """Queue the sends, and return what waits for the result."""
        self._sequence += 1
        tag = Tag(GATHER, self._sequence)
        self.endpoint.send(self._others, tag, arrays, label)
        return lambda: [arrays if rank == self.rank else self._receive(rank, tag, label) for rank in range(self.size)]

    def start_mean(self, flat: np.ndarray, label: int) -> Reduction:
        """Queue the first round's sends, which go on in the background."""
        self._sequence += 1
        pieces = cut(flat.size, flat.itemsize, self.size)
        first = next((i for i, (rank, _) in enumerate(pieces) if rank > self.rank), 0)
        for index in (*range(first, len(pieces)), *range(first)):
            rank, span = pieces[index]
            if rank != self.rank:
                peers = self._others if rank == EVERYONE else [rank]
                self.endpoint.send(peers, Tag(SCATTER, self._sequence, index), [flat[span]], label)
        return Reduction(flat, self._sequence, label, pieces)

    def finish_means(self, reductions: Sequence[Reduction], leftovers: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        """The weighted means. What rounding a sum to half width loses is written to its `leftovers`."""
        means = [self._sum_own(reduction, leftover) for reduction, leftover in zip(reductions, leftovers)]
        for reduction, mean in zip(reductions, means):
            for index, (rank, span) in enumerate(reduction.pieces):
                if rank not in (EVERYONE, self.rank):
                    (mean[span],) = self._receive(rank, Tag(SHARE, reduction.sequence, index), reduction.label)
        return means

    def _sum_own(self, reduction: Reduction, leftover: np.ndarray | None) -> np.ndarray:
        flat, label = reduction.flat, reduction.label
        mean = aligned_empty(flat.shape, sum_dtype(flat.dtype))
        for index, (rank, span) in enumerate(reduction.pieces):
            if rank not in (EVERYONE, self.rank):
                continue
            tag = Tag(SCATTER, reduction.sequence, index)
            terms = [flat[span] if r == self.rank else self._receive(r, tag, label)[0] for r in range(self.size)]
            piece = weighted_mean(terms, self.weights, mean[span])
            if rank == EVERYONE:
                continue
            shared = piece.astype(flat.dtype, copy=False)
            self.endpoint.send(self._others, Tag(SHARE, reduction.sequence, index), [shared], label)
            if shared is not piece:
                if leftover is not None:
                    with np.errstate(all="ignore"):
                        leftover[span] = (piece - shared) * self.size
                piece[...] = shared
        return mean

    def _receive(self, rank: int, tag: Tag, label: int) -> Sequence[np.ndarray]:
        message = self.endpoint.receive(rank, tag)
        if message.label != label:
            raise TrainingError(
                f"Ranks {self.rank} and {rank} reached different optimizer calls. "
                "Every replica must take the same branch around a call of apply or apply_gradients."
            )
        return message.arrays
