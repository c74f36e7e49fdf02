"""A traced step as plain data, which can be analysed, pickled and emitted again.

The bodies of loops and conditionals use outer tensors directly, as a closure does.
"""

from __future__ import annotations

import functools
import pickle
from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple, Union

import keras
import tensorflow as tf

from autodist_ray.compat.keras_internals import AnyVariable
from autodist_ray.compat.tf_internals import FunctionDef
from autodist_ray.compiler.sharding.ops import LOOK_UP, Detail

Nest = Union[tf.Tensor, Sequence["Nest"], Mapping[str, "Nest"], None]
"""Tensors or arrays in tuples, lists and dicts, as `tf.nest` takes them."""
Types = Tuple[Nest, ...]
"""A step's inputs, with a `tf.TypeSpec` in place of each tensor."""
NO_STEP = -1
"""The step number of a summary that was given none."""

# Ops of our own, beside TensorFlow's.
APPLY = "AutodistApply"
"""A call of an optimizer. Its inputs are the gradients."""
SUMMARY = "AutodistSummary"
"""A point for the summary writer. Its inputs are the tag, the values, the step and the metadata."""
NEXT_DRAW = "AutodistNextDraw"
"""The key and the counter of one draw of a stateful random op. Its inputs are the state and the draw's sizes."""
WHILE, BRANCH, COMPILED = "AutodistWhile", "AutodistBranch", "AutodistCompiled"
"""Their bodies are a condition and a step; the branches; and a function that XLA compiles."""
OWN_ROWS = "AutodistOwnRows"
"""Its body sees one replica's rows as if they were the batch."""
MAP_ROWS = "AutodistMapRows"
"""Its body is a loop whose iterations each turn one row of the inputs into one row of the outputs."""
ALL_SUM, ALL_GATHER = COLLECTIVES = "AutodistAllSum", "AutodistAllGather"
"""In a step of one replica's own code. The first gives each input's sum over the replicas. The second takes a tensor
and its length along the axis `number`, and gives all replicas' tensors joined, and where this replica's begins."""
HAS_DATA = "AutodistHasData"
"""Whether the replica has a batch in this step."""
SCAN, TAKE_WHILE, REDUCE = DATASET_LOOPS = "ScanDataset", "TakeWhileDataset", "ReduceDataset"
"""TensorFlow's ops for a loop over a dataset. Where they are one, they have bodies."""

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp", LOOK_UP)
CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")


@dataclass(eq=False)
class Tensor:
    number: int
    """Unique in a step, and the same wherever the same code is traced."""
    dtype: tf.DType
    shape: tuple[int | None, ...] | None


@dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    definition: tf.compat.v1.NodeDef = field(default_factory=tf.compat.v1.NodeDef)
    """Only its attributes count."""
    bodies: Sequence[Graph] = ()
    after: Sequence[Node] = ()
    """The nodes that must have run first, such as checks."""
    number: int = 0
    """Which optimizer call it is, which slot of the random state it uses, or along which axis it gathers."""
    origin: int = -1
    """The place of its op among those that were traced."""
    runs_once: bool = False
    """It calls Python, or uses state that is not a variable, so one process runs it for all."""
    on_slices: bool = False
    """It works on this replica's slices of sharded variables, or of tensors of their shape."""
    detail: Detail | None = None
    """For the ops of `sharding/ops.py`."""

    @functools.cached_property
    def captured(self) -> list[Tensor]:
        """The outer tensors that its bodies use."""
        return list(dict.fromkeys(tensor for body in self.bodies for tensor in body.captured()))

    def forget_bodies(self) -> None:
        """After they have been edited."""
        vars(self).pop("captured", None)
        vars(self).pop("has_effects", None)

    @property
    def needs(self) -> list[Tensor]:
        return [*self.inputs, *self.captured] if self.bodies else self.inputs

    @property
    def functions(self) -> list[str]:
        """The names of the functions that it calls, and that were not read into bodies."""
        return [] if self.bodies else functions_named_by(self.definition)

    def with_bodies(self) -> Iterator[Node]:
        """Itself, and the nodes in its bodies."""
        yield self
        for body in self.bodies:
            yield from body.walk()

    @property
    def uses_resource(self) -> bool:
        return any(tensor.dtype is tf.resource for tensor in self.needs)

    @property
    def writes(self) -> bool:
        """Whether it may change the resources among its inputs."""
        is_read = self.op in _READS or self.op.startswith(("LookupTableFind", "LookupTableSize", "LookupTableExport"))
        return not is_read and any(tensor.dtype is tf.resource for tensor in self.inputs)

    @functools.cached_property
    def has_effects(self) -> bool:
        """Whether it must run even if nothing uses its outputs."""
        is_own = self.op in (APPLY, SUMMARY, REDUCE, *COLLECTIVES, *CHECKS) or self.runs_once or self.writes
        return is_own or any(node.has_effects for body in self.bodies for node in body.nodes)


