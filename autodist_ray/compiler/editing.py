"""Makes whole steps out of others: one that is given what it would read, and one that runs several."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Step, Tensor
from autodist_ray.compiler.trace.outputs import Outputs
from autodist_ray.compiler.trace.whole import WholeStep

_NEXT = "IteratorGetNext"
_COSTLY = ("MatMul", "BatchMatMulV2", "Einsum", "Conv1D", "Conv2D", "Conv3D")


def given_its_elements(whole: WholeStep) -> tuple[WholeStep, list[Node]]:
    """The elements that it takes from iterators become further inputs, which can be split. Also gives those reads.

    An iterator that a loop or a branch reads is left as it is.
    """
    step, outermost = whole.step, set(whole.step.graph.nodes)
    is_plain = lambda node: node.op == _NEXT and all(each.dtype is not tf.variant for each in node.outputs)
    is_read = lambda handle: all(node in outermost and is_plain(node) for node in step.consumers.get(handle, ()))
    handles = {handle for handle in step.constants if handle.dtype is tf.resource and is_read(handle)}
    reads = [node for node in step.graph.nodes if node.op == _NEXT and node.inputs[0] in handles]
    inputs = [*step.graph.inputs, *(tensor for node in reads for tensor in node.outputs)]
    graph = Graph(inputs, [node for node in step.graph.nodes if node not in reads], step.graph.outputs)
    constants = {key: value for key, value in step.constants.items() if key not in handles}
    return _with_step(whole, dataclasses.replace(step, graph=graph, constants=constants)), reads


def with_first_input(whole: WholeStep, shape: tuple[int | None, ...]) -> WholeStep:
    """One more, which nothing uses."""
    graph = whole.step.graph
    number = 1 + max((tensor.number for tensor in _tensors(whole.step)), default=0)
    inputs = [Tensor(number, tf.float32, shape), *graph.inputs]
    return _with_step(whole, dataclasses.replace(whole.step, graph=dataclasses.replace(graph, inputs=inputs)))


def rows_within(step: Step) -> int:
    """For a step that makes or captures its own batch: the rows that its first product has, or 1."""
    shapes = (node.inputs[0].shape for node in step.graph.walk() if node.op in _COSTLY)
    return next((shape[0] for shape in shapes if shape and shape[0]), 1)


def in_sequence(wholes: Sequence[WholeStep], number: int) -> WholeStep:
    """It takes the inputs of all, and returns nothing."""
    joined, copier = Step(Graph([], [], []), {}, {}), _Copier()
    for step in (whole.step for whole in wholes):
        copier.begin(step, len(joined.calls))
        graph = copier.graph(step.graph)
        joined.graph.inputs += graph.inputs
        joined.graph.nodes += graph.nodes
        joined.variables.update({copier.tensor(handle): each for handle, each in step.variables.items()})
        joined.constants.update({copier.tensor(key): each for key, each in step.constants.items()})
        joined.calls, joined.library = [*joined.calls, *step.calls], [*joined.library, *step.library]
    types = tuple(each for whole in wholes for each in whole.types)
    local_state = [variable for whole in wholes for variable in whole.local_state]
    asks_for_xla = any(whole.asks_for_xla for whole in wholes)
    return WholeStep(joined, types, wholes[0].settings, Outputs([], [], []), [], asks_for_xla, local_state, (), number)


def _with_step(whole: WholeStep, step: Step) -> WholeStep:
    types = (tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in step.graph.inputs),)
    return dataclasses.replace(whole, step=step, types=types)


def _tensors(step: Step) -> list[Tensor]:
    nodes = list(step.graph.walk())
    inner = [tensor for node in nodes for body in node.bodies for tensor in body.inputs]
    return [*step.graph.inputs, *step.variables, *step.constants, *inner, *(x for node in nodes for x in node.outputs)]


class _Copier:
    """Numbers all steps' tensors in one series. A variable gets one handle, whichever steps use it."""

    def __init__(self) -> None:
        self._numbers, self._first_call = itertools.count(), 0
        self._tensors: dict[Tensor, Tensor] = {}
        self._nodes: dict[Node, Node] = {}
        self._handles: dict[int, Tensor] = {}

    def begin(self, step: Step, first_call: int) -> None:
        self._first_call = first_call
        for handle, variable in step.variables.items():
            self._tensors[handle] = self._handles.setdefault(id(variable), self.tensor(handle))

    def tensor(self, tensor: Tensor) -> Tensor:
        if tensor not in self._tensors:
            self._tensors[tensor] = dataclasses.replace(tensor, number=next(self._numbers))
        return self._tensors[tensor]

    def graph(self, graph: Graph) -> Graph:
        inputs = list(map(self.tensor, graph.inputs))
        return Graph(inputs, list(map(self._node, graph.nodes)), list(map(self.tensor, graph.outputs)))

    def _node(self, node: Node) -> Node:
        self._nodes[node] = dataclasses.replace(
            node,
            inputs=list(map(self.tensor, node.inputs)),
            bodies=list(map(self.graph, node.bodies)),
            outputs=list(map(self.tensor, node.outputs)),
            after=[self._nodes[each] for each in node.after if each in self._nodes],
            number=node.number + self._first_call * (node.op == ir.APPLY),
        )
        return self._nodes[node]
