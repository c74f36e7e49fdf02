"""How the tensors of a joined batch lie among the replicas."""

from __future__ import annotations

import enum
from typing import NamedTuple, Sequence

import numpy as np

from autodist_ray.compiler.ir import Tensor
from autodist_ray.compiler.partition.placements import REPLICATED, Base, Facts, Layout, Rows
from autodist_ray.compiler.partition.sizes import Origin, Symbol, of_symbol


class Role(enum.Enum):
    ROWS = enum.auto()
    """Cut along its first axis."""
    WHOLE = enum.auto()
    ROW_SPLITS = enum.auto()
    """Whole, and one longer than its group: where the rows of a ragged tensor begin."""
    INNER_SPLITS = enum.auto()
    """Whole: where the further levels of a ragged tensor begin."""
    DENSE_SHAPE = enum.auto()
    """Whole, and beginning with its group's length: the shape of a sparse tensor."""


class Part(NamedTuple):
    role: Role
    group: int = 0


class Split(NamedTuple):
    """Tensors of one length form a group, and are cut alike. Group 0 has the batch's rows."""

    parts: tuple[Part, ...]
    """For each tensor of the batch."""
    lengths: tuple[tuple[int, ...], ...]
    """For each group, by rank."""

    @property
    def can_use_rules(self) -> bool:
        """Rules take it that the whole of a group is never broadcast or squeezed."""
        return all(sum(lengths) > 1 for lengths in self.lengths)

    @property
    def all_have_rows(self) -> bool:
        return all(map(all, self.lengths))


def placed(inputs: Sequence[Tensor], parts: Sequence[Part]) -> tuple[list[Facts], list[Base]]:
    """What is known of the inputs of a step, and the base of each group."""
    bases = []
    counted = (Role.ROWS, Role.ROW_SPLITS, Role.DENSE_SHAPE)
    for group in range(max((part.group + 1 for part in parts if part.role in counted), default=0)):
        symbol = Symbol(Origin.ROWS, -1 - group)
        shapes = [tensor.shape for tensor, part in zip(inputs, parts) if part == Part(Role.ROWS, group)]
        static = next((shape[0] for shape in shapes if shape and shape[0] is not None), None)
        bases.append(Base(symbol, of_symbol(symbol) if static is None else static))

    def facts(tensor: Tensor, part: Part) -> Facts:
        if part.role is Role.ROWS:
            return Facts(Rows(0, Layout.of(bases[part.group])), None)
        if part.role is Role.ROW_SPLITS:
            return Facts(REPLICATED, (bases[part.group].total + 1,))
        if part.role is Role.DENSE_SHAPE and tensor.shape and tensor.shape[0]:
            return Facts(REPLICATED, None, np.array([bases[part.group].total, *[None] * (tensor.shape[0] - 1)], object))
        return Facts(REPLICATED, None)

    return list(map(facts, inputs, parts)), bases
