"""Groups the dense gradients of an optimizer call into messages, in the order in which the backward pass makes them."""

from __future__ import annotations

import enum
from typing import Callable, Hashable, NamedTuple, Sequence

import numpy as np

from autodist_ray.comm.schedule import EARLY_BYTES
from autodist_ray.strategy.plan import Shard

# A bucket that has grown so large leaves without the rest of its group.
_FULL_BYTES = 1 << 20


class Reply(enum.Enum):
    """What an owner sends back for a shard after updating it."""

    NOTHING = enum.auto()
    TOUCHED_ROWS = enum.auto()
    VALUES = enum.auto()


class Way(enum.Enum):
    """How a dense gradient gets to the other replicas. All but `RING` and `NCCL` go by ZeroMQ."""

    ALL_REDUCE = enum.auto()
    RING = enum.auto()
    NCCL = enum.auto()
    FACTORS = enum.auto()
    LOW_RANK = enum.auto()
    SLICES = enum.auto()
    """Each replica gets the mean of the slice that it updates."""

    @property
    def is_tensorflows(self) -> bool:
        return self in (Way.RING, Way.NCCL)


class GradientShard(NamedTuple):
    """A shard's share of one gradient."""

    index: int  # type: ignore[assignment]
    """The gradient's place in the call."""
    position: int
    shard: Shard
    is_rows: bool
    reply: Reply = Reply.NOTHING
    keeps_repeats: bool = False
    """Of a sparse gradient: its repeated rows reach the optimizer one by one, and are not summed on the way."""
    keys_a_row: int = 1
    """Above 1, the row numbers of a sparse gradient are keys, as `compiler/summed_rows.py` describes."""

    def cut_rows(self, keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard's piece of a sparse gradient, with the keys of its own row numbers."""
        if self.keys_a_row == 1:
            return self.shard.cut_rows(keys, values)
        ids, lookups = np.divmod(keys, self.keys_a_row)
        held, _ = self.shard.locate(ids)
        own_ids, own_values = self.shard.cut_rows(ids, values)
        return own_ids * self.keys_a_row + lookups[held], own_values


class Bucket(NamedTuple):
    """Dense gradients that travel together, or the rows of one table."""

    parts: tuple[GradientShard, ...]
    way: Way
    label: int
    """The same on every replica and in every trace."""


def buckets_of(
    parts: Sequence[GradientShard], way_of: Callable[[GradientShard], Way], depths: Sequence[int], label: int
) -> tuple[Bucket, ...]:
    """`depths` are by a gradient's place in the call. The labels follow `label`."""
    when = lambda part: (depths[part.index], -part.index)
    groups: list[list[GradientShard]] = []
    filling: dict[Hashable, tuple[list[GradientShard], float]] = {}
    for part in sorted((part for part in parts if not part.is_rows), key=when):
        shard, way = part.shard, way_of(part)
        key: Hashable = (way, shard.rule, shard.group, shard.variable.dtype)
        if way is Way.LOW_RANK:
            key = (way, shard.variable.dtype)
        elif way is Way.FACTORS or shard.nbytes > EARLY_BYTES:
            key = part
        group, nbytes = filling.pop(key, ([], 0))
        if not group:
            groups.append(group)
        group.append(part)
        if way is Way.LOW_RANK or nbytes + shard.nbytes < _FULL_BYTES:
            filling[key] = group, nbytes + shard.nbytes
    groups.sort(key=lambda group: when(group[-1]))
    return tuple(Bucket(tuple(group), way_of(group[0]), number) for number, group in enumerate(groups, label + 1))
