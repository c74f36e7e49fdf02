"""What the passes of one rewrite share: new tensors and nodes, and what is known of the old ones."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Mapping, Sequence

import tensorflow as tf

from autodist_ray.compiler import editing
from autodist_ray.compiler.ir import Graph, Node, Tensor
from autodist_ray.compiler.partition.placements import REPLICATED, Facts
from autodist_ray.compiler.partition.propagate import Propagation
from autodist_ray.compiler.sharding.ops import Cut, Detail, Stored


class Editor:
    """`propagation` is that of the step as it was traced, and `stored` is by the `id` of each sharded variable.

    The step `is_global` if it is one process's on the whole batch. If not, each replica's tensors are its own.
    If the rewrite `is_plain`, it only gathers and scatters.
    """

    def __init__(self, propagation: Propagation, stored: Mapping[int, Stored], is_global: bool, is_plain: bool) -> None:
        self.propagation, self.step, self.is_global = propagation, propagation.step, is_global
        self.looks_back = is_global and not is_plain
        """Whether the ops that make a tensor may run on slices. A replica's own gradient is averaged last."""
        self.by_variable = stored
        self.stored = {handle: stored[id(own)] for handle, own in self.step.variables.items() if id(own) in stored}
        """By the handle of the whole variable."""
        self._numbers = itertools.count(editing.next_number(self.step))
        self.handles = {handle: self.tensor(tf.resource, ()) for handle in self.stored}
        """For each of those, the handle of its slice."""
        self.originals: dict[Node, Node] = {}
        """For each copy of a node, the node that `propagation` knows."""

    def tensor(self, dtype: tf.DType, shape: tuple[int | None, ...] | None) -> Tensor:
        return Tensor(next(self._numbers), dtype, shape)

    def slice_like(self, tensor: Tensor, cut: Cut) -> Tensor:
        return self.tensor(tensor.dtype, cut.slice_shape)

    def facts(self, tensor: Tensor) -> Facts:
        known = self.propagation.facts.get(tensor)
        return Facts(REPLICATED, self.shape(tensor)) if known is None else known

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """Of the whole tensor. None unless all of it is known."""
        sizes = self.propagation.facts[tensor].dims if tensor in self.propagation.facts else tensor.shape
        known = tuple(size for size in sizes or () if isinstance(size, int))
        return known if sizes is not None and len(known) == len(sizes) else None

    def elements(self, tensor: Tensor) -> int:
        """0 if that is not known."""
        shape = self.shape(tensor)
        return 0 if shape is None else math.prod(shape)

    def copy_of(self, graph: Graph) -> Graph:
        """With nodes of its own, which the passes change, and the same tensors."""
        copies: dict[Node, Node] = {}
        for node in graph.nodes:
            after = [copies[each] for each in node.after if each in copies]
            bodies = list(map(self.copy_of, node.bodies))
            copies[node] = dataclasses.replace(node, inputs=list(node.inputs), bodies=bodies, after=after)
            self.originals[copies[node]] = node
        return Graph(graph.inputs, list(copies.values()), list(graph.outputs))


def new_node(op: str, beside: Node, inputs: Sequence[Tensor], output: Tensor, detail: Detail | None = None) -> Node:
    """An error in it names the line of the node that it is `beside`."""
    return Node(beside.name, op, list(inputs), [output], after=beside.after, origin=beside.origin, detail=detail)


def read(beside: Node, handle: Tensor, value: Tensor) -> Node:
    return dataclasses.replace(editing.on_variable("ReadVariableOp", handle, value), origin=beside.origin)


def on_slices(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Node:
    """The node's own op."""
    return dataclasses.replace(node, inputs=list(inputs), outputs=list(outputs), on_slices=True)


def substitute(node: Node, others: Mapping[Tensor, Tensor]) -> None:
    """Have a node, and the nodes in its bodies, use other tensors."""
    for each in node.with_bodies():
        each.inputs = [others.get(tensor, tensor) for tensor in each.inputs]
        for body in each.bodies:
            body.outputs = [others.get(tensor, tensor) for tensor in body.outputs]
        each.forget_bodies()
