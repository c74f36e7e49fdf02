"""Which ops of a step XLA gets: arithmetic that it always compiles, on shapes that follow from the batch's.

The rest stays with TensorFlow. XLA would skip assertions, clamp a wrong row or class instead of refusing it, draw other
random numbers, and compile again for each shape that depends on the data.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Iterable, Mapping

import tensorflow as tf

from autodist_ray.compiler.walk import needs
from autodist_ray.compiler.xla import names


def _each(types: str, parameters: slice) -> dict[str, slice]:
    return dict.fromkeys(types.split(), parameters)


_NONE, _FIRST, _REST = slice(0), slice(1), slice(1, None)
_DIVISIONS = "FloorDiv FloorMod Pow RealDiv DivNoNan Reciprocal"
# By type, the inputs whose values decide the result's shape.
_ARITHMETIC = {
    **_each(_DIVISIONS, _NONE),
    **_each(
        """Abs Add AddN AddV2 AvgPool BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAdd BiasAddGrad Cast Ceil ClipByValue
        Conv2D Cos DepthwiseConv2dNative Einsum Elu EluGrad Equal Erf Erfc Exp Expm1 Floor Greater GreaterEqual Identity
        IdentityN IsFinite IsNan L2Loss LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogSoftmax LogicalAnd
        LogicalNot LogicalOr MatMul MaxPool MaxPoolGrad Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pack
        PlaceholderWithDefault Rank ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Round Rsqrt RsqrtGrad Select SelectV2
        Selu SeluGrad Shape ShapeN Sigmoid SigmoidGrad Sign Sin Size Softmax SoftmaxCrossEntropyWithLogits Softplus
        SoftplusGrad Softsign Sqrt SqrtGrad Square SquaredDifference Squeeze StopGradient Sub Tanh TanhGrad Unpack Xlogy
        ZerosLike""",
        _NONE,
    ),
    **_each("AvgPoolGrad Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput Fill Split", _FIRST),
    **_each("Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter OneHot", slice(1, 2)),
    **_each("All Any BroadcastTo Cumsum ExpandDims Max Mean Min Pad Prod Reshape ReverseV2", _REST),
    **_each("Slice SplitV StridedSlice Sum Tile Transpose", _REST),
    **_each("BroadcastArgs BroadcastGradientArgs ConcatOffset InvertPermutation Range", slice(None)),
    "ConcatV2": slice(-1, None),
    "StridedSliceGrad": slice(4),
}
# These stay outside, but their results' shapes are as predictable.
_REGULAR = {
    **_ARITHMETIC,
    **_each("CheckNumerics EnsureShape FusedBatchNormGradV3 FusedBatchNormV3 GatherNd ResourceGather", _NONE),
    **_each("LookupTableFindV2 SparseSoftmaxCrossEntropyWithLogits", _NONE),
    **_each("StatelessRandomNormalV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2", _FIRST),
    **_each("StatelessTruncatedNormalV2", _FIRST),
    **_each("ArgMax GatherV2", slice(-1, None)),
}
_ON_SHAPES = {*_DIVISIONS.split(), "DynamicStitch", "GatherV2"}
_MEASURES = ("Rank", "Shape", "ShapeN", "Size", "VariableShape")
# A call of XLA costs as much as several small ops.
_FEWEST_OPS = 6
_DTYPES = (tf.bool, tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.float64)


def compilable(ops: Iterable[tf.Operation], device: str) -> set[tf.Operation]:
    """`ops` come after all that they need."""
    found, fixed, regular = set(), set(), set()
    # Given the shapes of the batch, the values of `fixed` ops are known, and the shapes of `regular` ones.
    is_regular = lambda tensor: tensor.op in regular or tensor.shape.is_fully_defined()
    for op in ops:
        kind, inputs = op.type, list(op.inputs)
        has_regular_inputs = all(map(is_regular, inputs))
        is_derived = not op.op_def.is_stateful and kind != "Placeholder" and all(x.op in fixed for x in inputs)
        if is_derived or (kind in _MEASURES and has_regular_inputs):
            fixed.add(op)
        is_plain = kind in _REGULAR and has_regular_inputs and all(x.op in fixed for x in inputs[_REGULAR[kind]])
        if is_plain or op in fixed or kind == "Placeholder" or names.ROWS in op.name:
            regular.add(op)
        is_known = is_plain and kind in _ARITHMETIC and (kind not in _ON_SHAPES or inputs[0].dtype.is_floating)
        if is_known or (kind in _ON_SHAPES and op in fixed):
            is_here = op.device in ("", device) and names.SYNC not in op.name
            if is_here and all(tensor.dtype in _DTYPES for tensor in (*inputs, *op.outputs)):
                found.add(op)
    return found


def regions(staged: Mapping[tf.Operation, int], inside: Collection[tf.Operation]) -> list[list[tf.Operation]]:
    """Groups the compilable ops so that each group can run as one call.

    An op's level counts how often the way to it enters or leaves XLA. No way leaves a level and comes back.
    """
    levels: dict[tf.Operation, int] = {}
    found = defaultdict(list)
    for op, stage in staged.items():
        level = max((levels[each] for each in needs(op) if staged[each] == stage), default=0)
        levels[op] = level + (level % 2 != (op in inside))
        if op in inside:
            found[stage, levels[op]].append(op)
    return [ops for ops in found.values() if sum(map(_does_arithmetic, ops)) >= _FEWEST_OPS]


def _does_arithmetic(op: tf.Operation) -> bool:
    return op.outputs[0].dtype.is_floating and op.type not in ("Identity", "Reshape")
