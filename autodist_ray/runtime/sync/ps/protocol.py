"""The layout of each message between a replica and an owner. Both sides pack and unpack here.

| Kind       | To      | Tag's piece      | Arrays |
|------------|---------|------------------|--------|
| PULL       | owner   |                  | indices in `served`, then row numbers in each; the answer has the rows |
| PUSH       | owner   | channel          | `Push` |
| STATISTICS | replica | channel          | the owner's sums, for clipping |
| TOTALS     | owner   | channel          | everyone's sums |
| REPLY      | replica | channel          | `by_part`, with `reply_widths` |
| LEAVE      | owner   |                  | none; the answer has the values of the owner's `lagging` shards |
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence, TypeVar

import numpy as np

from autodist_ray.comm.means import mean_like, rows_of_a_host
from autodist_ray.runtime.sync.buckets import Reply
from autodist_ray.runtime.sync.plan import Channel

T = TypeVar("T")
_REPLY_WIDTHS = {Reply.NOTHING: 0, Reply.VALUES: 1, Reply.TOUCHED_ROWS: 2}


class Push(NamedTuple):
    controls: np.ndarray
    weight: float
    gradients: Sequence[Sequence[np.ndarray]]
    """For each part of the channel: one array, or row numbers and rows."""

    def pack(self) -> list[np.ndarray]:
        return [np.append(self.controls, self.weight), *itertools.chain(*self.gradients)]

    @classmethod
    def unpack(cls, channel: Channel, arrays: Sequence[np.ndarray]) -> Push:
        head, *rest = arrays
        return cls(head[:-1], float(head[-1]), by_part(rest, gradient_widths(channel)))


def joined(channel: Channel, pushes: Sequence[Push]) -> Push:
    """One push that counts as all of them."""
    weights = [push.weight for push in pushes]
    if not any(weights):
        return pushes[0]
    means = [
        rows_of_a_host(terms, weights, part.keeps_repeats)
        if part.is_rows
        else [mean_like([term[0] for term in terms], weights)]
        for part, terms in zip(channel.parts, zip(*(push.gradients for push in pushes)))
    ]
    return Push(next(push.controls for push in pushes if push.weight), sum(weights), means)


def gradient_widths(channel: Channel) -> list[int]:
    return [2 if part.is_rows else 1 for part in channel.parts]


def reply_widths(channel: Channel) -> list[int]:
    """Nothing, the shard's values, or the touched rows' numbers and then their values."""
    return [_REPLY_WIDTHS[part.reply] for part in channel.parts]


def by_part(flat: Sequence[T], widths: Sequence[int]) -> list[list[T]]:
    items = iter(flat)
    return [list(itertools.islice(items, width)) for width in widths]
