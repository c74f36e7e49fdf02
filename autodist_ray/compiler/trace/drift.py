"""Finds which of the variables that a step writes stay the same on every replica."""

from __future__ import annotations

import hashlib
from typing import Callable, Collection, Iterable

import tensorflow as tf

from autodist_ray.compat.tf_internals import ConcreteFunction, FuncGraph, op_number
from autodist_ray.compiler.trace.graph_scan import Usage
from autodist_ray.compiler.walk import consumers, producers, walk


def drifting(
    concrete: ConcreteFunction,
    usage: Usage,
    starts_alike: Callable[[tf.Variable], bool],
    agreed: Collection[tf.Operation],
) -> set[int]:
    """The `id`s of the variables that differ between replicas: from the start, or by a write of something that does.

    Data and random draws differ. The results of the `agreed` ops do not, whatever goes in.
    """
    graph = concrete.graph
    found = {id(variable) for variable in graph.variables if not starts_alike(variable)}
    while True:
        reads = [op for op in graph.get_operations() if op.name in usage.impure or usage.handles.get(op.name) in found]
        written = _written_by(walk([*_batch_of(graph), *reads], consumers, agreed), usage)
        if written <= found:
            return found
        found |= written


def constants_written(
    concrete: ConcreteFunction, usage: Usage, variables: Collection[int], agreed: Collection[tf.Operation]
) -> str:
    """A digest of the constants that go into these variables. Python may have made them differently on each replica."""
    graph, digest = concrete.graph, hashlib.sha256()
    writers = [
        graph.get_operation_by_name(name) for name, ids in usage.writers.items() if not ids.isdisjoint(variables)
    ]
    eager = {inner.op: outer for outer, inner in graph.captures if outer.dtype not in (tf.resource, tf.variant)}
    for op in sorted(walk(writers, producers, agreed), key=op_number):
        if op.type == "Const":
            digest.update(op.get_attr("value").SerializeToString())
        elif op in eager:
            digest.update(tf.io.serialize_tensor(eager[op]).numpy())
    return digest.hexdigest()[:16]


def row_states(concrete: ConcreteFunction, usage: Usage, rows: int | None) -> set[int]:
    """The `id`s of the variables that hold something for each row of the batch, as a stateful RNN's do."""
    graph = concrete.graph
    fitting = {id(variable) for variable in graph.variables if variable.shape.rank and variable.shape[0] == rows}
    if fitting.isdisjoint(usage.written):
        return set()
    by_row = walk(_batch_of(graph), lambda op: [user for user in consumers(op) if not _mixes_rows(user)])
    return _written_by(by_row, usage) & fitting


def _batch_of(graph: FuncGraph) -> set[tf.Operation]:
    return {tensor.op for tensor in graph.inputs} - {inner.op for _, inner in graph.captures}


def _written_by(ops: Iterable[tf.Operation], usage: Usage) -> set[int]:
    return {key for op in ops for key in usage.writers.get(op.name, ())}


def _mixes_rows(op: tf.Operation) -> bool:
    if op.type in ("Sum", "Mean", "Max", "Min", "Prod"):
        axes, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
        return axes is None or not rank or 0 in axes.reshape(-1) % rank
    if op.type == "MatMul":
        return op.get_attr("transpose_a") or op.inputs[0].op.type == "Transpose"
    return op.type in ("Shape", "Size") or op.type.startswith(("UnsortedSegment", "FusedBatchNorm"))
