"""A replica's position in its data, its row hashes, and the position after a restore on other replicas."""

from __future__ import annotations

from typing import Dict, Iterable, List, NamedTuple, Sequence

import numpy as np

Position = List[List[int]]
"""For each stream, its pass and the index in it of the replica's next element."""


class KnownPass(NamedTuple):
    batches: Sequence[np.ndarray]
    """From the first on: the hashes of each one's rows."""
    has_places: bool = True
    """False if the rows were read from other shards."""


Known = Dict[int, KnownPass]
"""Of one stream, by pass."""


class Marks(NamedTuple):
    """Of batches that follow each other."""

    passes: int
    first: int
    sizes: np.ndarray
    hashes: np.ndarray


def merged(marks: Iterable[Marks]) -> list[Marks]:
    """The same, with those that follow each other as one."""
    runs: list[list[Marks]] = []
    for each in marks:
        last = runs[-1][-1] if runs else None
        if last is None or (each.passes, each.first) != (last.passes, last.first + len(last.sizes)):
            runs.append([])
        runs[-1].append(each)
    return [
        run[0]._replace(sizes=np.concatenate([x.sizes for x in run]), hashes=np.concatenate([x.hashes for x in run]))
        for run in runs
    ]


def resumed(saved: Sequence[Position], rank: int, size: int, shards_itself: bool) -> Position:
    """`saved` is by rank. Dealt data goes on from the same batch; a shard from the same fraction of its pass."""
    if len(saved) == size:
        return saved[rank]
    if shards_itself:
        return [[passes, index * len(saved) // size] for passes, index in saved[0]]
    return [[passes, index + rank] for passes, index in saved[0]]
