"""The interface by which a lowered step asks for collectives."""

from __future__ import annotations

import enum
from typing import Callable, NamedTuple, Protocol, Sequence, Union

import tensorflow as tf

from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition.placements import Reduction
from autodist_ray.compiler.sharding.ops import Cut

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


class SliceExchanges(Protocol):
    """For sharded variables. They reach all replicas, in a step of one replica's own code too."""

    size: int
    is_global: bool
    """If not, every tensor is the replica's own, and a reduce-scatter takes the replicas' weighted mean."""

    def own(self, length: int) -> slice:
        """This replica's part of an axis."""

    def begin_gather(self, own: tf.Tensor, cut: Cut) -> Callable[[], tf.Tensor]:
        """Trace the start of an all-gather. Returns what traces the wait for the whole tensor."""

    def begin_scatter(self, term: tf.Tensor, cut: Cut) -> Callable[[], tf.Tensor]:
        """Likewise for a reduce-scatter, which gives this replica's slice."""

    def all_to_all(self, by_rank: Sequence[tf.Tensor], label: int) -> list[tf.Tensor]:
        """Trace sending each replica its tensor. Gives those that came. They have one dtype and number of axes."""


class Exchanges(Protocol):
    """All replicas make the same calls in the same order."""

    rank: int
    size: int
    slices: SliceExchanges | None
    """None if the step has no sharded variable."""

    def exchange(self, requests: Sequence[Request]) -> list[tf.Tensor]:
        """Trace one message."""

    def has_data(self) -> tf.Tensor:
        """Trace a `HAS_DATA`."""

    def elsewhere(self, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
        """On rank 0: trace a node that `runs_once`, unless this process is to run it itself."""
