"""Cuts a function that loops over data into the ops that the driver must run, and the sections between them. Pure.

An iterator lives on the driver, and how many rows its next element has is known only once that has been read. So the
driver runs the loop itself: the reads, and the loops and branches around them. A *section* is a run of the other
nodes. It takes and gives only ordinary tensors, so it can be a step on the hosts, with its inputs split by rows.

    for x, y in dataset:     the driver's nodes
        loss = learn(x, y)   a section, which is called once for each batch
"""

from __future__ import annotations

from typing import Collection, Hashable, Sequence, Union

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Step, Tensor

Item = Union[Node, Graph]
"""A node of the driver's, or a section."""
# Beside its resources, what a node may share with others that it must then not overtake.
_PYTHON, _VARIABLES, _PROGRESS = "python", "variables", "progress"


def reads_data(node: Node) -> bool:
    """Whether it, or a node in its bodies, uses a dataset or an iterator."""
    return any("Dataset" in each.op or "Iterator" in each.op for each in node.with_bodies())


def is_constant(node: Node | None) -> bool:
    """Such a node is copied into every section that uses it, so that shapes stay known there."""
    return node is not None and node.op == "Const" and node.outputs[0].dtype is not tf.variant


def cut(step: Step, passed: Collection[Tensor]) -> dict[Graph, list[Item]]:
    """The items of the step's graph, and of the bodies of the driver's nodes, in the order in which they run.

    `passed` are the step's constants that are the call's arguments, and so may be others at each call.
    """
    fixed = {*step.variables, *(each for each in step.constants if each.dtype is tf.resource and each not in passed)}
    found: dict[Graph, list[Item]] = {}
    graphs = [step.graph]
    while graphs:
        graph = graphs.pop()
        nodes = [node for node in graph.nodes if not is_constant(node)]
        of_driver = _nodes_of_driver(graph, nodes, fixed)
        groups = _grouped(step, nodes, of_driver)
        found[graph] = [each if isinstance(each, Node) else _section(step, graph, each) for each in groups]
        graphs += [body for node in nodes if node in of_driver for body in node.bodies]
    return found


def _nodes_of_driver(graph: Graph, nodes: Sequence[Node], fixed: Collection[Tensor]) -> set[Node]:
    """A list, an optional or a handle cannot travel. So whatever shares one with the driver's nodes joins them."""

    def opaque(tensors: Sequence[Tensor]) -> set[Tensor]:
        return {each for each in tensors if each.dtype in (tf.resource, tf.variant) and each not in fixed}

    touched = {node: opaque([*node.needs, *node.outputs]) for node in nodes}
    on_driver = opaque([*graph.inputs, *graph.captured(), *graph.outputs])
    found: set[Node] = set()
    joining = [node for node in nodes if reads_data(node) or touched[node] & on_driver]
    while joining:
        found.update(joining)
        on_driver.update(*map(touched.__getitem__, joining))
        joining = [node for node in nodes if node not in found and touched[node] & on_driver]
    return found


def _grouped(step: Step, nodes: Sequence[Node], of_driver: Collection[Node]) -> list[Node | list[Node]]:
    """A node of the driver's goes before the open section if it can, or else after it, so that few steps are cut."""
    groups: list[Node | list[Node]] = []
    section: list[Node] = []
    later: list[Node] = []
    of_section: set[Hashable] = set()
    of_later: set[Hashable] = set()
    for node in nodes:
        shared = _shared_by(step, node, node in of_driver)
        needed, left = {*node.needs, *shared}, {*node.outputs, *shared}
        if node not in of_driver:
            if needed & of_later:
                groups += [section, *later]
                section, later, of_section, of_later = [], [], set(), set()
            section.append(node)
            of_section |= left
        elif needed & of_section or needed & of_later:
            later.append(node)
            of_later |= left
        else:
            groups.append(node)
    return [group for group in (*groups, section, *later) if group != []]


def _shared_by(step: Step, node: Node, is_of_driver: bool) -> set[Hashable]:
    inside = list(node.with_bodies())
    shared: set[Hashable] = {tensor for tensor in node.needs if tensor.dtype is tf.resource}
    # A `reduce` runs the functions of all the stages before it.
    if any(each.op in (ir.APPLY, ir.REDUCE) for each in inside) or not shared.isdisjoint(step.variables):
        shared.add(_VARIABLES)
    if any(each.runs_once or each.op == ir.REDUCE for each in inside):
        shared.add(_PYTHON)
    # A read fails at the end of the data, and the updates that came before it must have been made by then.
    if reads_data(node) if is_of_driver else node.has_effects:
        shared.add(_PROGRESS)
    return shared


def _section(step: Step, graph: Graph, nodes: list[Node]) -> Graph:
    own = set(nodes)
    needed = dict.fromkeys(Graph([], nodes, []).captured())
    constants = [step.producers[each] for each in needed if is_constant(step.producers.get(each))]
    known = {*step.variables, *step.constants, *(node.outputs[0] for node in constants)}
    wanted = {*graph.outputs, *(tensor for node in graph.nodes if node not in own for tensor in node.needs)}
    outputs = [tensor for node in nodes for tensor in node.outputs if tensor in wanted]
    return Graph([tensor for tensor in needed if tensor not in known], [*constants, *nodes], outputs)
