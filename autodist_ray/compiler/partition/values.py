"""Works out the small integer tensors of a step, which are mostly shapes, as arrays of sizes."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Callable, Optional, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition.placements import Facts
from autodist_ray.compiler.partition.sizes import Origin, Size, is_not_one, product, quotient, symbols_in

if TYPE_CHECKING:
    from types import EllipsisType

MAX_ELEMENTS = 64
Values = Sequence[np.ndarray]
_Evaluator = Callable[[Node, Values], Optional[Sequence[object]]]


class _Unknown(Exception):
    """The result depends on what a symbol stands for."""


def evaluate(node: Node, inputs: Sequence[Facts]) -> list[np.ndarray] | None:
    """The value of each output, if all are known."""
    results: Sequence[object] | None
    try:
        if node.op in _OF_SHAPES:
            results = [_OF_SHAPES[node.op](facts.dims) for facts in inputs if facts.dims is not None]
        elif node.op in _EVALUATORS and all(facts.value is not None for facts in inputs):
            results = _EVALUATORS[node.op](node, [facts.value for facts in inputs if facts.value is not None])
        else:
            return None
    except (_Unknown, IndexError, ValueError, ZeroDivisionError):  # The step itself will report a real mistake.
        return None
    return [np.array(each, object) for each in results] if results and len(results) == len(node.outputs) else None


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

    return tuple(map(is_summed, *_aligned(own, other)))


def _aligned(first: Sequence[Size], second: Sequence[Size]) -> list[list[Size]]:
    rank = max(len(first), len(second))
    return [[*[1] * (rank - len(each)), *each] for each in (first, second)]


def _ints(value: np.ndarray) -> np.ndarray:
    if numbers(value) is None:
        raise _Unknown
    return value.astype(np.int64)


def _known(size: Size | None) -> Size:
    if size is None:
        raise _Unknown
    return size


def _constant(node: Node, _: Values) -> list[np.ndarray] | None:
    (output,) = node.outputs
    is_small = output.shape is not None and np.prod(np.array(output.shape)) <= MAX_ELEMENTS
    if not (is_small and output.dtype in (tf.int32, tf.int64, tf.bool)):
        return None
    return [tf.make_ndarray(node.definition.attr["value"].tensor)]


def _elementwise(function: Callable[..., object]) -> _Evaluator:
    return lambda _, inputs: [np.frompyfunc(function, len(inputs), 1)(*inputs)]


def _on_numbers(function: Callable[..., np.ndarray]) -> _Evaluator:
    return lambda _, inputs: [np.asarray(function(*map(_ints, inputs)))]


def _floor_division(size: Size, divisor: Size) -> Size:
    return size // divisor if isinstance(size, int) and isinstance(divisor, int) else _known(quotient(size, divisor))


def _remainder(size: Size, divisor: Size) -> Size:
    return size - _floor_division(size, divisor) * divisor


def _maximum(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    for size, least in ((first, second), (second, first)):
        is_of_batch = all(symbol.origin is Origin.ROWS and symbol.tensor < 0 for symbol in symbols_in(size))
        if size == least or (least in (0, 1) and is_of_batch and is_not_one(size)):
            return size
    raise _Unknown


def _cast(node: Node, inputs: Values) -> list[object] | None:
    if node.outputs[0].dtype is tf.bool:
        return [_ints(inputs[0]).astype(bool)]
    return [inputs[0] * 1] if node.outputs[0].dtype in (tf.int32, tf.int64) else None


def _reshaped(node: Node, inputs: Values) -> list[np.ndarray] | None:
    shape = _ints(inputs[1]).tolist() if node.op == "Reshape" else node.outputs[0].shape
    return None if shape is None or None in shape else [inputs[0].reshape(np.array(shape, int))]


def _strided_slice(node: Node, inputs: Values) -> list[object] | None:
    masks = {name: node.definition.attr[f"{name}_mask"].i for name in "begin end ellipsis new_axis shrink_axis".split()}
    index: list[int | slice | EllipsisType | None] = []
    for at, (begin, end, stride) in enumerate(zip(*(_ints(each).tolist() for each in inputs[1:]))):
        has = {name for name, mask in masks.items() if mask >> at & 1}
        span = slice(None if "begin" in has else begin, None if "end" in has else end, stride)
        special: dict[str, int | EllipsisType | None] = {"ellipsis": ..., "new_axis": None, "shrink_axis": begin}
        index.append(next((item for name, item in special.items() if name in has), span))
    return [inputs[0][tuple(index)]]


def _slice(node: Node, inputs: Values) -> list[np.ndarray]:
    spans = zip(_ints(inputs[1]).tolist(), _ints(inputs[2]).tolist())
    return [inputs[0][tuple(slice(begin, None if size < 0 else begin + size) for begin, size in spans)]]


def _product(node: Node, inputs: Values) -> list[object] | None:
    if inputs[0].ndim != 1 or inputs[1].size != 1:
        return None
    total = product(inputs[0].tolist())
    return [[total] if node.definition.attr["keep_dims"].b else total]


def _gather(node: Node, inputs: Values) -> list[object] | None:
    axis = int(_ints(inputs[2]))
    return None if node.definition.attr["batch_dims"].i else [np.take(inputs[0], _ints(inputs[1]), axis)]


def _range(node: Node, inputs: Values) -> list[object] | None:
    elements = range(*(int(_ints(each)) for each in inputs))
    return [list(elements)] if len(elements) <= MAX_ELEMENTS else None


def _fill(node: Node, inputs: Values) -> list[np.ndarray] | None:
    shape = _ints(inputs[0])
    return [np.broadcast_to(inputs[1], shape)] if shape.prod() <= MAX_ELEMENTS else None


def _stitch(node: Node, inputs: Values) -> list[object] | None:
    places, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    if any(own.shape != part.shape for own, part in zip(places, parts)):
        return None
    found = {at: size for own, part in zip(places, parts) for at, size in zip(_ints(own).ravel(), part.ravel())}
    return [[_known(found.get(at)) for at in range(len(found))]]


def _scatter_update(node: Node, inputs: Values) -> list[np.ndarray]:
    result = inputs[0].copy()
    result[tuple(np.moveaxis(_ints(inputs[1]), -1, 0))] = inputs[2]
    return [result]


def _concat_offsets(node: Node, inputs: Values) -> list[np.ndarray]:
    axis, offsets = int(_ints(inputs[0])), [np.zeros(len(inputs[1]), object)]
    for shape in inputs[1:-1]:
        offsets.append(offsets[-1].copy())
        offsets[-1][axis] += shape[axis]
    return offsets


def _difference(node: Node, inputs: Values) -> list[np.ndarray]:
    places = np.flatnonzero(~np.isin(_ints(inputs[0]), _ints(inputs[1])))
    return [inputs[0][places], places]


def _axis(node: Node) -> int:
    return node.definition.attr["axis"].i


_OF_SHAPES: dict[str, Callable[[Sequence[Size]], object]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": product,
    "Rank": len,
}
_EVALUATORS: dict[str, _Evaluator] = {
    "Const": _constant,
    "Cast": _cast,
    **dict.fromkeys(("Identity", "StopGradient", "EnsureShape"), lambda _, inputs: inputs),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), _reshaped),
    **dict.fromkeys(("Add", "AddV2"), _elementwise(operator.add)),
    **dict.fromkeys(("Select", "SelectV2"), lambda _, inputs: [np.where(_ints(inputs[0]), *inputs[1:])]),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "FloorDiv": _elementwise(_floor_division),
    "FloorMod": _elementwise(_remainder),
    "Maximum": _elementwise(_maximum),
    "ZerosLike": _elementwise(lambda _: 0),
    "OnesLike": _elementwise(lambda _: 1),
    "Minimum": _on_numbers(np.minimum),
    "Less": _on_numbers(np.less),
    "LessEqual": _on_numbers(np.less_equal),
    "Greater": _on_numbers(np.greater),
    "GreaterEqual": _on_numbers(np.greater_equal),
    "InvertPermutation": _on_numbers(np.argsort),
    "Pack": lambda node, inputs: [np.stack(inputs, _axis(node))],
    "Unpack": lambda node, inputs: list(np.moveaxis(inputs[0], _axis(node), 0)),
    "ConcatV2": lambda _, inputs: [np.concatenate(inputs[:-1], int(_ints(inputs[-1])))],
    "Transpose": lambda _, inputs: [np.transpose(inputs[0], _ints(inputs[1]))],
    "ReverseV2": lambda _, inputs: [np.flip(inputs[0], tuple(_ints(inputs[1])))],
    "BroadcastArgs": lambda _, inputs: [[_known(size) for size in map(broadcast, *_aligned(*map(list, inputs)))]],
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Prod": _product,
    "GatherV2": _gather,
    "Range": _range,
    "Fill": _fill,
    "DynamicStitch": _stitch,
    "TensorScatterUpdate": _scatter_update,
    "ConcatOffset": _concat_offsets,
    "ListDiff": _difference,
}
