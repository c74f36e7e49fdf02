"""Works out the small integer tensors of a step, which are mostly shapes, as arrays of sizes.

TensorFlow's own kernels do the work wherever they can, so that no op has a second definition here:

- An op whose inputs are all numbers is run.
- An op that only moves elements is run on codes, each of which stands for a size.
- Only arithmetic on symbols is done here, on polynomials.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Callable, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition import sizes
from autodist_ray.compiler.partition.placements import Facts
from autodist_ray.compiler.partition.sizes import Origin, Size, is_not_one, product, quotient, symbols_in

MAX_ELEMENTS = 64
Values = Sequence[np.ndarray]
_Input = Tuple[int, Tuple[int, ...], Tuple[int, ...]]
"""The number of a tensor's dtype, its shape and its elements."""
_DTYPES = (tf.int32, tf.int64, tf.bool)
# A larger multiple of a size may have wrapped round in int32, which a division would show.
_MAX_DIVIDED_SCALE = 1 << 20

_OF_SHAPES: dict[str, Callable[[Sequence[Size]], Size | list[Size]]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": product,
    "Rank": len,
}
# By op, whether the input at a place, among so many, has elements that it moves.
_MOVES: dict[str, Callable[[int, int], bool]] = {
    **dict.fromkeys(
        """BroadcastTo EnsureShape ExpandDims GatherV2 Identity Pad Reshape ReverseV2 Slice SplitV Squeeze StopGradient
        StridedSlice Tile Transpose Unpack""".split(),
        lambda place, count: place == 0,
    ),
    **dict.fromkeys(("Fill", "Select", "SelectV2", "Split"), lambda place, count: place > 0),
    **dict.fromkeys(("PadV2", "TensorScatterUpdate"), lambda place, count: place != 1),
    "Pack": lambda place, count: True,
    "ConcatV2": lambda place, count: place < count - 1,
    "DynamicStitch": lambda place, count: place >= count // 2,
}
# Any other op could make a huge tensor of small inputs, so it is run only if its static shape is small.
_NEVER_LARGE = frozenset(
    """Abs Add AddV2 All Any BroadcastArgs BroadcastGradientArgs Cast ConcatOffset ConcatV2 Cumprod Cumsum
    DynamicStitch EnsureShape Equal ExpandDims FloorDiv FloorMod GatherV2 Greater GreaterEqual Identity
    InvertPermutation Less LessEqual ListDiff LogicalAnd LogicalNot LogicalOr Max Maximum Min Minimum Mul Neg NotEqual
    OnesLike Pack Prod Reshape ReverseV2 Select SelectV2 Slice Split SplitV Squeeze StopGradient StridedSlice Sub Sum
    TensorScatterUpdate Transpose Unpack ZerosLike""".split()
)


def evaluate(node: Node, inputs: Sequence[Facts]) -> list[np.ndarray] | None:
    """The value of each output. An element that depends on what a symbol stands for is None."""
    if not node.outputs or any(tensor.dtype not in _DTYPES for tensor in node.outputs):
        return None
    if node.op in _OF_SHAPES:
        measured = [np.array(_OF_SHAPES[node.op](facts.dims), object) for facts in inputs if facts.dims is not None]
        return measured if len(measured) == len(inputs) else None
    if node.op == "Const":
        return [tf.make_ndarray(node.definition.attr["value"].tensor).astype(object)] if _is_small(node) else None
    values = [facts.value for facts in inputs if facts.value is not None]
    if not inputs or len(values) < len(inputs) or node.runs_once or graphs.is_stateful_kind(node.op):
        return None
    if all(numbers(value) is not None for value in values):
        return _run(node, values)
    if node.op in _MOVES:
        return _moved(node, values)
    results = _ON_SYMBOLS[node.op](node, values) if node.op in _ON_SYMBOLS else None
    if results is None:
        return None
    return [_applied(functools.partial(_unless_wrapped, node.outputs[0].dtype), each) for each in results]


def numbers(value: np.ndarray | None) -> list[int] | None:
    """Its elements, if none has a symbol."""
    flat = [] if value is None else value.ravel().tolist()
    return flat if value is not None and all(isinstance(each, int) for each in flat) else None


def broadcast(first: Size, second: Size) -> Size | None:
    if first == second or second == 1 or is_not_one(first):
        return first
    return second if first == 1 or is_not_one(second) else None


def summed_axes(own: Sequence[Size], other: Sequence[Size]) -> tuple[bool | None, ...]:
    """Whether the gradient of an operand of shape `own` is summed over each axis. Axes of length 1 count as not."""

    def is_summed(size: Size, beside: Size) -> bool | None:
        if size == beside or beside == 1 or is_not_one(size):
            return False
        return True if size == 1 else None

    return tuple(map(is_summed, *aligned(own, other)))


def aligned(first: Sequence[Size], second: Sequence[Size]) -> list[list[Size]]:
    """Two shapes, as broadcasting pairs their axes."""
    rank = max(len(first), len(second))
    return [[*[1] * (rank - len(each)), *each] for each in (first, second)]


def _is_small(node: Node) -> bool:
    shapes = [tf.TensorShape(tensor.shape) for tensor in node.outputs]
    return all(shape.is_fully_defined() and shape.num_elements() <= MAX_ELEMENTS for shape in shapes)


