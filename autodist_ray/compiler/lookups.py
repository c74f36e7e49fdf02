"""Has a step look rows up in a variable itself, where it would read the whole table and gather them from that.

Keras's `Embedding` does the latter. A table that lives on parameter servers can only be looked up.
"""

from __future__ import annotations

import dataclasses
from typing import Callable, Mapping

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Tensor

NewTensor = Callable[[tf.DType, "tuple[int | None, ...] | None"], Tensor]


def recognise(graph: Graph, variables: Mapping[Tensor, tf.Variable], new: NewTensor) -> None:
    """The reads are left in the graph, for whatever else may use them."""
    current: dict[Tensor, list[Node]] = {}
    """For each tensor that still equals its table: the read, and the casts since."""
    zeros: set[Tensor] = set()
    nodes: list[Node] = []
    for node in graph.nodes:
        if _is_plain_gather(node, zeros) and node.inputs[0] in current:
            nodes += _looked_up(node, current[node.inputs[0]], new)
            continue
        nodes.append(node)
        if node.op == "ReadVariableOp" and _is_table(variables.get(node.inputs[0])):
            current[node.outputs[0]] = [node]
        elif node.op == "Cast" and node.inputs[0] in current:
            current[node.outputs[0]] = [*current[node.inputs[0]], node]
        elif _is_zero(node):
            zeros.add(node.outputs[0])
        elif any(each.op == ir.APPLY for each in node.with_bodies()) or node.runs_once:
            current.clear()
        elif node.has_effects:
            current = {tensor: chain for tensor, chain in current.items() if chain[0].inputs[0] not in node.needs}
    graph.nodes = nodes


def _is_table(variable: tf.Variable | None) -> bool:
    return variable is not None and variable.trainable and variable.dtype.is_floating


def _is_zero(node: Node) -> bool:
    is_scalar = node.op == "Const" and node.outputs[0].shape == () and node.outputs[0].dtype.is_integer
    return is_scalar and tf.make_ndarray(node.definition.attr["value"].tensor) == 0


def _is_plain_gather(node: Node, zeros: set[Tensor]) -> bool:
    if node.op != "GatherV2" or node.definition.attr["batch_dims"].i:
        return False
    return node.inputs[2] in zeros and node.inputs[1].dtype in (tf.int32, tf.int64)


def _looked_up(gather: Node, chain: list[Node], new: NewTensor) -> list[Node]:
    (read, *casts), ids, shape = chain, gather.inputs[1], gather.outputs[0].shape
    made = [*(new(node.outputs[0].dtype, shape) for node in chain[:-1]), gather.outputs[0]]
    definition = tf.compat.v1.NodeDef(op="ResourceGather")
    definition.attr["batch_dims"].i = 0
    definition.attr["dtype"].type = read.outputs[0].dtype.as_datatype_enum
    definition.attr["Tindices"].type = ids.dtype.as_datatype_enum
    nodes = [Node(gather.name, definition.op, [read.inputs[0], ids], made[:1], definition, (), gather.after)]
    nodes[0].origin = gather.origin
    for cast, given, result in zip(casts, made, made[1:]):
        nodes.append(dataclasses.replace(cast, inputs=[given], outputs=[result]))
    return nodes
