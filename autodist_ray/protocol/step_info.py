"""A step's variables and optimizer calls as plain values, which the driver and owners read."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from functools import cached_property
from typing import Mapping, NamedTuple

from autodist_ray.checkpoint.state import Entry
from autodist_ray.protocol.first_rows import FirstRows


class GradientForm(enum.Enum):
    """How a gradient comes."""

    NONE = enum.auto()
    DENSE = enum.auto()
    ROWS = enum.auto()


@dataclass(frozen=True)
class CallInfo:
    """A call of an optimizer in the step."""

    optimizer: int
    positions: tuple[int, ...]
    forms: tuple[GradientForm, ...]
    is_nested: bool = False
    """Inside a conditional or a loop."""
    depths: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """For each gradient, the longest chain of ops that leads to it, which tells when it is ready."""
    factor_rows: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """For each gradient, the rows of the two matrices that it is the product of, or 0."""
    summed_in: Mapping[int, str] = field(default_factory=dict, compare=False, repr=False)
    """The half-width dtype in which one process would have summed a gradient over its batch, by its place."""
    keys_a_row: Mapping[int, int] = field(default_factory=dict, compare=False, repr=False)
    """By place, for the gradients that come as terms to be summed by key. See `compiler/summed_rows.py`."""


class Exchanged(NamedTuple):
    """A tensor that the replicas exchange inside a step, apart from the gradients."""

    message: int
    """Those with the same number travel together."""
    kind: str
    name: str
    """Of the op that made it."""
    nbytes: int | None
    """That one replica sends, if that is known."""
    origin: int
    """The op's place in its trace."""
    line: str
    """The user's, as `file:line`."""


@dataclass(frozen=True)
class OptimizerInfo:
    name: str
    positions: tuple[int, ...]
    """The variables that it keeps state for."""
    clipnorm: float | None = None
    global_clipnorm: float | None = None
    scales_dynamically: bool = False
    updates_rows: bool = False
    """`update/kernels.py` has its update for a gradient that is given as rows."""
    touches_only_rows: bool = False
    """Nor does weight decay, averaging or a constraint reach the other rows."""
    sees_only_sums: bool = False
    """Summing a sparse gradient's repeated rows beforehand does not change its update."""
    lazy: frozenset[int] = frozenset()
    """The tables with `sparse_updates`."""
    needs_whole: Mapping[int, str] = field(default_factory=dict)
    """Why a variable cannot be split, by position."""
    stays_home: str | None = None
    """Why it cannot run on an owner."""
    step_sets_rate: bool = False
    step_reads_state: bool = False
    keeps_averages: bool = False
    """Then its first kind of per-variable state is the moving average of the weights."""
    slots: int = 0
    place: int | None = None
    """Its index among the optimizers that `model_creator` returned, if it is one."""
    pickled: bytes = field(default=b"", compare=False, repr=False)

    def leaves_other_rows(self, position: int) -> bool:
        return self.touches_only_rows or position in self.lazy


@dataclass(frozen=True)
class StepInfo:
    variables: tuple[Entry, ...]
    """By position."""
    calls: tuple[CallInfo, ...]
    optimizers: tuple[OptimizerInfo, ...]
    read_whole: frozenset[int] = frozenset()
    moving: frozenset[int] = frozenset()
    """Variables that the step writes and that are not trained, such as moving statistics."""
    row_states: frozenset[int] = frozenset()
    """Those of them that hold something for each of a replica's rows, and so are never averaged."""
    is_global: bool = False
    """Whether it can run as one process would on the replicas' batches joined."""
    own_state: frozenset[int] = frozenset()
    """The moving variables that differ between replicas even then."""
    exchanges: tuple[Exchanged, ...] = ()
    """What that takes."""
    validation_writes: frozenset[int] | None = None
    """The variables that a validation inside a fit leaves changed. None if it leaves all state as it was."""
    open_shapes: frozenset[str] = frozenset()
    """The keys of the variables whose shape can change."""
    assigned: frozenset[int] = frozenset()
    """Trained variables that the step also writes itself, with the same values on every replica."""
    crosses_replicas: bool = False
    """Whether it calls `all_reduce` or `all_gather`."""
    sharded: frozenset[int] = frozenset()
    """The tables of `ShardedEmbedding`s."""
    first_rows: Mapping[int, FirstRows] = field(default_factory=dict)
    """Those of them that are unallocated: whoever holds a row makes it."""
    unshardable: frozenset[int] = frozenset()
    """Variables that every replica must hold whole, for how the steps or their optimizers use them."""
    activation_bytes: float = 0.0
    """The most that one replica's step holds at once, beside weights and gradients."""

    @cached_property
    def forms(self) -> dict[int, set[GradientForm]]:
        """The forms of gradient that each variable gets, for those that get any."""
        found: dict[int, set[GradientForm]] = {}
        for call in self.calls:
            for position, form in zip(call.positions, call.forms):
                if form is not GradientForm.NONE:
                    found.setdefault(position, set()).add(form)
        return found

    def is_table(self, position: int) -> bool:
        return self.forms.get(position) == {GradientForm.ROWS}

    @cached_property
    def swept(self) -> frozenset[int]:
        """The tables of which every row moves in a step.

        They are read and then indexed: after one gather from a variable, TensorFlow copies it at each whole update.
        """
        whole = (at for each in self.optimizers for at in each.positions if not each.leaves_other_rows(at))
        return frozenset(filter(self.is_table, whole))
