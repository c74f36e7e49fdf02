"""Makes whole steps out of others: one that is given what it would read, a part of one, and one that runs several."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Collection, Sequence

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


def given_its_variables(whole: WholeStep, variables: Collection[tf.Variable]) -> tuple[WholeStep, list[tf.Variable]]:
    """Their values become further inputs, and those of the ones that it writes further outputs. Also gives those.

    The step works on copies of its own, so it changes none of them.
    """
    step, writers = whole.step, whole.step.writers()
    handles = {id(variable): handle for handle, variable in step.variables.items()}
    numbers = itertools.count(next_number(step))
    copies: dict[Tensor, tf.Variable] = {}
    writes, reads = [], []
    for variable in variables:
        handle, shape = handles[id(variable)], variable.shape
        copies[handle] = tf.Variable(
            tf.zeros([size or 0 for size in shape] if shape else [], variable.dtype), False, shape=shape
        )
        dims = None if shape.rank is None else tuple(shape)
        writes.append(on_variable("AssignVariableOp", handle, Tensor(next(numbers), variable.dtype, dims)))
        if handle in writers:
            reads.append(on_variable("ReadVariableOp", handle, Tensor(next(numbers), variable.dtype, dims)))
    inputs = [*step.graph.inputs, *(node.inputs[1] for node in writes)]
    outputs = [*step.graph.outputs, *(node.outputs[0] for node in reads)]
    graph = Graph(inputs, [*writes, *step.graph.nodes, *reads], outputs)
    edited = _with_step(whole, dataclasses.replace(step, graph=graph, variables={**step.variables, **copies}))
    edited.passed = list(copies.values())
    return edited, [step.variables[node.inputs[0]] for node in reads]


def on_variable(op: str, handle: Tensor, value: Tensor) -> Node:
    node = Node(op, op, [handle], [value]) if op == "ReadVariableOp" else Node(op, op, [handle, value], [])
    node.definition.attr["dtype"].type = value.dtype.as_datatype_enum
    return node


def part_of(whole: WholeStep, graph: Graph) -> WholeStep:
    """A step of some of its nodes, which `graph` has."""
    step, used = whole.step, set(graph.captured())
    applied = [node for node in graph.walk() if node.op == ir.APPLY]
    calls = [step.calls[node.number] for node in applied]
    for number, node in enumerate(applied):
        node.number = number  # A node is in only one part, and the whole is not run again.
    variables = {handle: each for handle, each in step.variables.items() if handle in used}
    constants = {tensor: value for tensor, value in step.constants.items() if tensor in used}
    part = _with_step(whole, Step(graph, variables, constants, calls, step.library))
    part.local_state = [each for each in whole.local_state if any(each is own for own in variables.values())]
    return part


def with_first_input(whole: WholeStep, shape: tuple[int | None, ...]) -> WholeStep:
    """One more, which nothing uses."""
    graph = whole.step.graph
    inputs = [Tensor(next_number(whole.step), tf.float32, shape), *graph.inputs]
    return _with_step(whole, dataclasses.replace(whole.step, graph=dataclasses.replace(graph, inputs=inputs)))


def computes(step: Step) -> bool:
    """Whether it multiplies matrices or looks rows up, as a model does, and does not only save or copy variables."""
    return any(node.op in (*_COSTLY, "DepthwiseConv2dNative", "ResourceGather") for node in step.graph.walk())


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
    """For a step that takes and gives a flat list of tensors."""
    inputs, outputs = (
        [tf.TensorSpec(x.shape, x.dtype) for x in own] for own in (step.graph.inputs, step.graph.outputs)
    )
    flat = Outputs.flat(len(outputs))
    return dataclasses.replace(whole, step=step, types=(tuple(inputs),), outputs=flat, output_types=outputs)


def next_number(step: Step) -> int:
    nodes = list(step.graph.walk())
    inner = [tensor for node in nodes for body in node.bodies for tensor in body.inputs]
    made = [tensor for node in nodes for tensor in node.outputs]
    return 1 + max((x.number for x in (*step.graph.inputs, *step.variables, *step.constants, *inner, *made)), default=0)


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
