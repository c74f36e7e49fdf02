"""Counts the memory that a step needs while it runs, from the shapes in its graph. Pure."""

from __future__ import annotations

import math
from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Tensor
from autodist_ray.compiler.partition.placements import Rows
from autodist_ray.compiler.partition.propagate import Propagation
from autodist_ray.compiler.partition.sizes import estimated
from autodist_ray.compiler.partition.values import numbers

# Their results share the memory of their first input.
_VIEWS = ("Reshape", "ExpandDims", "Squeeze", "Identity", "EnsureShape")


def peak_bytes(propagation: Propagation, lengths: Sequence[Sequence[int]]) -> float:
    """Of one replica, if the ops run in the order of the trace. `lengths` are those of the batch's `Split`.

    Weights and their gradients are left out, as the strategy decides those. A size that the data decides counts as 1.
    """
    return _Counter(propagation, lengths).peak(propagation.step.graph)


class _Counter:
    def __init__(self, propagation: Propagation, lengths: Sequence[Sequence[int]]) -> None:
        self._facts, self._rows = propagation.facts, list(map(sum, lengths))
        self._size = len(lengths[0]) if lengths else 1
        shapes = [tuple(each.shape) for each in propagation.step.variables.values() if each.shape.rank]
        # A tied weight is also used transposed.
        self._weights = {*shapes, *(shape[::-1] for shape in shapes)}

    def peak(self, graph: Graph) -> float:
        bases: dict[Tensor, Tensor] = {}
        last_uses: dict[Tensor, Node] = {}
        for node in graph.nodes:
            if node.op in _VIEWS:
                bases[node.outputs[0]] = bases.get(node.inputs[0], node.inputs[0])
            last_uses.update((bases.get(tensor, tensor), node) for tensor in (*node.needs, *node.outputs))
        alive = {tensor: self._nbytes(tensor) for tensor in graph.inputs}
        peak = now = sum(alive.values())
        for node in graph.nodes:
            made = {tensor: self._nbytes(tensor) for tensor in node.outputs if tensor not in bases}
            lists = [tensor for tensor in made if tensor.dtype is tf.variant]
            if node.op == ir.WHILE and lists:
                made.update(dict.fromkeys(lists, self._kept_by(node) / len(lists)))
            alive.update(made)
            now += sum(made.values())
            peak = max(peak, now + max(map(self.peak, node.bodies), default=0))
            used = {bases.get(tensor, tensor) for tensor in (*node.needs, *node.outputs)}
            now -= sum(alive.pop(tensor, 0) for tensor in used if last_uses[tensor] is node)
        return peak

    def _kept_by(self, loop: Node) -> float:
        """In lists, for its results and for the backward pass."""
        condition, body = loop.bodies
        limits = [numbers(self._facts[node.inputs[1]].value) for node in condition.nodes if node.op == "Less"]
        iterations = min((limit[0] for limit in limits if limit and limit[0] > 0), default=1)
        stores = [node for node in body.nodes if node.op in ("TensorListPushBack", "TensorListSetItem")]
        return iterations * sum(self._nbytes(node.inputs[-1]) for node in stores)

    def _nbytes(self, tensor: Tensor) -> float:
        placement, dims = self._facts[tensor][:2]
        is_rows = isinstance(placement, Rows)
        if dims is None or not tensor.dtype.is_numeric or (dims in self._weights and not is_rows):
            return 0
        elements = math.prod(estimated(size, self._rows, 1) for size in dims)
        return elements * tensor.dtype.size / (self._size if is_rows else 1)
