"""The interface by which a lowered step asks for collectives."""

from __future__ import annotations

import enum
from typing import NamedTuple, Protocol, Sequence, Union

import tensorflow as tf

from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition.placements import Reduction

Count = Union[int, tf.Tensor]
"""A number, or an int32 scalar if it is known only when the step runs."""


class Span(NamedTuple):
    """One replica's chunk of some rows."""

    start: Count
    length: Count
    total: Count


class Collect(enum.Enum):
    ROWS = "rows"
    """The slices, joined."""
    FIRST = "result"
    """Rank 0's tensor."""
    SPAN = "count"
    """From a number of rows: how many the earlier ranks have, and how many all have."""
    MOMENTS = "statistics"
    """From a stack of a count, a mean and a variance: those of all replicas' values."""


class Request(NamedTuple):
    """One tensor in an exchange."""

    source: Node | None
    """What made it. None for a tensor of the batch, or one that a loop carries."""
    tensor: tf.Tensor
    how: Reduction | Collect
    shape: tf.TensorShape
    """Of the result."""
    axis: int = 0
    runs: Sequence[tuple[Count, Count, Count]] = ()
    """For rows, each run's outer length, and the length of its chunk here and in the whole. With none, the slices have
    any lengths, and are joined in rank order."""
    starts: Sequence[Count] = ()
    """For each run, where this replica's chunk begins in the whole."""


class Exchanges(Protocol):
    """All replicas make the same calls in the same order."""

    rank: int
    size: int

    def exchange(self, requests: Sequence[Request]) -> list[tf.Tensor]:
        """Trace one message."""

    def has_data(self) -> tf.Tensor:
        """Trace a `HAS_DATA`."""

    def elsewhere(self, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
        """On rank 0: trace a node that `runs_once`, unless this process is to run it itself."""
