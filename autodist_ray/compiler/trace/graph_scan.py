"""Finds which variables a traced graph reads and writes, and how it updates them."""

from __future__ import annotations

import enum
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compat.tf_internals import ConcreteFunction, FunctionDef
from autodist_ray.compiler.walk import producers, walk

WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceSparseApply", "ResourceStridedSliceAssign", "Rng")
_PASS_THROUGH = ("ReadVariableOp", "Identity", "Cast")
TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove", "LookupTableImport")
_CHECKS = re.compile("Assert|CheckNumerics|PyFunc|ScatterNd")
_IMPURE = re.compile(r"^(?!Stateless).*(Random|TruncatedNormal|Multinomial|Sampler|PyFunc|Iterator|Timestamp)|^PyFunc")


class Update(enum.Enum):
    """How a variable's new value follows from its old one."""

    ADD = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    OTHER = enum.auto()


_UPDATES = {"AddV2": Update.ADD, "Add": Update.ADD, "AddN": Update.ADD, "Maximum": Update.MAX, "Minimum": Update.MIN}


@dataclass
class Usage:
    """Variables appear by the `id` of their `tf.Variable`, and the ops of the step's own graph by name."""

    written: dict[int, str] = field(default_factory=dict)
    """With the type of an op that writes each."""
    updates: dict[int, Update] = field(default_factory=dict)
    read_whole: set[int] = field(default_factory=set)
    handles: dict[str, int] = field(default_factory=dict)
    writers: dict[str, set[int]] = field(default_factory=dict)
    """What each op writes, itself or in a function that it calls."""
    impure: set[str] = field(default_factory=set)
    """Ops that draw at random or call Python, likewise."""
    checks: set[str] = field(default_factory=set)
    """Ops that are likely to reject bad data, likewise."""
    changes_tables: str | None = None


def scan(concrete: ConcreteFunction, lookups: Collection[str]) -> Usage:
    """`lookups` names the gathers that could as well fetch their rows from another host."""
    graph = concrete.graph
    by_handle = {id(graphs.handle_of(variable)): id(variable) for variable in graph.variables}
    sources = {inner.op.name: by_handle[id(outer)] for outer, inner in graph.captures if id(outer) in by_handle}
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}
    usage = Usage(handles=sources)
    nodes = [node for node in definition.node if node.name not in lookups]
    _scan(nodes, sources, [tensor.name for tensor in graph.outputs], library, usage, None)
    for node in nodes:
        for kind in op_types(node, library):
            if _CHECKS.search(kind):
                usage.checks.add(node.name)
            if _IMPURE.match(kind):
                usage.impure.add(node.name)
            elif kind.startswith(TABLE_WRITES):
                usage.changes_tables = kind
    return usage


def op_types(node: tf.compat.v1.NodeDef, library: Mapping[str, FunctionDef]) -> list[str]:
    """Its own, and those in the functions that it calls."""
    callees = lambda nodes: [name for each in nodes for name in _functions(each) if name in library]
    called = walk(callees([node]), lambda name: callees(library[name].node_def))
    return [node.op, *(inner.op for name in called for inner in library[name].node_def)]


def variables_in_order(concrete: ConcreteFunction) -> list[tf.Variable]:
    """By first use."""
    by_handle = {id(graphs.handle_of(variable)): variable for variable in concrete.graph.variables}
    return [by_handle[id(outer)] for outer, _ in concrete.graph.captures if id(outer) in by_handle]


def depths(tensors: Sequence[tf.Tensor | None]) -> tuple[int, ...]:
    """The length of the longest chain of ops that leads to each."""
    ops = [tensor.op if tensor is not None and tf.is_symbolic_tensor(tensor) else None for tensor in tensors]
    found: dict[tf.Operation | None, int] = {}
    for op in walk([op for op in ops if op is not None], producers):
        found[op] = 1 + max((found.get(each, 0) for each in producers(op)), default=0)
    return tuple(found.get(op, 0) for op in ops)


def _scan(
    nodes: Sequence[tf.compat.v1.NodeDef],
    sources: dict[str, int],
    outputs: Iterable[str],
    library: Mapping[str, FunctionDef],
    usage: Usage,
    caller: str | None,
) -> None:
    consumers, by_name = defaultdict(list), {node.name: node for node in nodes}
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
            elif node.op.startswith(WRITES):
                usage.written[variable] = node.op
                usage.writers.setdefault(caller or node.name, set()).add(variable)
                update = _update(node, name, by_name)
                if update is not None:
                    usage.updates[variable] = update if usage.updates.get(variable, update) is update else Update.OTHER
            elif node.op != "VariableShape" and is_used(node):
                usage.read_whole.add(variable)
            for function in functions:
                # A conditional's first input is its predicate, so arguments are matched from the end.
                pairs = zip(reversed(function.signature.input_arg), reversed(_inputs(node)))
                inner = {argument.name: variable for argument, given in pairs if given == name}
                _scan(function.node_def, inner, function.ret.values(), library, usage, caller or node.name)


def _update(write: tf.compat.v1.NodeDef, handle: str, nodes: Mapping[str, tf.compat.v1.NodeDef]) -> Update | None:
    """None for a reset to a constant."""

    @functools.lru_cache(maxsize=None)
    def update_of(name: str) -> Update | None:
        """None for the old value itself."""
        node = nodes.get(name)
        if node is None:
            return Update.OTHER
        if node.op in ("Identity", "Cast", "Reshape"):
            return update_of(_inputs(node)[0])
        if node.op == "ReadVariableOp":
            return None if _inputs(node) == [handle] else Update.OTHER
        kind = Update.ADD if node.op == "Sub" else _UPDATES.get(node.op)
        terms = _inputs(node)[: 1 if node.op == "Sub" else None]
        return kind if kind and any(update_of(term) in (None, kind) for term in terms) else Update.OTHER

    if write.op in ("AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterAdd", "ResourceScatterNdAdd"):
        return Update.ADD
    if write.op != "AssignVariableOp":
        return Update.OTHER
    value = _inputs(write)[1]
    return None if value in nodes and nodes[value].op in ("Const", "Fill") else update_of(value) or Update.OTHER


def _inputs(node: tf.compat.v1.NodeDef) -> list[str]:
    return [name.partition(":")[0] for name in node.input if not name.startswith("^")]


def _functions(node: tf.compat.v1.NodeDef) -> list[str]:
    return [function.name for attr in node.attr.values() for function in (attr.func, *attr.list.func)]
