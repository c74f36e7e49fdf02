"""What a trace records about the places where a step sums over its batch."""

from __future__ import annotations

import bisect
import enum
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import keras
import tensorflow as tf


class Kind(enum.Enum):
    SUM = enum.auto()
    MEAN = enum.auto()
    EXTREME = enum.auto()
    COUNT = enum.auto()
    """A cast to float of an integer, which may be a number of rows."""
    GRADIENT = enum.auto()
    """Of variables."""
    ROW_GRADIENT = enum.auto()
    """Of other tensors, such as the inputs."""
    RESULT = enum.auto()
    """Of a metric."""


class Treatment(enum.Enum):
    LOCAL = enum.auto()
    """Left as it is: it sees this replica's rows."""
    ESTIMATE = enum.auto()
    """Scaled so that its weighted mean over replicas is the joined batch's value. That needs no message."""
    GLOBAL = enum.auto()
    """The joined batch's value itself, from the other replicas."""


class Region(enum.Enum):
    PLAIN = enum.auto()
    LAYER = enum.auto()
    """In a layer's call, and not in a loss that it calls."""
    OPAQUE = enum.auto()
    """In a backward pass, or in a metric of Keras's own. Nothing here is a site."""


class Site(NamedTuple):
    key: tuple[object, ...]
    """The same in every trace of the step for these types."""
    kind: Kind
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    takes_first_axis: bool = False


class Decision(NamedTuple):
    treatment: Treatment
    is_irregular: bool = False
    """It runs over a number of elements that the rows do not determine, as after `boolean_mask`."""
    is_total: bool = False
    """It grows with the batch."""


@dataclass
class Record:
    sites: list[Site] = field(default_factory=list)
    crossings: list[tf.Operation] = field(default_factory=list)
    """Each stands for an `all_reduce` or an `all_gather`."""
    gathers: bool = False
    crosses: bool = False
    """Also true for one in a conditional or a loop."""
    roots: list[tf.Tensor] = field(default_factory=list)
    """What the step's effects depend on, beside its outputs and its writes."""
    exact: list[tf.Tensor] = field(default_factory=list)
    """What must have the joined batch's value."""
    results: dict[object, tuple[keras.Metric, int]] = field(default_factory=dict)
    """By the `ref()` of a tensor: the metric that it is a result of, and which."""
    _starts: list[int] = field(default_factory=lambda: [0])
    _regions: list[Region] = field(default_factory=lambda: [Region.PLAIN])

    @property
    def region(self) -> Region:
        return self._regions[-1]

    def enter(self, region: Region, ops_so_far: int) -> None:
        self._starts.append(ops_so_far)
        self._regions.append(region)

    def region_of(self, op_number: int) -> Region:
        """Ops are numbered from 1."""
        return self._regions[bisect.bisect_left(self._starts, op_number) - 1]
