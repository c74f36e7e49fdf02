"""The passes that turn a step on whole variables into one on slices. Pure.

Each graph of the step goes through four:

1. `_with_plain_uses` leaves only the uses of a sharded variable that the later passes know.
2. `slicing.py` makes the slices that optimizers and writes need, and moves rows where that is cheaper.
3. `gathering.py` gathers a weight for each use that is left.
4. `overlap.py` orders the collectives, so that few whole weights and gradients are in memory at once.
"""

from __future__ import annotations

import dataclasses
from typing import Iterator, Mapping, Sequence

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compiler import editing, ir
from autodist_ray.compiler.ir import Graph, Node, Step, Tensor
from autodist_ray.compiler.partition.propagate import Propagation
from autodist_ray.compiler.sharding import gathering, graph_edit, ops, overlap, slicing
from autodist_ray.compiler.sharding.graph_edit import Editor
from autodist_ray.compiler.sharding.ops import Stored

# A loop or a branch that uses no more than this gets its weights once, before it runs.
_GATHERED_AT_ONCE_BYTES = 64 << 20


def on_slices(
    propagation: Propagation, stored: Mapping[int, Stored], is_global: bool, lengths: Sequence[Sequence[int]]
) -> Step:
    """`lengths` are those of a usual batch's `Split`, and choose only between the two ways. The rest are `Editor`'s."""
    try:
        return _rewritten(Editor(propagation, stored, is_global, is_plain=False), lengths)
    except Exception:
        logger.debug("A step's rows cannot move, so all of its sharded weights do.", exc_info=True)
        return _rewritten(Editor(propagation, stored, is_global, is_plain=True), lengths)


def _rewritten(editor: Editor, lengths: Sequence[Sequence[int]]) -> Step:
    step, graph = editor.step, editor.copy_of(editor.step.graph)
    _rewrite(graph, editor, lengths)
    variables = {handle: own for handle, own in step.variables.items() if handle not in editor.stored}
    variables.update((editor.handles[handle], own.variable) for handle, own in editor.stored.items())
    return dataclasses.replace(step, graph=graph, variables=variables)


def _rewrite(graph: Graph, editor: Editor, lengths: Sequence[Sequence[int]]) -> None:
    for node in graph.nodes:
        if _gathers_inside(node, editor):
            for body in node.bodies:
                _rewrite(body, editor, lengths)
            node.forget_bodies()
    graph.nodes = [each for node in graph.nodes for each in _with_plain_uses(node, editor)]
    slicing.make_slices(graph, editor, lengths)
    gathering.gather_for_other_uses(graph, editor)
    overlap.order(graph)


def _gathers_inside(node: Node, editor: Editor) -> bool:
    """Whether the bodies of a loop or a branch get collectives of their own."""
    if node.op not in (ir.WHILE, ir.BRANCH, ir.COMPILED):
        return False
    inside = list(node.with_bodies())
    if any(each.op == ir.APPLY for each in inside):
        return True
    used = [editor.step.variables[handle] for handle in node.captured if handle in editor.stored]
    nbytes = sum(each.shape.num_elements() * each.dtype.size for each in used)
    # For its backward pass, a loop keeps what each iteration has read. Those would all be copies.
    keeps_reads = any(each.op == "TensorListPushBack" for each in inside)
    # In a step of its own, each replica may take another branch, or another number of iterations.
    return editor.is_global and nbytes > _GATHERED_AT_ONCE_BYTES and not keeps_reads


def _with_plain_uses(node: Node, editor: Editor) -> Iterator[Node]:
    """Any use that is not known runs as it was traced, on a temporary variable that holds the whole value."""
    handles = [tensor for tensor in dict.fromkeys(node.needs) if tensor in editor.stored]
    if not handles or slicing.knows(node, editor):
        yield node
        return
    written = {handle for each in node.with_bodies() if each.writes for handle in each.inputs}
    temporaries = {handle: editor.tensor(tf.resource, ()) for handle in handles}
    for handle, temporary in temporaries.items():
        value = _whole_value(handle, editor)
        yield graph_edit.read(node, handle, value)
        yield graph_edit.new_node(ops.TEMPORARY, node, [value], temporary)
    graph_edit.substitute(node, temporaries)
    yield node
    for handle in filter(written.__contains__, handles):
        value = _whole_value(handle, editor)
        yield graph_edit.read(node, temporaries[handle], value)
        yield editing.on_variable("AssignVariableOp", handle, value)


def _whole_value(handle: Tensor, editor: Editor) -> Tensor:
    stored = editor.stored[handle]
    return editor.tensor(stored.variable.dtype, stored.cut.shape)
