"""Orders the collectives of a sharded step: each travels while the step computes, but only one runs ahead.

    as written    gather a, use a, gather b, use b, gradient c, scatter c, gradient d, scatter d
    as ordered    end a, begin b, use a, end b, use b, gradient c, begin c, gradient d, begin d, end c, end d

TensorFlow runs an op as soon as it has its inputs, and so would gather every weight at the start of the step. Each wait
is therefore made to follow the computing that was written before it.
"""

from __future__ import annotations

from typing import Sequence

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Tensor
from autodist_ray.compiler.sharding import ops


def order(graph: Graph) -> None:
    graph.nodes = _with_late_waits(_with_prefetches(graph.nodes))
    _hold_back(graph.nodes)


def _with_prefetches(nodes: Sequence[Node]) -> list[Node]:
    """Each gather begins as soon as the one before it has ended."""
    settled: list[Node] = []
    since: list[Node] = []
    for node in nodes:
        chain = _leading_to(node, since) if node.op == ops.BEGIN_GATHER and settled else None
        if chain:
            settled += chain
            since = [each for each in since if each not in chain]
        else:
            since.append(node)
        if node.op == ops.END_GATHER:
            settled, since = settled + since, []
    return settled + since


def _leading_to(begin: Node, earlier: Sequence[Node]) -> list[Node] | None:
    """It, and those of the earlier nodes that it needs. None if they cannot all come before the others."""
    chain, wanted = [begin], set(begin.inputs)
    for node in reversed(earlier):
        if not wanted.isdisjoint(node.outputs):
            chain.append(node)
            wanted.update(node.inputs)
        elif any(each.op == ir.APPLY for each in node.with_bodies()) or (
            node.has_effects and not wanted.isdisjoint(node.needs)
        ):
            return None
    return None if any(node.after for node in chain) else chain[::-1]


def _with_late_waits(nodes: Sequence[Node]) -> list[Node]:
    """Each reduce-scatter ends once the next has begun, or an effect needs it. Ops on its slice wait with it."""
    ordered: list[Node] = []
    waiting: list[Node] = []
    awaited: set[Tensor] = set()
    for node in nodes:
        needs_it = not awaited.isdisjoint(node.needs)
        if node.op == ops.END_SCATTER or (needs_it and not (node.on_slices and not node.has_effects)):
            ordered, waiting, awaited = ordered + waiting, [], set()
            needs_it = node.op == ops.END_SCATTER
        if needs_it:
            waiting.append(node)
            awaited.update(node.outputs)
        else:
            ordered.append(node)
    return ordered + waiting


def _hold_back(nodes: Sequence[Node]) -> None:
    """Each wait follows the last uses of what the wait before it gave, so that those tensors can be freed."""
    gradients = {tensor for node in nodes if node.op == ir.APPLY for tensor in node.inputs}
    ends: dict[Tensor, Node] = {}
    """Tensors that come from the latest wait, and that no node has used yet."""
    reached: set[Tensor] = set()
    latest: list[Node] = []
    for node in nodes:
        if node.op == ops.BEGIN_GATHER:
            node.after = [*node.after, *latest]
        elif node.op in ops.WAITS:
            latest = [node]
            node.after = [*node.after, *dict.fromkeys(ends.values())]
            ends, reached = dict.fromkeys(node.outputs, node), set(node.outputs)
        elif not reached.isdisjoint(node.needs):
            reached.update(node.outputs)
            # A gradient that travels as its factors is never computed, and scalars take no memory.
            made = [
                each
                for each in node.outputs[:1]
                if each.dtype.is_floating and each.shape != () and each not in gradients
            ]
            for tensor in node.needs if made else ():
                ends.pop(tensor, None)
            ends.update(dict.fromkeys(made, node))
