"""Recognises a loop whose iterations each turn one row into one row, as `tf.map_fn` makes. It needs no other rows."""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Tensor

New = Callable[[tf.DType, "tuple[int | None, ...] | None"], Tensor]


def recognise(graph: Graph, new: New) -> None:
    """Put a `MAP_ROWS` node in place of each such loop, and of the ops that stack its results."""
    for loop in [node for node in graph.nodes if node.op == ir.WHILE and not node.has_effects]:
        users = [node for node in graph.nodes if not set(loop.outputs).isdisjoint(node.needs)]
        if all(node.op == "TensorListStack" for node in users) and set(loop.outputs).isdisjoint(graph.outputs):
            mapped = _as_map(loop, users, _producers(graph.nodes), new)
            if mapped:
                graph.nodes = [mapped if node is loop else node for node in graph.nodes if node not in users]
                graph.nodes = graph.needed_for(graph.outputs)


def _producers(nodes: Sequence[Node]) -> dict[Tensor, Node]:
    return {tensor: node for node in nodes for tensor in node.outputs}


def _is_number(tensor: Tensor, number: int, *producers: dict[Tensor, Node]) -> bool:
    node = next((each[tensor] for each in producers if tensor in each), None)
    return node is not None and node.op == "Const" and _number(node) == number


def _number(constant: Node) -> object:
    return (
        tf.make_ndarray(constant.definition.attr["value"].tensor).tolist() if constant.outputs[0].shape == () else None
    )


def _as_map(loop: Node, stacks: Sequence[Node], outer: dict[Tensor, Node], new: New) -> Node | None:
    condition, body = loop.bodies
    inner = _producers(body.nodes)
    counters = set()
    for first, before, after in zip(loop.inputs, body.inputs, body.outputs):
        step = inner.get(after)
        is_counted = (
            step and step.op == "AddV2" and step.inputs[0] is before and _is_number(step.inputs[1], 1, inner, outer)
        )
        if is_counted and _is_number(first, 0, outer):
            counters.add(before)
    rows, count = [], _count(condition, [before in counters for before in body.inputs], outer)
    for stack in stacks:
        at = loop.outputs.index(stack.inputs[0])
        write, reserve = inner.get(body.outputs[at]), outer.get(loop.inputs[at])
        is_written = write and write.op == "TensorListSetItem" and write.inputs[0] is body.inputs[at]
        if not (write and is_written and write.inputs[1] in counters and reserve and reserve.op == "TensorListReserve"):
            return None
        if count is None or not _are_same(reserve.inputs[1], count, outer, _producers(condition.nodes)):
            return None
        rows.append(write.inputs[2])
        length = reserve.inputs[1]
    reads = [node for node in body.nodes if _reads_row(node, counters, outer)]
    kept = Graph([read.outputs[0] for read in reads], [node for node in body.nodes if node not in reads], rows)
    kept.nodes = kept.needed_for(rows)
    shared = list(dict.fromkeys(kept.captured()))
    if (
        not stacks
        or not reads
        or any(each in body.inputs or each.dtype in (tf.resource, tf.variant) for each in shared)
    ):
        return None
    sources = [outer[read.inputs[0]].inputs[0] for read in reads]
    own = {tensor: new(tensor.dtype, tensor.shape) for tensor in shared}
    _rename(kept, own)
    kept.inputs += own.values()
    outputs = [stack.outputs[0] for stack in stacks]
    inputs = [length, *sources, *shared]
    return Node(loop.name, ir.MAP_ROWS, inputs, outputs, bodies=[kept], number=len(reads), origin=loop.origin)


def _reads_row(node: Node, counters: set[Tensor], outer: dict[Tensor, Node]) -> bool:
    if node.op != "TensorListGetItem" or node.inputs[1] not in counters:
        return False
    return node.inputs[0] in outer and outer[node.inputs[0]].op == "TensorListFromTensor"


def _count(condition: Graph, are_counters: Sequence[bool], outer: dict[Tensor, Node]) -> Tensor | None:
    """The number that the condition compares counters with, if it does nothing else."""
    inner, counters = _producers(condition.nodes), [x for x, counts in zip(condition.inputs, are_counters) if counts]
    tests, limits = list(condition.outputs), []
    while tests:
        node = inner.get(tests.pop())
        if node and node.op == "LogicalAnd":
            tests += node.inputs
        elif node and node.op == "Less" and node.inputs[0] in counters:
            limits.append(node.inputs[1])
        else:
            return None
    return limits[0] if all(_are_same(limit, limits[0], outer, inner) for limit in limits) else None


def _are_same(first: Tensor, second: Tensor, *producers: dict[Tensor, Node]) -> bool:
    node = next((each[first] for each in producers if first in each), None)
    number = _number(node) if node and node.op == "Const" else None
    return first is second or (isinstance(number, int) and _is_number(second, number, *producers))


def _rename(graph: Graph, names: dict[Tensor, Tensor]) -> None:
    graph.outputs = [names.get(tensor, tensor) for tensor in graph.outputs]
    for node in graph.nodes:
        node.inputs = [names.get(tensor, tensor) for tensor in node.inputs]
        vars(node).pop("captured", None)
        for body in node.bodies:
            _rename(body, names)
