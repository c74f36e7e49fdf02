"""Reads from a traced graph what it does to each variable."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Collection, Iterable, Mapping

import tensorflow as tf

from autodist_ray.engine.builtin.compat.tf_internals import ConcreteFunction

_WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceSparseApply", "ResourceStridedSliceAssign", "Rng")
_PASS_THROUGH = ("ReadVariableOp", "Identity", "Cast")


@dataclass
class Usage:
    """Variables appear by the `id` of their `tf.Variable`."""

    written: dict[int, str] = field(default_factory=dict)
    """With the op that writes each."""
    read_whole: set[int] = field(default_factory=set)


def scan(concrete: ConcreteFunction, lookups: Collection[str]) -> Usage:
    """`lookups` names the gathers that could as well fetch their rows from another host."""
    graph = concrete.graph
    by_handle = {id(variable.handle): id(variable) for variable in graph.variables}
    sources = {inner.op.name: by_handle[id(outer)] for outer, inner in graph.captures if id(outer) in by_handle}
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}
    usage = Usage()
    nodes = [node for node in definition.node if node.name not in lookups]
    _scan(nodes, sources, [tensor.name for tensor in graph.outputs], library, usage)
    return usage


def variables_in_order(concrete: ConcreteFunction) -> list[tf.Variable]:
    """By first use."""
    by_handle = {id(variable.handle): variable for variable in concrete.graph.variables}
    return [by_handle[id(outer)] for outer, _ in concrete.graph.captures if id(outer) in by_handle]


def _scan(
    nodes: Iterable[tf.compat.v1.NodeDef],
    sources: dict[str, int],
    outputs: Iterable[str],
    library: Mapping[str, Any],
    usage: Usage,
) -> None:
    consumers = defaultdict(list)
    for node in nodes:
        for name in _inputs(node):
            consumers[name].append(node)
    returned = {name.partition(":")[0] for name in outputs}

    def is_used(node: tf.compat.v1.NodeDef) -> bool:
        return node.op not in _PASS_THROUGH or node.name in returned or any(map(is_used, consumers[node.name]))

    queue = list(sources.items())
    while queue:
        name, variable = queue.pop()
        for node in consumers[name]:
            functions = [library[f] for f in _functions(node) if f in library]
            if node.op == "Identity":
                queue.append((node.name, variable))
            elif node.op.startswith(_WRITES):
                usage.written[variable] = node.op
            elif node.op != "VariableShape" and is_used(node):
                usage.read_whole.add(variable)
            for function in functions:
                # A conditional's first input is its predicate, so arguments are matched from the end.
                pairs = zip(reversed(function.signature.input_arg), reversed(_inputs(node)))
                inner = {argument.name: variable for argument, given in pairs if given == name}
                _scan(function.node_def, inner, function.ret.values(), library, usage)


def _inputs(node: tf.compat.v1.NodeDef) -> list[str]:
    return [name.partition(":")[0] for name in node.input if not name.startswith("^")]


def _functions(node: tf.compat.v1.NodeDef) -> list[str]:
    return [function.name for attr in node.attr.values() for function in (attr.func, *attr.list.func)]
