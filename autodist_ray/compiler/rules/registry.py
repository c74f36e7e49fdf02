"""The three kinds of rule, and what a rule sees and answers.

Most ops have a `Signature`, which names their axes as `einsum` does. A `rule` decides for itself, and is asked first.
A `linear` op can work on partial sums. An op that none of them fits gets its inputs whole.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Hashable, Mapping, NamedTuple, Optional, Sequence, TypeVar

import tensorflow as tf

from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition.placements import Facts, OwnRows, Placement, Reduction, Rows
from autodist_ray.compiler.partition.sizes import Size, may_be_minus_one
from autodist_ray.compiler.partition.values import numbers

if TYPE_CHECKING:
    from autodist_ray.compiler.partition.lower import Scope
    from autodist_ray.compiler.partition.propagate import Propagation

Labels = Sequence[Optional[Hashable]]
"""One for each axis. None marks an axis that the op needs whole."""
Emit = Callable[["Scope", Sequence[tf.Tensor]], Sequence[tf.Tensor]]
SomeDims = Optional[Sequence[Optional[Size]]]
F = TypeVar("F")


class Unsplittable(Exception):
    """The rules cannot be applied to this step at all."""


class Signature(NamedTuple):
    """A matrix product is `Signature(["ik", "kj"], ["ij"])`. Any labelled axis can be the one that is split."""

    inputs: Sequence[Labels]
    """Those that are left out are needed whole."""
    outputs: Sequence[Labels]
    reduction: Reduction | None = Reduction.SUM
    """What becomes of an axis that an output lacks."""
    broadcasts: bool = False
    shapes: Mapping[int, Labels] = {}
    """The inputs that are shapes, with a label for each element."""
    dims: Sequence[SomeDims] = ()
    """What else is known of the outputs' shapes."""
    is_costly: bool = False
    """Worth splitting a whole batch for, and too dear to run twice."""
    creates: bool = False
    """It can make slices from whole inputs."""
    needs_rows: bool = False
    """Its kernel may fail on an empty slice, or leave its result unset, so a replica with no rows skips it."""


class Choice(NamedTuple):
    """How one node runs."""

    inputs: Sequence[Placement]
    outputs: Sequence[Placement]
    emit: Emit | None = None
    """Default: the op itself."""
    dims: Sequence[SomeDims] = ()
    own_rows: OwnRows | None = None
    """Of the first output."""
    can_repeat: bool = True
    """Whether the op may be run again, whole, in place of gathering its result."""
    exchanges: bool = False
    """Whether `emit` makes an exchange of its own."""
    facts: Sequence[Facts] = ()
    """All that is known of the outputs, for a rule that only hands values on."""
    divisor: Size | None = None
    """For a mean: `emit` gives a term of the sum, which is divided by this only once it is known who wants it."""
    gathers_if_seen: bool = False
    """For a sum: whoever needs it whole gets the op itself, run on the gathered rows."""


class Site:
    """A node, with what is known of its inputs."""

    def __init__(self, node: Node, inputs: Sequence[Facts], context: Propagation) -> None:
        self.node, self.inputs, self.context = node, inputs, context
        self.attrs = node.definition.attr

    def dims(self, index: int = 0) -> tuple[Size, ...]:
        dims = self.inputs[index].dims
        if dims is None:
            raise NotKnown
        return dims

    def rank(self, index: int = 0) -> int:
        return len(self.dims(index))

    def sizes(self, index: int) -> list[Size]:
        """The elements of an input."""
        value = self.inputs[index].value
        if value is None:
            raise NotKnown
        return value.ravel().tolist()

    def shape(self, index: int) -> list[Size | None]:
        """As `sizes`, for an op to which -1 has a meaning of its own. None stands for a size that may be that."""
        return [None if may_be_minus_one(size) else size for size in self.sizes(index)]

    def ints(self, index: int) -> list[int]:
        found = numbers(self.inputs[index].value)
        if found is None:
            raise NotKnown
        return found

    def rows(self, index: int = 0) -> Rows | None:
        placement = self.inputs[index].placement
        return placement if isinstance(placement, Rows) else None

    def axes(self, index: int = 0, without: Sequence[int] = ()) -> list[int | None]:
        """Labels for an input: each axis's own number, but for those that are needed whole."""
        rank = self.rank(index)
        whole = {axis % rank for axis in without} if rank else set()
        return [None if axis in whole else axis for axis in range(rank)]


class NotKnown(Exception):
    """A rule needs a rank or a value that is not known, and so does not apply."""


SIGNATURES: dict[str, Callable[[Site], Signature | None]] = {}
RULES: dict[str, Callable[[Site], Choice | None]] = {}
ADDS: dict[str, slice] = {}
"""The ops that are linear in these inputs together, as a sum is."""
SCALES: dict[str, slice] = {}
"""The ops that are linear in any one of these inputs, as a product is."""
MOVES: dict[str, slice] = {}
"""The ops that only move, negate or add up the elements of this input."""


def signature(ops: str) -> Callable[[F], F]:
    return _registering(SIGNATURES, ops)


def rule(ops: str) -> Callable[[F], F]:
    return _registering(RULES, ops)


def linear(table: dict[str, slice], ops: str, inputs: slice) -> None:
    table.update(dict.fromkeys(ops.split(), inputs))


def _registering(table: dict, ops: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(ops.split(), function))
        return function

    return register
