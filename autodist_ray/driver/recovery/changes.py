"""Changes to a run's state, other than training. The journal keeps them, to make them again after a failure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Mapping, Protocol, TypeVar

import numpy as np

from autodist_ray.driver import chunks
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state import state_io
from autodist_ray.errors import AutodistRayError
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.messages import Outcome, Steps

T_co = TypeVar("T_co", covariant=True)


class Change(Protocol[T_co]):
    @property
    def nbytes(self) -> int:
        """What it keeps in the driver's memory."""

    def apply(self, run: Run) -> T_co:
        """On the state that it was first made to, it must give the same state again, on any hosts."""


@dataclass(frozen=True)
class Write:
    tensors: Mapping[str, np.ndarray]
    """Whole ones, by key."""

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.tensors.values())

    def apply(self, run: Run) -> None:
        state_io.write(run, state_io.blocks_of(self.tensors))


@dataclass(frozen=True)
class Load:
    """Of some tensors of a saved state."""

    source: state_io.SavedState
    keys: Collection[str]
    nbytes: int = 0

    def apply(self, run: Run) -> None:
        self.source.load_into(run, self.keys)


@dataclass(frozen=True)
class Validation:
    """A trainer's. It is a change if it writes variables, or if it is one part of a pass that is under way."""

    steps: Steps
    in_fit: bool
    nbytes: int = 0

    def apply(self, run: Run) -> Outcome | AutodistRayError:
        return chunks.answer(run, FullEngine.validate, [(self.steps, self.in_fit)] * len(run.team.hosts))
