"""Cuts a function of a `tf.data` pipeline in two: what must run where the pipeline is, and what can run anywhere."""

from __future__ import annotations

import re
from typing import Callable, Collection, Iterable, NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compat.tf_internals import ConcreteFunction
from autodist_ray.compiler.walk import all_nodes, needs, producers, walk

Flat = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]
# TensorFlow calls some of these stateless, though they depend on the machine or the process.
_OF_THIS_PROCESS = re.compile("File|PyFunc|Dataset|Reader|ImmutableConst|Var|Table(?!Find|Size)|Print")
_PREFIX = "of_a_pipeline_"
_COSTLY = re.compile(
    "Decode(Jpeg|AndCropJpeg|Png|Gif|Bmp|WebP|Image|Wav|Compressed)$|Resize|ScaleAndTranslate|CropAndResize"
    "|ImageProjectiveTransform|Adjust(Hue|Saturation)|I?R?FFT|AudioSpectrogram|Mfcc"
    "|Parse(?!Tensor)|Decode|String|Unicode|.*Regex|LookupTable"
)
# A function of fewer ops on numbers takes less time than handing it to `tf.data` once more.
_MANY_OPS = 12
_FREE = frozenset("Const EnsureShape Identity NoOp Placeholder".split())
_ELEMENTWISE = frozenset("Add AddV2 Cast ClipByValue Identity Maximum Minimum Mul Neg RealDiv Sub".split())
_ALONG_THE_FIRST = frozenset("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor".split())


class Fragment(NamedTuple):
    """Ops of a traced function. Calling it copies them into the function that is being traced."""

    graph: bytes
    inputs: Sequence[str]
    outputs: Sequence[str]
    captured: Sequence[tf.Tensor] = ()
    """The values of its last inputs."""

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        graph = tf.compat.v1.GraphDef.FromString(self.graph)
        given = dict(zip(self.inputs, map(tf.compat.v1.get_default_graph().capture, [*tensors, *self.captured])))
        graphs.add_functions(each.SerializeToString() for each in graph.library.function)
        return tf.graph_util.import_graph_def(graph, given, list(self.outputs), name="fragment")


class Halves(NamedTuple):
    """The function is `rest([*late, *front(others)])`. With no `front`, it is `rest(inputs)`."""

    front: Fragment | None
    rest: Fragment
    between: Sequence[tf.TensorSpec]
    """What `rest` takes, after the late inputs."""


def traced(function: Flat, specs: Sequence[tf.TensorSpec]) -> ConcreteFunction:
    return tf.function(lambda *tensors: list(function(tensors)), autograph=False).get_concrete_function(*specs)


def whole(function: ConcreteFunction, with_shapes: bool = True) -> Fragment:
    """With no shapes, it takes any for which its ops work."""
    own, _ = _inputs_of(function)
    return _fragment(function, function.graph.get_operations(), own, function.outputs, with_shapes)


def halves(function: ConcreteFunction, late: int, can_copy: Callable[[tf.Tensor], bool]) -> Halves | None:
    """`front` has the ops that read files, draw numbers, call Python or use a capture that nobody `can_copy`.

    It has all that those need too. So many inputs come `late`, after it has run: None if it needs one of them.
    """
    graph, library = function.graph, _library(function)
    own, captured = _inputs_of(function)
    fixed = {tensor.op for tensor, value in captured if not can_copy(value)}
    given = {tensor.op for tensor in function.inputs}

    def is_bound(op: tf.Operation) -> bool:
        return op not in given and not (_is_pure(op.node_def, library) and fixed.isdisjoint(producers(op)))

    bound = list(filter(is_bound, graph.get_operations()))
    front = set(walk(bound, needs))
    if any(tensor.op in front for tensor in own[:late]):
        return None
    front |= {tensor.op for tensor in own[late:]}
    # What passes between the halves is batched, so it should have the shape that the function gives it.
    front |= {op for op in graph.get_operations() if op.type == "EnsureShape" and op.inputs[0].op in front}
    on_both = {op for op in front if op.type == "Const"} | {tensor.op for tensor, _ in captured}
    rest = [op for op in graph.get_operations() if op not in front or op in on_both]
    used = [tensor for op in rest for tensor in op.inputs] + list(function.outputs)
    crossing = {tensor.name: tensor for tensor in used if tensor.op in front and tensor.op not in on_both}
    between = list(crossing.values()) if bound else own[late:]
    return Halves(
        _fragment(function, front, own[late:], between) if bound else None,
        _fragment(function, rest, [*own[:late], *between], function.outputs),
        [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in between],
    )


def is_costly(*parts: Fragment) -> bool:
    """Whether they parse, decode or look up, transform images or sound, or have many ops."""
    ops = [node.op for part in parts for node in all_nodes(tf.compat.v1.GraphDef.FromString(part.graph))]
    return any(map(_COSTLY.match, ops)) or sum(op not in _FREE for op in ops) > _MANY_OPS