def constant(name: str, output: Tensor, value: int) -> Node:
    """A node that gives the scalar tensor `output` that value."""
    node = Node(name, "Const", [], [output])
    node.definition.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, output.dtype))
    node.definition.attr["dtype"].type = output.dtype.as_datatype_enum
    return node


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor]
    nodes: list[Node]
    """Each comes after all that it needs."""
    outputs: list[Tensor]

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those in their bodies."""
        for node in self.nodes:
            yield from node.with_bodies()

    def captured(self) -> list[Tensor]:
        made = {*self.inputs, *(tensor for node in self.nodes for tensor in node.outputs)}
        used = [*(tensor for node in self.nodes for tensor in node.needs), *self.outputs]
        return [tensor for tensor in used if tensor not in made]

    def needed_for(self, tensors: Iterable[Tensor]) -> list[Node]:
        """The nodes that those tensors, and the graph's effects, depend on."""
        wanted, kept = set(tensors), []
        for node in reversed(self.nodes):
            if node.has_effects or not wanted.isdisjoint(node.outputs):
                kept.append(node)
                wanted.update(node.needs)
        return kept[::-1]


class OptimizerCall(NamedTuple):
    optimizer: keras.Optimizer
    method: str
    variables: Sequence[AnyVariable]
    widths: Sequence[int]
    """The inputs of the node that each gradient takes: 0 for none, 1 if dense, 2 for values and row numbers."""
    options: Mapping[str, object]
    keys_a_row: tuple[tuple[int, int], ...] = ()
    """For each gradient that is given as terms to be summed by key: its place, and how many keys each row has.

    Where a row has one key, the key is the row's number. See `summed_rows.py`.
    """


@dataclass(eq=False)
class Step:
    """What one process would run on the whole batch. The graph's inputs are the batch's tensors."""

    graph: Graph
    variables: dict[Tensor, tf.Variable]
    """By their handles, in the order of first use."""
    constants: dict[Tensor, tf.Tensor]
    """What else it has captured: values, and the handles of other resources."""
    calls: Sequence[OptimizerCall] = ()
    library: Sequence[bytes] = ()
    """The definitions of the functions that ops name in their attributes."""

    def __reduce__(self) -> tuple[Callable[..., Step], tuple[object, ...]]:
        """The graph is pickled by itself, since a pickler that looks at every object takes ten times as long."""
        structure = pickle.dumps((self.graph, list(self.variables), list(self.constants)))
        values = list(self.variables.values()), list(self.constants.values())
        return _restored, (structure, *values, self.calls, self.library)

    def writers(self) -> dict[Tensor, list[Node]]:
        """By the handle of each variable that is written."""
        found: dict[Tensor, list[Node]] = {}
        for node in self.graph.walk():
            # A fused update, such as `ResourceApplyAdam`, writes several.
            for handle in node.inputs if node.writes else ():
                if handle in self.variables:
                    found.setdefault(handle, []).append(node)
        return found

    def is_unused(self, tensors: Sequence[Tensor]) -> bool:
        """Whether no node takes any of them, and no graph returns any."""
        return not any(tensor in self.consumers or tensor in self._returned for tensor in tensors)

    @functools.cached_property
    def _returned(self) -> set[Tensor]:
        bodies = (body for node in self.graph.walk() for body in node.bodies)
        return {tensor for graph in (self.graph, *bodies) for tensor in graph.outputs}

    @functools.cached_property
    def functions(self) -> dict[str, FunctionDef]:
        """Those of the library, by name."""
        return {each.signature.name: each for each in map(FunctionDef.FromString, self.library)}

    @functools.cached_property
    def run_once(self) -> dict[int, Node]:
        """The nodes that one process runs for all, by their origin."""
        return {node.origin: node for node in self.graph.walk() if node.runs_once}

    @functools.cached_property
    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.graph.walk() for tensor in node.outputs}

    @functools.cached_property
    def consumers(self) -> dict[Tensor, list[Node]]:
        found: dict[Tensor, list[Node]] = {}
        for node in self.graph.walk():
            for tensor in node.inputs:
                found.setdefault(tensor, []).append(node)
        return found


def functions_named_by(definition: tf.compat.v1.NodeDef) -> list[str]:
    named = (function for value in definition.attr.values() for function in (value.func, *value.list.func))
    return [function.name for function in named if function.name]


def _restored(
    structure: bytes,
    variables: Sequence[tf.Variable],
    constants: Sequence[tf.Tensor],
    calls: Sequence[OptimizerCall],
    library: Sequence[bytes],
) -> Step:
    graph, handles, captured = pickle.loads(structure)
    return Step(graph, dict(zip(handles, variables)), dict(zip(captured, constants)), calls, library)
