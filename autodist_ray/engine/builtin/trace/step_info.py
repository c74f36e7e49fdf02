"""What a step does, as plain values: enough for a host with no replica to own variables."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Mapping

from autodist_ray.checkpoint.state import Entry

NONE, DENSE, ROWS = "none", "dense", "rows"


@dataclass(frozen=True)
class CallInfo:
    """A call of an optimizer in the step."""

    optimizer: int
    positions: tuple[int, ...]
    kinds: tuple[str, ...]
    """The form of each variable's gradient."""
    is_nested: bool = False


@dataclass(frozen=True)
class OptimizerInfo:
    """An optimizer."""

    name: str
    positions: tuple[int, ...]
    """The variables that it keeps state for."""
    clipnorm: float | None = None
    global_clipnorm: float | None = None
    scales_dynamically: bool = False
    updates_rows: bool = False
    """`updates.py` has its update for a gradient that is given as rows."""
    touches_only_rows: bool = False
    """Nor does weight decay, averaging or a constraint reach the other rows."""
    needs_whole: Mapping[int, str] = field(default_factory=dict)
    """Why a variable cannot be split, by position."""
    stays_home: str | None = None
    """Why it cannot run on an owner."""
    step_sets_rate: bool = False
    keeps_averages: bool = False
    """Then its first kind of per-variable state is the moving average of the weights."""
    has_rate_variable: bool = False
    slots: int = 0
    place: int | None = None
    """Its index among the optimizers that `model_creator` returned, if it is one."""
    pickled: bytes = field(default=b"", compare=False, repr=False)


@dataclass(frozen=True)
class StepInfo:
    variables: tuple[Entry, ...]
    """By position."""
    sites: tuple[CallInfo, ...]
    recipes: tuple[OptimizerInfo, ...]
    read_whole: frozenset[int]
    moving: frozenset[int]
    """Variables that each replica changes for itself, such as moving statistics."""

    @cached_property
    def kinds(self) -> dict[int, set[str]]:
        """The forms of gradient that each variable gets, for those that get any."""
        found: dict[int, set[str]] = {}
        for site in self.sites:
            for position, kind in zip(site.positions, site.kinds):
                if kind != NONE:
                    found.setdefault(position, set()).add(kind)
        return found

    def is_table(self, position: int) -> bool:
        return self.kinds.get(position) == {ROWS}