def works_row_by_row(function: ConcreteFunction) -> bool:
    """Whether a function of a batch gives, for one row, what it gives for that row among any others."""
    own, _ = _inputs_of(function)
    with_rows, library = {tensor.op for tensor in own}, _library(function)
    for op in function.graph.get_operations():
        if not _is_pure(op.node_def, library):
            return False
        has_rows = [tensor.op in with_rows for tensor in op.inputs]
        if any(has_rows):
            is_along = op.type in _ALONG_THE_FIRST or (op.type == "OneHot" and op.get_attr("axis") == -1)
            if not (_keeps_rows(op, has_rows) if op.type in _ELEMENTWISE else is_along and not any(has_rows[1:])):
                return False
            with_rows.add(op)
    return all(tensor.op in with_rows for tensor in function.outputs)


def _keeps_rows(op: tf.Operation, has_rows: Sequence[bool]) -> bool:
    """Broadcasting neither moves the rows to another axis, nor pairs them with the entries of a constant."""
    ranks, rank = [tensor.shape.rank for tensor in op.inputs], op.outputs[0].shape.rank
    return None not in (rank, *ranks) and all(
        own == rank if is_rows else own < rank or tensor.shape[0] == 1
        for tensor, own, is_rows in zip(op.inputs, ranks, has_rows)
    )


def _inputs_of(function: ConcreteFunction) -> tuple[list[tf.Tensor], list[tuple[tf.Tensor, tf.Tensor]]]:
    """Its arguments; and each input that it has captured, with its value."""
    count = len(function.inputs) - len(function.captured_inputs)
    return function.inputs[:count], list(zip(function.inputs[count:], function.captured_inputs))


def _library(function: ConcreteFunction) -> dict[str, Sequence[tf.compat.v1.NodeDef]]:
    return {each.signature.name: each.node_def for each in function.graph.as_graph_def().library.function}


def _is_pure(node: tf.compat.v1.NodeDef, library: dict[str, Sequence[tf.compat.v1.NodeDef]]) -> bool:
    """An op that is not TensorFlow's own may be missing elsewhere. A lookup is pure if its table cannot change."""
    if not hasattr(tf.raw_ops, node.op) or _OF_THIS_PROCESS.search(node.op):
        return False
    called = [each.name for each in _called(node)]
    if called:
        return all(name in library and all(_is_pure(inner, library) for inner in library[name]) for name in called)
    return node.op in ("Assert", "LookupTableFindV2", "LookupTableSizeV2") or not graphs.is_stateful_kind(node.op)


def _called(node: tf.compat.v1.NodeDef) -> list[tf.compat.v1.NameAttrList]:
    return [each for value in node.attr.values() for each in (value.func, *value.list.func) if each.name]


def _rename_functions(graph: tf.compat.v1.GraphDef) -> None:
    """TensorFlow numbers them in each process, so a host may have others of the same names."""
    own = [each.signature for each in graph.library.function]
    for named in [*own, *(each for node in all_nodes(graph) for each in _called(node))]:
        named.name = named.name if named.name.startswith(_PREFIX) else _PREFIX + named.name


def _fragment(
    function: ConcreteFunction,
    ops: Collection[tf.Operation],
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    with_shapes: bool = True,
) -> Fragment:
    """A placeholder takes the place of each input. What `ops` wait for outside themselves has run before."""
    used = {tensor.op for op in ops for tensor in op.inputs} | {tensor.op for tensor in outputs}
    captured = [(tensor, value) for tensor, value in _inputs_of(function)[1] if tensor.op in used]
    inputs = [*inputs, *(tensor for tensor, _ in captured)]
    source = function.graph.as_graph_def(add_shapes=with_shapes)
    kept = {op.name for op in ops} - {tensor.op.name for tensor in function.inputs}
    made = tf.compat.v1.GraphDef(versions=source.versions)
    renamed = {tensor.name: f"fragment_input_{number}:0" for number, tensor in enumerate(inputs)}
    for tensor, name in zip(inputs, renamed.values()):
        made.node.add(name=name[:-2], op="Placeholder").attr["dtype"].type = tensor.dtype.as_datatype_enum
    for node in (node for node in source.node if node.name in kept):
        names = [name for name in node.input if not name.startswith("^") or name[1:] in kept]
        node.input[:] = [renamed.get(name if ":" in name else f"{name}:0", name) for name in names]
        node.device = ""
        node.attr.pop("_class", None)
        made.node.append(node)
    by_name = {each.signature.name: each for each in source.library.function}

    def callees(nodes: Iterable[tf.compat.v1.NodeDef]) -> list[str]:
        return [each.name for node in nodes for each in _called(node) if each.name in by_name]

    called = walk(callees(made.node), lambda name: callees(by_name[name].node_def))
    made.library.function.extend([by_name[name] for name in called])
    _rename_functions(made)
    return Fragment(
        made.SerializeToString(deterministic=True),
        list(renamed.values()),
        [renamed.get(x.name, x.name) for x in outputs],
        [value for _, value in captured],
    )
