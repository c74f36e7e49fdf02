"""Finds how a step uses its variables: which it writes, which it needs whole, and how it updates them. Pure.

Variables appear by the `id` of their `tf.Variable`.
"""

from __future__ import annotations

import enum
import re
from typing import Iterable

import tensorflow as tf

from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Step, Tensor
from autodist_ray.compiler.walk import walk

# The partitioner has rules for these on a variable that is held in terms.
ON_TERMS = ("ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceSparseApply", "ResourceStridedSliceAssign", "Rng")
"""How the names of TensorFlow's ops that write a variable begin."""
_TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove", "LookupTableImport")
_REJECTS_DATA = re.compile("Assert|CheckNumerics|PyFunc|ScatterNd")


class Update(enum.Enum):
    """How a variable's new value follows from its old one."""

    ADD = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    RESET = enum.auto()
    """It becomes a constant."""
    OTHER = enum.auto()


_ADDING_WRITES = ("AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterAdd", "ResourceScatterNdAdd")
_UPDATING_OPS = {
    "Maximum": Update.MAX,
    "Minimum": Update.MIN,
    **dict.fromkeys(("Add", "AddV2", "AddN", "Sub"), Update.ADD),
}


def op_types(step: Step, node: Node) -> list[str]:
    """The node's own op, those in its bodies, and those in the functions that any of them names."""

    def callees(name: str) -> list[str]:
        named = (each for inner in step.functions[name].node_def for each in ir.functions_named_by(inner))
        return [each for each in named if each in step.functions]

    nodes = list(node.with_bodies())
    named = [name for each in nodes for name in each.functions if name in step.functions]
    called = [inner.op for name in walk(named, callees) for inner in step.functions[name].node_def]
    return [*(each.op for each in nodes), *called]


def written_by(step: Step, nodes: Iterable[Node]) -> dict[int, str]:
    """The variables that those nodes write, in their bodies too, each with the type of an op that writes it."""
    found = {}
    for node in (inner for each in nodes for inner in each.with_bodies()):
        # A dataset's `map` is given the variables that its function uses, even if that only reads them.
        if node.writes and (not node.functions or any(kind.startswith(WRITES) for kind in op_types(step, node))):
            found.update({id(step.variables[handle]): node.op for handle in node.inputs if handle in step.variables})
    return found


def read_whole(step: Step) -> set[int]:
    """The variables that the step reads other than by lookups, which could fetch their rows from another host."""
    gathers = (node for node in step.graph.nodes if node.op == "ResourceGather")
    lookups = {node for node in gathers if not node.definition.attr["batch_dims"].i}

    def reads(node: Node) -> bool:
        return node not in lookups and node.op != "VariableShape" and not node.op.startswith(WRITES)

    return {id(each) for handle, each in step.variables.items() if any(map(reads, step.consumers.get(handle, ())))}


def out_of_reach(step: Step) -> set[int]:
    """The variables whose later uses cannot be seen: a dataset has their handle, or an op hands it on."""
    found: set[int] = set()
    for node in step.graph.walk():
        handles = [tensor for body in node.bodies for tensor in body.outputs]
        if node.op in ir.DATASET_LOOPS:
            handles += node.needs
            calls = [step.calls[each.number] for each in node.with_bodies() if each.op == ir.APPLY]
            found.update(id(raw(variable)) for call in calls for variable in call.variables)
        elif any(
            tensor.dtype is tf.resource or (tensor.dtype is tf.variant and not node.bodies) for tensor in node.outputs
        ):
            handles += node.inputs
        found.update(id(step.variables[handle]) for handle in handles if handle in step.variables)
    return found


def read_for_updates(step: Step) -> set[Tensor]:
    """The handles of the variables whose values go into an optimizer's call, or into a write of a trainable one."""

    def sources(node: Node) -> list[Node]:
        return [step.producers[tensor] for tensor in node.inputs if tensor in step.producers]

    calls = [node for node in step.graph.walk() if node.op == ir.APPLY]
    writes = [node for handle, nodes in step.writers().items() if step.variables[handle].trainable for node in nodes]
    return {node.inputs[0] for node in walk([*calls, *writes], sources) if node.op == "ReadVariableOp"}


def table_write(step: Step) -> str | None:
    """The type of an op that changes a lookup table, if the step has one."""
    kinds = (kind for node in step.graph.nodes for kind in op_types(step, node))
    return next((kind for kind in kinds if kind.startswith(_TABLE_WRITES)), None)


def checks_beside_the_gradients(step: Step) -> bool:
    """Whether an op that rejects bad data, such as an assertion in a metric, could run during the update."""
    checks = {node for node in step.graph.nodes if any(map(_REJECTS_DATA.search, op_types(step, node)))}
    calls = [node for node in step.graph.nodes if node.op == ir.APPLY]
    return bool(checks) and not checks.issubset(ancestors(step.graph, calls))


def ancestors(graph: Graph, nodes: Iterable[Node], known: Iterable[Node] = ()) -> set[Node]:
    """Those nodes of a graph, and all that they wait for. The search does not enter the `known` ones."""
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}

    def awaited(node: Node) -> list[Node]:
        return [*(producers[tensor] for tensor in node.needs if tensor in producers), *node.after]

    return set(walk(nodes, awaited, set(known)))


def updates(step: Step) -> dict[int, Update]:
    """For each variable that is written. A reset beside other writes does not count, as a metric is reset at times."""
    found = {}
    for handle, writes in step.writers().items():
        kinds = {update_by(step, handle, write) for write in writes} - {Update.RESET}
        found[id(step.variables[handle])] = Update.OTHER if len(kinds) > 1 else next(iter(kinds), Update.RESET)
    return found


def update_by(step: Step, handle: Tensor, write: Node) -> Update:
    if write.op != "AssignVariableOp":
        return Update.ADD if write.op in _ADDING_WRITES else Update.OTHER
    value = step.producers.get(write.inputs[1])
    if value is None:
        return Update.OTHER
    if value.op in ("Const", "Fill"):
        return Update.RESET
    kind = _UPDATING_OPS.get(_before_copies(step, value).op, Update.OTHER)

    def terms(node: Node) -> list[Node]:
        """The inputs through which the old value may have come into an op of that kind."""
        given = node.inputs[: 1 if node.op == "Sub" else None] if _UPDATING_OPS.get(node.op) is kind else []
        return [_before_copies(step, step.producers[tensor]) for tensor in given if tensor in step.producers]

    reached = walk([_before_copies(step, value)], terms)
    return kind if any(node.op == "ReadVariableOp" and node.inputs[0] is handle for node in reached) else Update.OTHER


def _before_copies(step: Step, node: Node) -> Node:
    while node.op in ("Identity", "Cast", "Reshape") and node.inputs[0] in step.producers:
        node = step.producers[node.inputs[0]]
    return node


def only_added_to(step: Step) -> list[tf.Variable]:
    """But for those that an update reads, such as an optimizer's counter. In terms, each read would be a collective."""
    read = read_for_updates(step)
    return [
        step.variables[handle]
        for handle, writes in step.writers().items()
        if handle not in read
        and all(write.op in ON_TERMS and update_by(step, handle, write) is Update.ADD for write in writes)
    ]
