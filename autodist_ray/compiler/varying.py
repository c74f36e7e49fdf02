"""Finds which values differ between replicas, in a step where each replica's rows are the batch. Pure.

A global step needs none of this: its placements see to it that a variable is written only with replicated values.
Here every value is either the same on all replicas, or *varies*. The batch varies, and so do random numbers and
whatever Python returns. An op's results vary if any input does, except those of `all_reduce` and `all_gather`.
A loop or a branch counts as one op.

Variables appear by the `id` of their `tf.Variable`.
"""

from __future__ import annotations

import hashlib
import re
from typing import Callable, Collection, Iterable

import tensorflow as tf

from autodist_ray.compiler import ir, usage
from autodist_ray.compiler.ir import Node, Step, Tensor

_VARIES_BY_ITSELF = re.compile(
    r"^(?!Stateless).*(Random|TruncatedNormal|Multinomial|Sampler|PyFunc|Iterator|Timestamp)|^PyFunc|^" + ir.NEXT_DRAW
)


def varying_variables(step: Step, starts_alike: Callable[[tf.Variable], bool]) -> set[int]:
    """Those that differ between replicas: from the start, or because the step writes them with a value that does."""
    found = {id(variable) for variable in step.variables.values() if not starts_alike(variable)}
    sources = {node for node in step.graph.nodes if any(map(_VARIES_BY_ITSELF.match, usage.op_types(step, node)))}
    while True:
        handles = [handle for handle, variable in step.variables.items() if id(variable) in found]
        reached = _reached(step, [*step.graph.inputs, *handles], sources, lambda node: node.op in ir.COLLECTIVES)
        written = usage.written_by(step, reached).keys()
        if written <= found:
            return found
        found.update(written)


def constants_written(step: Step, variables: Collection[int]) -> str:
    """A digest of the constants that go into these variables. Python may have made them differently on each replica."""
    nodes, digest = step.graph.nodes, hashlib.sha256()
    writers = [node for node in nodes if not usage.written_by(step, [node]).keys().isdisjoint(variables)]
    before = usage.ancestors(step.graph, writers, (node for node in nodes if node.op in ir.COLLECTIVES))
    for node in filter(before.__contains__, nodes):
        if node.op == "Const" and node.outputs[0].dtype != tf.string:
            digest.update(node.definition.attr["value"].SerializeToString())
        for tensor in node.needs:
            if tensor in step.constants and tensor.dtype not in (tf.resource, tf.variant):
                digest.update(tf.io.serialize_tensor(step.constants[tensor]).numpy())
    return digest.hexdigest()[:16]


def row_states(step: Step, rows: int | None) -> set[int]:
    """The variables that hold something for each of a batch's `rows`, as a stateful RNN's do."""
    fitting = {id(each) for each in step.variables.values() if each.shape.rank and each.shape[0] == rows}
    by_row = _reached(step, step.graph.inputs, (), lambda node: _mixes_rows(step, node)) if fitting else []
    return fitting.intersection(usage.written_by(step, by_row))


def _reached(
    step: Step, tensors: Iterable[Tensor], sources: Collection[Node], stops: Callable[[Node], bool]
) -> list[Node]:
    """The `sources`, and the nodes that depend on those or on the tensors. A node that `stops` hands nothing on."""
    marked, found = set(tensors), []
    for node in step.graph.nodes:
        if node in sources or not (marked.isdisjoint(node.needs) or stops(node)):
            marked.update(node.outputs)
            found.append(node)
    return found


def _mixes_rows(step: Step, node: Node) -> bool:
    given = [step.producers.get(tensor) for tensor in node.inputs]
    if node.op in ("Sum", "Mean", "Max", "Min", "Prod"):
        axes, rank = given[1], len(node.inputs[0].shape or ())
        if axes is None or axes.op != "Const" or not rank:
            return True
        return 0 in tf.make_ndarray(axes.definition.attr["value"].tensor).reshape(-1) % rank
    if node.op == "MatMul":
        return node.definition.attr["transpose_a"].b or (given[0] is not None and given[0].op == "Transpose")
    return node.op in ("Shape", "Size") or node.op.startswith(("UnsortedSegment", "FusedBatchNorm"))
