"""Puts a graph's ops in stages, each of which ends with a send."""

from __future__ import annotations

import tensorflow as tf

from autodist_ray.compat import tf_internals
from autodist_ray.compiler.walk import needs, walk
from autodist_ray.compiler.xla import names


def sends_of(graph: tf.Graph) -> list[tf.Operation]:
    return [op for op in graph.get_operations() if names.SEND in op.name.rpartition("/")[2]]


def stages(graph: tf_internals.FuncGraph) -> dict[tf.Operation, int]:
    """Each op that runs, after all that it needs, with the number of the first send that needs it."""
    sends, found = sends_of(graph), dict.fromkeys((tensor.op for tensor in graph.inputs), 0)
    stateful = [op for op in graph.get_operations() if op.op_def.is_stateful]
    last = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs, *stateful]
    for stage, roots in enumerate([*([send] for send in sends), last]):
        found.update(dict.fromkeys(walk(roots, needs, found), stage))
    return found


def gates(graph: tf.Graph, staged: dict[tf.Operation, int]) -> dict[tf.Operation, tf.Operation]:
    """For the ops that begin each stage, the send before it. One thread would otherwise leave all sends to the end."""
    sends, found = sends_of(graph), {}
    constant: set[tf.Operation] = set()
    for op, stage in staged.items():
        before = [each for each in needs(op) if each not in constant]
        if not before and op.type != "Placeholder" and not op.op_def.is_stateful:
            constant.add(op)
        elif stage and all(staged[each] < stage for each in before):
            found[op] = sends[stage - 1]
    return found
