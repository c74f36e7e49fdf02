"""Where a replica is in its data, and where that is after a restore on another number of replicas."""

from __future__ import annotations

from typing import List, Sequence

Position = List[List[int]]
"""For each stream, its pass and the index in it of the replica's next element."""


def resumed(saved: Sequence[Position], rank: int, size: int, shards_itself: bool) -> Position:
    """`saved` is by rank. Dealt data goes on from the same batch; a shard from the same fraction of its pass."""
    if len(saved) == size:
        return saved[rank]
    if shards_itself:
        return [[passes, index * len(saved) // size] for passes, index in saved[0]]
    return [[passes, index + rank] for passes, index in saved[0]]
