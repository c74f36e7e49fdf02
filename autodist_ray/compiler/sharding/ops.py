"""The ops that a sharded step has beside TensorFlow's. `rules/sharded.py` places and emits them."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

BEGIN_GATHER, END_GATHER = "AutodistBeginGather", "AutodistEndGather"
"""From a slice to the whole tensor. The first gives a token, which the second takes."""
BEGIN_SCATTER, END_SCATTER = "AutodistBeginScatter", "AutodistEndScatter"
"""From any tensor to its slice. Terms of a sum are reduce-scattered, and anything else is cut."""
TIMES_SLICE = "AutodistTimesSlice"
"""A product of rows and a weight, from the rows and the weight's slice."""
SLICE_OF_PRODUCT = "AutodistSliceOfProduct"
"""The slice of a product that sums over the rows of both factors, as a weight's gradient does."""
LOOK_UP = "AutodistLookUp"
"""Rows of a table, from its slice, or the handle of that, and their numbers."""
SLICE_OF_ROW_SUMS = "AutodistSliceOfRowSums"
"""The slice of a lookup's dense gradient, from the gradient's rows and their numbers."""
TEMPORARY = "AutodistTemporary"
"""The handle of a new variable that holds its input. The variable is freed after its last use."""

WAITS = (END_GATHER, END_SCATTER, TIMES_SLICE, SLICE_OF_PRODUCT, LOOK_UP, SLICE_OF_ROW_SUMS)
COLLECTIVES = (BEGIN_GATHER, BEGIN_SCATTER, *WAITS)
ALL = (*COLLECTIVES, TEMPORARY)


class Cut(NamedTuple):
    """Where the slices of a tensor are cut."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    axis: int
    label: int
    """The number of the variable that it is for. Replicas whose steps have gone different ways can tell by it."""

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def slice_shape(self) -> tuple[int | None, ...]:
        """It holds on every replica."""
        return tuple(None if axis == self.axis else size for axis, size in enumerate(self.shape))


class Stored(NamedTuple):
    """How one replica stores a sharded variable."""

    variable: tf.Variable
    """It holds the slice."""
    cut: Cut
    moves_rows: bool | None
    """None chooses the cheaper way for each product."""


class Detail(NamedTuple):
    """The `Node.detail` of these ops."""

    cut: Cut
    factors: tuple[str, str] = ("", "")
    """For a product, the letters of each factor's axes, as in `einsum`."""
    result: str = ""
