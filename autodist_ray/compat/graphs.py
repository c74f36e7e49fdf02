"""Reads a traced graph's ops and nested functions, and makes ops from their definitions. No public names do."""

from __future__ import annotations

import functools
import weakref
from typing import Iterable, Mapping, Sequence, Union

import tensorflow as tf

from autodist_ray.compat.registry import private
from autodist_ray.compat.tf_internals import FuncGraph, FunctionDef

context = private("tensorflow.python.eager.context")
execute = private("tensorflow.python.eager.execute")
function_def_to_graph = private("tensorflow.python.framework.function_def_to_graph")
op_def_registry = private("tensorflow.python.framework.op_def_registry")
_Attribute = Union[int, float, bytes, tf.TensorShape, tf.compat.v1.NameAttrList]
_BODIES = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
}


def type_of(tensor: tf.Tensor) -> tuple[tf.DType, tuple[int | None, ...] | None]:
    dims = tensor.shape._dims
    return tf.as_dtype(tensor.dtype.as_datatype_enum), None if dims is None else tuple(dims)


def definition_of(op: tf.Operation) -> tf.compat.v1.NodeDef:
    """With its type and its own attributes, and nothing that ties it to its graph or its device."""
    whole, kept = op.node_def, tf.compat.v1.NodeDef(op=op.type)
    for name, value in whole.attr.items():
        if not name.startswith("_"):
            kept.attr[name].CopyFrom(value)
    return kept


@functools.lru_cache(maxsize=None)
def is_stateful_kind(kind: str) -> bool:
    definition = op_def_registry.get(kind)
    return definition is None or definition.is_stateful


def is_stateful(op: tf.Operation) -> bool:
    return is_stateful_kind(op.type)


def is_registered(kind: str) -> bool:
    return op_def_registry.get(kind) is not None


def has_bodies(op: tf.Operation) -> bool:
    return op.type in _BODIES


def is_compiled_call(op: tf.Operation) -> bool:
    attrs = op.node_def.attr
    return "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b


def is_direct_call(op: tf.Operation) -> bool:
    """Of a `Defun`, whose name is the op's type."""
    return not is_registered(op.type) and _holder(op.graph, op.type) is not None


def _holder(graph: tf.Graph | None, name: str) -> tf.Graph | None:
    while graph is not None and graph._get_function(name) is None:
        graph = getattr(graph, "outer_graph", None)
    return graph


def bodies_of(op: tf.Operation) -> list[FuncGraph]:
    if is_direct_call(op):
        return [_graph_of(op.graph, op.type, len(op.inputs))]
    named = tf.nest.flatten([op.get_attr(name) for name in _BODIES[op.type]])
    given = len(op.inputs) - op.type.endswith(("If", "Case"))
    return [_graph_of(op.graph, function.name, given) for function in named]


def function_of_dataset(op: tf.Operation) -> FuncGraph:
    (name,) = (value.func.name for value in op.node_def.attr.values() if value.func.name)
    return _graph_of(op.graph, name, None)


def is_outside_loops_and_xla() -> bool:
    """Whether the graph that is being traced is a plain function, and not the body of a loop or a branch."""
    is_plain = type(tf.compat.v1.get_default_graph()) is FuncGraph
    return is_plain and tf.__internal__.get_enclosing_xla_context() is None


def _graph_of(graph: tf.Graph, name: str, inputs: int | None) -> FuncGraph:
    """As it was traced if that is still there, since a definition has lost some shapes and all stack traces."""
    graph = _holder(graph, name) or graph
    function = graph._get_function(name)
    traced = getattr(function, "_cached_graph", None)  # A `Defun`, as in `tf.nn.ctc_loss`, has none.
    if traced is not None and hasattr(traced, "outputs") and inputs in (None, len(traced.inputs)):
        return traced
    with graph.as_default():
        return function_def_to_graph.function_def_to_graph(function.cached_definition)


def library_of(graph: tf.Graph) -> list[bytes]:
    return [function.SerializeToString() for function in graph.as_graph_def().library.function]


def add_functions(library: Iterable[bytes]) -> None:
    for definition in map(FunctionDef.FromString, library):
        if not context.context().has_function(definition.signature.name):
            context.context().add_function_def(definition)


def create_op(
    kind: str, inputs: Sequence[tf.Tensor], name: str, attrs: Mapping[str, tf.compat.v1.AttrValue]
) -> tf.Operation:
    return tf.compat.v1.get_default_graph()._create_op_internal(kind, list(inputs), name=name, attrs=dict(attrs))


def handle_of(variable: tf.Variable) -> tf.Tensor:
    """Unseen by those who watch the variable."""
    return vars(variable)["_handle"]


def watch(variable: tf.Variable) -> None:
    """List it among the variables of the function that is being traced."""
    tf.compat.v1.get_default_graph().watch_variable(variable)


def noted_handle(variable: tf.Variable) -> tf.Tensor:
    """As its `handle`. Older optimizers give an op their state by that alone, so the trace does not list the state."""
    handle = variable._handle
    handle.autodist_variable = weakref.ref(variable)
    return handle


def variables_of(graph: tf.Graph) -> list[tf.Variable]:
    """Those that a function's graph lists, and those of which it has a `noted_handle`. Some come twice."""
    notes = (getattr(outer, "autodist_variable", None) for outer, _ in graph.captures)
    noted = (note() for note in notes if note)
    return [each for each in (*noted, *graph.variables) if each is not None]


def frames_of(op: tf.Operation) -> list[tuple[str, int, str]]:
    """The file, line and function of each call that led to an op, the innermost last."""
    return [(frame.filename, frame.lineno, frame.name) for frame in op.traceback or ()]


def run_eagerly(
    kind: str, definition: tf.compat.v1.NodeDef, inputs: Sequence[tf.Tensor], count: int
) -> Sequence[tf.Tensor]:
    """An op with `count` outputs by itself, on this thread."""
    attrs = tuple(each for name, value in definition.attr.items() for each in (name, _in_python(value)))
    return execute.execute(kind.encode(), count, list(inputs), attrs, context.context())


def _in_python(value: tf.compat.v1.AttrValue) -> _Attribute | list[_Attribute]:
    kind = value.WhichOneof("value")
    if kind != "list":
        return tf.TensorShape(value.shape) if kind == "shape" else getattr(value, kind)
    for field, items in value.list.ListFields():
        return list(map(tf.TensorShape, items) if field.name == "shape" else items)
    return []
