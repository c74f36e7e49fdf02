"""Where the value of a tensor lies among the replicas, and what else is known of it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple, Optional, Sequence, Tuple, Union, cast

import numpy as np

from autodist_ray.compiler.partition.sizes import Size, Symbol, product, quotient, symbols_in


class Base(NamedTuple):
    """Rows that are dealt in rank order: a batch's, or those that a mask has selected."""

    symbol: Symbol
    total: Size
    are_examples: bool = True
    """Whether they are the batch's rows or some of those, and not parts of rows, which may be far more."""


class Run(NamedTuple):
    """A chunk of an axis that is `[outer, rows, block]` flattened.

    Reshaping `[B, T, D]` to `[B·T, D]` gives a block of T; concatenating real and fake rows gives an outer of 2.
    """

    base: Base
    outer: Size = 1
    block: Size = 1

    @property
    def total(self) -> Size:
        return self.outer * self.base.total * self.block


@dataclass(frozen=True)
class Layout:
    """Which places of an axis each replica holds."""

    runs: tuple[Run, ...]

    @classmethod
    def of(cls, base: Base, outer: Size = 1, block: Size = 1) -> Layout:
        return cls((Run(base, outer, block),))

    @classmethod
    def joined(cls, layouts: Sequence[Layout]) -> Layout:
        runs: list[Run] = []
        for run in (run for layout in layouts for run in layout.runs):
            if runs and (runs[-1].base, runs[-1].block) == (run.base, run.block):
                run = run._replace(outer=runs.pop().outer + run.outer)
            runs.append(run)
        return cls(tuple(runs))

    @property
    def total(self) -> Size:
        return sum((run.total for run in self.runs), 0)

    @property
    def is_contiguous(self) -> bool:
        """Whether each replica holds one chunk."""
        return len(self.runs) == 1 and self.runs[0].outer == 1

    @property
    def symbols(self) -> set[Symbol]:
        return {each for run in self.runs for each in (run.base.symbol, *symbols_in(run.outer), *symbols_in(run.block))}

    def has_one_number_for_each_example(self, dims: Sequence[Size]) -> bool:
        """For a tensor of those sizes, of which this is an axis."""
        return any(run.base.are_examples and product(dims) == run.base.total for run in self.runs)

    def fits(self, other: Layout) -> bool:
        """Whether they are the same, given that the two axes are equally long."""
        if len(self.runs) != 1 or len(other.runs) != 1:
            return self == other
        (own,), (theirs,) = self.runs, other.runs
        are_numbers = isinstance(own.total, int) and isinstance(theirs.total, int)
        if are_numbers or own.base != theirs.base:
            return own == theirs
        return own.outer == theirs.outer or own.block == theirs.block

    def cut(self, place: Size) -> tuple[Layout, Layout] | None:
        """What lies before and after a place. None if that would part the rows of a run."""
        before: list[Run] = []
        for index, run in enumerate(self.runs):
            count = quotient(place, run.base.total * run.block)
            if isinstance(count, int) and isinstance(run.outer, int) and 0 <= count <= run.outer:
                head, tail = run._replace(outer=count), run._replace(outer=run.outer - count)
                parts = [*before, head], [tail, *self.runs[index + 1 :]]
                first, second = (Layout(tuple(each for each in part if each.outer != 0)) for part in parts)
                return first, second
            before.append(run)
            place = place - run.total
        return None


class Reduction(enum.Enum):
    """For booleans, the minimum is `all` and the maximum is `any`."""

    SUM = "sum"
    MAX = "maximum"
    MIN = "minimum"
    PRODUCT = "product"


@dataclass(frozen=True)
class Replicated:
    """Every replica has the whole value, as of a weight."""


@dataclass(frozen=True)
class Rows:
    """Each replica has a slice of one axis, as of an activation."""

    axis: int
    layout: Layout


@dataclass(frozen=True)
class Partial:
    """Each replica has one term of the value, as of a loss or a weight's gradient."""

    reduction: Reduction = Reduction.SUM


@dataclass(frozen=True)
class Sliced:
    """Each replica has its slice of a sharded weight, or of its gradient. Only `rules/sharded.py` knows it."""


Placement = Union[Replicated, Rows, Partial, Sliced]
REPLICATED, SUMMED, SLICED = Replicated(), Partial(), Sliced()
Dims = Optional[Tuple[Size, ...]]
"""The shape of the whole value. None if its rank is not known."""


def are_alike(first: Placement, second: Placement) -> bool:
    if isinstance(first, Rows) and isinstance(second, Rows):
        return first.axis == second.axis and first.layout.fits(second.layout)
    return first == second


class OwnRows(NamedTuple):
    """Says of integers that they are places in a layout which the replica that holds them also holds."""

    layout: Layout
    in_first_column: bool = False
    """Only `[..., 0]` are, as in the result of `tf.where`."""


class Facts(NamedTuple):
    placement: Placement
    dims: Dims
    value: np.ndarray | None = None
    """Of a few replicated integers, such as a shape: an array of sizes."""
    is_free: bool = False
    """Rows that owe nothing to the data, such as noise. Making all of them takes no exchange."""
    own_rows: OwnRows | None = None
    axes: tuple[bool | None, ...] | None = None
    """Of the axes that a broadcast's gradient is summed over: for each axis whether it is one, if that is known."""
    is_scaled: bool = False
    """Of a sum: its terms have been multiplied or divided, so they do not add up to exactly the script's value."""
    is_recomputed: bool = False
    """Of a sum: it is made whole by running its op again, on whole inputs. `sums.py` says why."""

    def needs_exchange(self, wanted: Placement) -> bool:
        return not (isinstance(self.placement, Replicated) or self.is_free or are_alike(self.placement, wanted))


def as_dims(sizes: Sequence[Size | None] | None) -> tuple[Size, ...] | None:
    """For facts on their way to propagation, which gives a symbol to each size that is None."""
    return None if sizes is None else cast("tuple[Size, ...]", tuple(sizes))
