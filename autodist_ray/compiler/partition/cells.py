"""Merges the facts of values that arrive by several paths: around a loop, out of branches, through lists."""

from __future__ import annotations

from typing import Callable, Hashable

import numpy as np
import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Node, Tensor
from autodist_ray.compiler.partition.placements import REPLICATED, SUMMED, Facts, Rows, as_dims
from autodist_ray.compiler.partition.sizes import Size, Symbol, symbols_in

_STORES = ("TensorListSetItem", "TensorListPushBack", "OptionalFromValue")
_LOADS = ("TensorListGetItem", "TensorListPopBack", "OptionalGetValue")


class Cells:
    """A cell takes the first placement that is not `Replicated`, and keeps it. Other values are converted to that.

    Sizes on which the paths disagree become None. So does one that only a body can compute, as `is_visible` tells.
    """

    def __init__(self, is_visible: Callable[[Symbol], bool]) -> None:
        self.changes = 0
        self._is_visible = is_visible
        self._cells: dict[Hashable, Facts] = {}
        self._whole: set[Hashable] = set()

    def read(self, key: Hashable) -> Facts | None:
        return self._cells.get(key)

    def store(self, key: Hashable, facts: Facts, keeps_sums: bool = True) -> Facts:
        """Returns what holds for this value and all earlier ones."""
        new, old = self._exported(facts), self._cells.get(key)
        if new.placement == SUMMED and not keeps_sums:
            new = new._replace(placement=REPLICATED)
        merged = new if old is None else _merged(old, new)
        rows = merged.placement
        if isinstance(rows, Rows):
            lengths = {each.dims[rows.axis] if each.dims else None for each in (merged, new)}
            if lengths != {rows.layout.total}:
                self._whole.add(key)
        self._set(key, merged._replace(placement=REPLICATED) if key in self._whole else merged)
        return self._cells[key]

    def make_whole(self, key: Hashable) -> None:
        self._whole.add(key)
        self._set(key, self._cells[key]._replace(placement=REPLICATED))

    def forget(self, key: Hashable) -> None:
        """Values of which nothing is known may arrive too."""
        self._whole.add(key)
        if key in self._cells:
            self._set(key, Facts(REPLICATED, None))

    def forget_value(self, key: Hashable) -> None:
        if key in self._cells:
            self._set(key, self._cells[key]._replace(value=None))

    def _set(self, key: Hashable, facts: Facts) -> None:
        old = self._cells.get(key)
        is_same = old and old[:2] == facts[:2] and old.is_scaled == facts.is_scaled
        if not (old and is_same and _are_equal(facts.value, old.value)):
            self._cells[key], self.changes = facts, self.changes + 1

    def _exported(self, facts: Facts) -> Facts:
        placement = facts.placement
        is_rows = isinstance(placement, Rows) and all(map(self._is_visible, placement.layout.symbols))
        if not ((is_rows and not facts.is_free) or placement == SUMMED):
            placement = REPLICATED
        dims = None if facts.dims is None else tuple(map(self._visible, facts.dims))
        value = None if facts.value is None else np.array(np.frompyfunc(self._visible, 1, 1)(facts.value), object)
        return Facts(placement, as_dims(dims), value, is_scaled=facts.is_scaled)

    def _visible(self, size: Size | None) -> Size | None:
        return size if size is not None and all(map(self._is_visible, symbols_in(size))) else None


def _merged(old: Facts, new: Facts) -> Facts:
    dims = value = None
    if old.dims is not None and new.dims is not None and len(old.dims) == len(new.dims):
        dims = tuple(first if first == second else None for first, second in zip(old.dims, new.dims))
    if old.value is not None and new.value is not None and old.value.shape == new.value.shape:
        value = np.where(old.value == new.value, old.value, np.array(None))
    placement = new.placement if old.placement == REPLICATED else old.placement
    return Facts(placement, as_dims(dims), value, is_scaled=old.is_scaled or new.is_scaled)


def _are_equal(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    return first is second if first is None or second is None else first.tolist() == second.tolist()


def families(graph: ir.Graph) -> dict[Tensor, int]:
    """For each list or optional, a number that all its versions share."""
    parents: dict[Tensor, Tensor] = {}

    def root(tensor: Tensor) -> Tensor:
        while parents.setdefault(tensor, tensor) is not tensor:
            tensor = parents[tensor]
        return tensor

    def unite(tensors: list[Tensor]) -> bool:
        roots = list(dict.fromkeys(root(each) for each in tensors if each.dtype is tf.variant))
        parents.update((each, roots[0]) for each in roots[1:])
        return len(roots) > 1

    nested: list[tuple[Tensor, Tensor]] = []
    for node in graph.walk():
        for versions in _versions(node, nested):
            unite(versions)
    is_changing = bool(nested)
    while is_changing:
        elements: dict[Tensor, list[Tensor]] = {}
        for outer, inner in nested:
            elements.setdefault(root(outer), []).append(inner)
        is_changing = sum(map(unite, elements.values())) > 0
    return {tensor: root(tensor).number for tensor in list(parents)}


def _versions(node: Node, nested: list[tuple[Tensor, Tensor]]) -> list[list[Tensor]]:
    """The groups of its tensors that are one list. Pairs of a list and a list in it are added to `nested`."""
    if node.op == ir.WHILE:
        condition, body = node.bodies
        return list(map(list, zip(node.inputs, node.outputs, condition.inputs, body.inputs, body.outputs)))
    if node.bodies:
        results = zip(node.outputs, *(body.outputs for body in node.bodies))
        return [*map(list, results), *map(list, zip(node.inputs, node.bodies[0].inputs))]
    if node.op in _STORES and node.inputs and node.inputs[-1].dtype is tf.variant:
        nested.append((node.outputs[0], node.inputs[-1]))
        return [[*node.inputs[:-1], *node.outputs], node.inputs[-1:]]
    if node.op in _LOADS and node.outputs[-1].dtype is tf.variant:
        nested.append((node.inputs[0], node.outputs[-1]))
        return [[*node.inputs, *node.outputs[:-1]], node.outputs[-1:]]
    return [[*node.inputs, *node.outputs]]
