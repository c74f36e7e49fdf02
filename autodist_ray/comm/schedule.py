"""Who sums which piece of an all-reduce. Pure, so the cost model can ask too."""

from __future__ import annotations

import functools
from typing import NamedTuple, Sequence

ONE_ROUND_BYTES = 16 << 10
# Up to here, a message costs more than its bytes do, so it pays to send all of them in each of log n rounds.
IN_PAIRS_BYTES = 64 << 10
# A larger gradient travels alone, as soon as it is made. Fusing it would copy it twice, and hold it back.
EARLY_BYTES = 256 << 10
# A piece is summed while the next one travels. Smaller ones cost more in messages than they gain.
PIECE_BYTES = 4 << 20


class Piece(NamedTuple):
    rank: int
    """The replica that sums it."""
    span: slice


def takes_one_round(nbytes: float, size: int) -> bool:
    """Whether everyone sends everything. Between two replicas that is also the fewest bytes."""
    return size <= 2 or nbytes <= ONE_ROUND_BYTES


def goes_in_pairs(nbytes: float, size: int) -> bool:
    """Among three or five, it would take as many rounds as there are others to send to in one."""
    return rounds_in_pairs(size) < size - 1 and nbytes <= IN_PAIRS_BYTES


class Pairing(NamedTuple):
    """One rank's part in recursive doubling. In each round, two neighbouring blocks of ranks trade what they have.

    That needs a power of two, so some ranks first hand their terms to the rank before them, and then wait for the
    result.
    """

    helps: int | None
    """The rank after this one, for which it speaks."""
    is_helped: bool
    partners: Sequence[int]
    """By round."""


@functools.lru_cache(maxsize=None)
def pairing(rank: int, size: int) -> Pairing:
    rounds = size.bit_length() - 1
    extra = size - (1 << rounds)
    if rank < 2 * extra and rank % 2:
        return Pairing(None, True, ())
    place = rank // 2 if rank < 2 * extra else rank - extra
    others = [place ^ (1 << number) for number in range(rounds)]
    partners = [2 * other if other < extra else other + extra for other in others]
    return Pairing(rank + 1 if rank < 2 * extra else None, False, partners)


def rounds_in_pairs(size: int) -> int:
    """The most that any rank takes part in."""
    rounds = size.bit_length() - 1
    return rounds + 2 * (size > 1 << rounds)


def is_cheaper_to_move_rows(in_slices: float, whole: float, weight: float, size: int) -> bool:
    """For a product with a sharded weight, from the bytes of a replica's two tensors of rows, and of the weight.

    Each other replica gets a slice of the first and all of the second, in two rounds that the step waits for. Or else
    it gets a slice of the weight, while the step computes.
    """
    return in_slices / size + whole + 2 * IN_PAIRS_BYTES < weight / size


def segment(length: int, rank: int, size: int) -> slice:
    """The part of a flat array that a rank sums."""
    return slice(length * rank // size, length * (rank + 1) // size)


def lengths_of(total: int, weights: Sequence[float]) -> list[int]:
    """In proportion, as nearly as whole numbers allow, and with at least one each. The total must allow that."""
    lengths, left, rest = [0] * len(weights), total, sum(weights)
    # The lightest come first, so that the heaviest make up for any that was raised to one.
    for done, index in enumerate(sorted(range(len(weights)), key=weights.__getitem__), 1):
        most = left - (len(weights) - done)
        lengths[index] = most if done == len(weights) else min(max(round(left * weights[index] / rest), 1), most)
        left, rest = left - lengths[index], rest - weights[index]
    return lengths


def spans(whole: slice, itemsize: int) -> list[slice]:
    step = PIECE_BYTES // itemsize
    return [slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step)]


def pieces(length: int, itemsize: int, size: int) -> list[Piece]:
    return [Piece(rank, span) for rank in range(size) for span in spans(segment(length, rank, size), itemsize)]