def _is_cheap(node: Node, values: Values) -> bool:
    if node.op == "Fill":
        return math.prod(values[0].flat) <= MAX_ELEMENTS
    if node.op == "Range":
        return all(abs(limit - start) <= MAX_ELEMENTS for start, limit in zip(values[0].flat, values[1].flat))
    return node.op in _NEVER_LARGE or _is_small(node)


def _run(node: Node, values: Values) -> list[np.ndarray] | None:
    if not _is_cheap(node, values):
        return None
    inputs = tuple(
        (tensor.dtype.as_datatype_enum, value.shape, tuple(value.flat)) for tensor, value in zip(node.inputs, values)
    )
    return _run_kernel(node.op, node.definition.SerializeToString(deterministic=True), inputs, len(node.outputs))


@functools.lru_cache(maxsize=4096)
def _run_kernel(op: str, definition: bytes, inputs: Sequence[_Input], count: int) -> list[np.ndarray] | None:
    """Layers repeat, and so do the passes over a step."""
    with tf.init_scope(), tf.device("/device:CPU:0"):
        tensors = [tf.constant(elements, tf.as_dtype(dtype), shape) for dtype, shape, elements in inputs]
        try:
            outputs = graphs.run_eagerly(op, tf.compat.v1.NodeDef.FromString(definition), tensors, count)
        except tf.errors.OpError:  # The step itself will report it.
            return None
    results = [np.asarray(output.numpy()) for output in outputs]
    return [each.astype(object) for each in results] if all(each.size <= MAX_ELEMENTS for each in results) else None


def _moved(node: Node, values: Values) -> list[np.ndarray] | None:
    # Padding with zeros then gives the size 0.
    codes: dict[Size, int] = {0: 0}
    given = []
    for place, value in enumerate(values):
        if _MOVES[node.op](place, len(values)):
            value = _applied(lambda size: codes.setdefault(size, len(codes)), value)
        if numbers(value) is None:
            return None
        given.append(value)
    results, by_code = _run(node, given), list(codes)
    return results and [_applied(by_code.__getitem__, each) for each in results]


def _applied(function: Callable[..., Size | None], *values: np.ndarray) -> np.ndarray:
    """Element by element, with broadcasting."""
    return np.array(np.frompyfunc(function, len(values), 1)(*values), object)


def _unless_wrapped(dtype: tf.DType, size: Size | None) -> Size | None:
    return None if size is None or sizes.largest_scale(size) > dtype.max else size


def _is_of_data(size: Size) -> bool:
    """Unlike the length of an axis, such a number may be negative, or so large that it wraps round."""
    return any(symbol.origin is Origin.ELEMENT for symbol in symbols_in(size))


def _floor_division(size: Size, divisor: Size) -> Size | None:
    if divisor == 1:
        return size
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor else None
    if _is_of_data(size) or sizes.largest_scale(size) > _MAX_DIVIDED_SCALE:
        return None
    return quotient(size, divisor)


def _remainder(size: Size, divisor: Size) -> Size | None:
    times = _floor_division(size, divisor)
    return None if times is None else size - times * divisor


def _maximum(first: Size, second: Size) -> Size | None:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    for size, least in ((first, second), (second, first)):
        is_of_batch = all(map(sizes.is_of_batch, symbols_in(size)))
        if size == least or (least in (0, 1) and is_of_batch and is_not_one(size)):
            return size
    return None


def _cast(node: Node, values: Values) -> Values | None:
    before, after = node.inputs[0].dtype, node.outputs[0].dtype
    if after is tf.bool:
        return None
    return [_applied(lambda size: None if before != after and _is_of_data(size) else size, values[0])]


def _product(node: Node, values: Values) -> Values | None:
    if values[0].ndim != 1 or numbers(values[1]) not in ([0], [-1]):
        return None
    total = product(values[0].tolist())
    return [np.array([total] if node.definition.attr["keep_dims"].b else total, object)]


def _concat_offsets(node: Node, values: Values) -> Values | None:
    axis = numbers(values[0])
    if axis is None:
        return None
    offsets = [np.zeros(len(values[1]), object)]
    for shape in values[1:-1]:
        offsets.append(offsets[-1].copy())
        offsets[-1][axis[0]] += shape[axis[0]]
    return offsets


def _broadcast_shapes(node: Node, values: Values) -> Values:
    return [np.array(list(map(broadcast, *aligned(*map(list, values)))), object)]


_OnSymbols = Callable[[Node, Values], Optional[Values]]


def _elementwise(function: Callable[..., Size | None]) -> _OnSymbols:
    return lambda node, values: [_applied(function, *values)]


_ON_SYMBOLS: dict[str, _OnSymbols] = {
    "Add": _elementwise(operator.add),
    "AddV2": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "FloorDiv": _elementwise(_floor_division),
    "FloorMod": _elementwise(_remainder),
    "Maximum": _elementwise(_maximum),
    "ZerosLike": _elementwise(lambda size: 0),
    "OnesLike": _elementwise(lambda size: 1),
    "Cast": _cast,
    "Prod": _product,
    "ConcatOffset": _concat_offsets,
    "BroadcastArgs": _broadcast_shapes,
}
