"""Ops that go element by element, with broadcasting."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import SUMMED
from autodist_ray.compiler.partition.values import aligned
from autodist_ray.compiler.rules.registry import ADDS, MOVES, SCALES, Choice, Signature, Site, linear, rule, signature
from autodist_ray.compiler.rules.signatures import along_input

_OPS = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e
    BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics CheckNumericsV2
    ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad EnsureShape Erf Erfc Erfinv Exp Expm1
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Igamma IgammaGradA Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul
    MulNoNan Ndtri Neg NextAfter OnesLike Polygamma PopulationCount Pow PreventGradient Real RealDiv Reciprocal
    ReciprocalGrad RegexFullMatch RegexReplace Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad
    SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt
    SqrtGrad Square SquaredDifference StaticRegexFullMatch StaticRegexReplace StopGradient StringJoin StringLength
    StringLower StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber
    StringUpper Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta
"""

ELEMENTWISE = frozenset(_OPS.split())

linear(ADDS, "Add AddN AddV2 Sub", slice(None))
linear(ADDS, "BiasAdd", slice(2))
linear(ADDS, "Select SelectV2", slice(1, 3))
linear(SCALES, "Mul", slice(2))
linear(SCALES, "DivNoNan MulNoNan RealDiv", slice(1))
linear(MOVES, "Conj EnsureShape Identity Imag Neg Real Snapshot StopGradient", slice(1))


@signature(_OPS)
def _elementwise(site: Site) -> Signature:
    ranks = [site.rank(index) for index in range(len(site.inputs))]
    return Signature([range(-rank, 0) for rank in ranks], [range(-max(ranks), 0)], broadcasts=True)


@signature("Equal NotEqual")
def _compare(site: Site) -> Signature | None:
    """As `==` calls it, the op gives one boolean for shapes that do not fit, and no error."""
    if not site.attrs["incompatible_shape_error"].b:
        pairs = zip(*aligned(site.dims(0), site.dims(1)))
        if not all(first == second or 1 in (first, second) for first, second in pairs):
            return None
    return _elementwise(site)


@signature("Select")
def _select(site: Site) -> Signature:
    """A vector as its condition chooses whole rows."""
    return Signature([range(site.rank(index)) for index in range(3)], [range(site.rank(1))])


@signature("LookupTableFindV2")
def _look_up(site: Site) -> Signature | None:
    return None if site.rank(2) else Signature([(), site.axes(1)], [site.axes(1)])


@signature("Bitcast")
def _bitcast(site: Site) -> Signature | None:
    is_as_wide = site.node.inputs[0].dtype.size == site.node.outputs[0].dtype.size
    return Signature([site.axes()], [site.axes()]) if is_as_wide else None


@signature("BiasAdd")
def _bias_add(site: Site) -> Signature:
    axes = site.axes()
    return Signature([axes, [axes[channel_axis(site)]]], [axes])


@rule("Cast")
def _cast(site: Site) -> Choice | None:
    """Terms may be made wider, but rounding each would not round their sum."""
    before, after = site.node.inputs[0].dtype, site.node.outputs[0].dtype
    is_exact = (before.is_floating and after.is_floating and after.size > before.size) or (
        before in (tf.int32, tf.int64) and after in (tf.int64, tf.float32, tf.float64)
    )
    return Choice([SUMMED], [SUMMED]) if site.inputs[0].placement == SUMMED and is_exact else None


@rule("EnsureShape")
def _ensure_shape(site: Site) -> Choice | None:
    rows, choice = site.rows(), along_input(site, _elementwise(site), 0)
    if rows is None or choice is None:
        return None
    shape = tf.TensorShape(site.attrs["shape"].shape)
    kept = [None if axis == rows.axis else size for axis, size in enumerate(shape)] if shape else None
    wanted = shape[rows.axis] if shape else None

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if wanted not in (None, rows.layout.total):
            tf.debugging.assert_equal(scope.size(rows.layout.total), wanted, f"A tensor must have the shape {shape}.")
        return [tf.ensure_shape(inputs[0], kept)]

    return choice._replace(emit=emit)


@rule("Identity")
def _identity(site: Site) -> Choice | None:
    """Whatever is known passes through, for a tensor of any rank."""
    (facts,) = site.inputs
    if facts.placement == SUMMED:
        return Choice([SUMMED], [SUMMED], dims=[facts.dims])
    return None if facts.is_free else Choice([facts.placement], [facts.placement], facts=[facts])


def channel_axis(site: Site) -> int:
    return 1 if site.attrs["data_format"].s.startswith(b"NC") and site.rank() > 2 else -1
