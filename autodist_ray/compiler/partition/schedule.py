"""Orders a graph's nodes into rounds, so that exchanges which do not depend on each other share a message."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Node, Tensor
from autodist_ray.compiler.sharding import ops

if TYPE_CHECKING:
    from autodist_ray.compiler.partition.propagate import Propagation


class Round(NamedTuple):
    exchanged: list[Tensor]
    """Made whole first, in one message."""
    nodes: list[Node]


def rounds(nodes: Sequence[Node], propagation: Propagation, at_end: Sequence[Tensor] = ()) -> list[Round]:
    """Uses of one variable keep their order, and no effect moves past an optimizer call or a call into Python.

    The tensors `at_end` are wanted whole after the nodes. They join the last message, if they are ready by then.
    """
    found = [Round([], [])]
    ready: dict[Tensor | Node, int] = {}
    """The round in which each tensor is made, each resource was last used, or each node runs."""
    barrier = latest = 0
    for node in nodes:
        earlier: list[Tensor | Node] = [*node.needs, *node.after]
        number = max((ready.get(each, 0) for each in earlier), default=0)
        exchanged = [(tensor, ready.get(tensor, 0) + 1) for tensor in propagation.exchanged_for(node)]
        number = max([number, *(after for _, after in exchanged)])
        if node.has_effects or node.uses_resource:
            if _is_barrier(node):
                barrier = max(number, latest)
            number = max(number, barrier)
            latest = max(latest, number)
            ready.update((tensor, number) for tensor in node.needs if tensor.dtype is tf.resource)
        found += [Round([], []) for _ in range(len(found), number + 1)]
        for tensor, after in exchanged:
            found[after].exchanged.append(tensor)
        found[number].nodes.append(node)
        ready.update(dict.fromkeys([node, *node.outputs], number))
    if any(ready.get(tensor, 0) == len(found) - 1 for tensor in at_end):
        found.append(Round([], []))
    found[-1].exchanged.extend(at_end)
    return found


def _is_barrier(node: Node) -> bool:
    inside = (each for body in node.bodies for each in body.walk())
    return any(each.op == ir.APPLY or each.runs_once for each in (node, *inside))


def deferred(propagation: Propagation) -> set[Node]:
    """The nodes that only lead from an exchange to the step's outputs. They run when those are asked for."""
    graph = propagation.step.graph

    def cannot_wait(node: Node) -> bool:
        """A variable may have changed by then, and no list or unfinished collective can leave the step."""
        return node.uses_resource or node.op in ops.ALL or any(tensor.dtype is tf.variant for tensor in node.needs)

    needed = set(graph.needed_for([tensor for node in filter(cannot_wait, graph.nodes) for tensor in node.outputs]))
    late: set[Tensor] = set()
    found: set[Node] = set()
    for node in graph.nodes:
        if node not in needed and (propagation.exchanged_for(node) or not late.isdisjoint(node.needs)):
            found.add(node)
            late.update(node.outputs)
    return found
