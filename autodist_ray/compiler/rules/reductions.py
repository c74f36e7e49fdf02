"""Ops that reduce axes, or work along them."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, SUMMED, Partial, Reduction, Rows
from autodist_ray.compiler.partition.sizes import is_not_one, product
from autodist_ray.compiler.partition.values import broadcast, numbers
from autodist_ray.compiler.rules.elementwise import channel_axis
from autodist_ray.compiler.rules.registry import MOVES, Choice, Signature, Site, linear, rule, signature
from autodist_ray.compiler.rules.signatures import along_input

_REDUCTIONS = {
    "Sum": Reduction.SUM,
    "Max": Reduction.MAX,
    "Any": Reduction.MAX,
    "Min": Reduction.MIN,
    "All": Reduction.MIN,
    "Prod": Reduction.PRODUCT,
}
# Gathering so many numbers takes no longer than sending one.
_FEW_ROWS = 4096

linear(MOVES, "Sum BiasAddGrad Cumsum", slice(1))


@signature("Sum Max Any Min All Prod Mean EuclideanNorm ArgMax ArgMin ReduceJoin")
def _reduce(site: Site) -> Signature:
    keeps = "keep_dims" in site.attrs and site.attrs["keep_dims"].b
    return _over(site, site.ints(1), keeps, _REDUCTIONS.get(site.node.op))


def _over(site: Site, axes: Sequence[int], keeps: bool, reduction: Reduction | None) -> Signature:
    left = site.axes(without=axes)
    output = left if keeps else [axis for axis in left if axis is not None]
    return Signature([site.axes()], [output], reduction, dims=[[1 if axis is None else None for axis in output]])


@rule("Mean")
def _mean(site: Site) -> Choice | None:
    """The replicas' sums, divided by the count of the whole.

    A mean of one number for each row, such as a reward, is often subtracted from those numbers again. Only the op
    itself, on all of them, leaves exactly the script's difference where all are equal.
    """
    if site.inputs[0].is_free or not site.node.outputs[0].dtype.is_floating:
        return None
    if site.inputs[0].placement == SUMMED:
        return Choice([SUMMED, REPLICATED], [SUMMED])
    axes, keeps = site.ints(1), site.attrs["keep_dims"].b
    choice = along_input(site, _over(site, axes, keeps, Reduction.SUM), 0)
    if choice is None or not isinstance(choice.outputs[0], Partial):
        return choice
    count = product(site.dims()[axis] for axis in {axis % site.rank() for axis in axes})

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        wide = tf.cast(inputs[0], tf.float32) if inputs[0].dtype.size < 4 else inputs[0]
        return [tf.reduce_sum(wide, axes, keeps)]

    size, rows = product(site.dims()), site.rows()
    is_few = rows is not None and rows.layout.has_one_number_for_each_example(site.dims())
    is_few &= not (isinstance(size, int) and size > _FEW_ROWS)
    return choice._replace(emit=emit, divisor=count, gathers_if_seen=is_few)


@rule("Sum")
def _undo_broadcast(site: Site) -> Choice | None:
    """The sum in the gradient of a broadcast, whose axes come from comparing two shapes of whole tensors."""
    summed, rows = site.inputs[1].axes, site.rows()
    if summed is None or rows is None or site.inputs[0].is_free or numbers(site.inputs[1].value) is not None:
        return None
    # A batched product compares only its leading axes.
    summed = (*summed, *[False] * (site.rank() - len(summed)))
    users = site.context.step.consumers.get(site.node.outputs[0], ())
    is_reshaped = all(user.op == "Reshape" and user.inputs[0] is site.node.outputs[0] for user in users)
    if len(summed) != site.rank() or summed[rows.axis] is None or not (users and is_reshaped):
        return None
    dims = [1 if is_summed else None if is_summed is None else size for is_summed, size in zip(summed, site.dims())]

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        values, axes = inputs
        if None not in summed:
            axes = [axis for axis, is_summed in enumerate(summed) if is_summed]
            return [tf.reduce_sum(values, axes, keepdims=True) if axes else values]
        if not is_not_one(rows.layout.total):
            # A mask may have left one row in all, and then the shapes do not tell whether that axis was broadcast.
            others = tf.boolean_mask(axes, tf.not_equal(axes, rows.axis))
            axes = tf.concat([others, [rows.axis]], 0) if summed[rows.axis] else others
        return [tf.reduce_sum(values, axes, keepdims=True)]

    output = SUMMED if summed[rows.axis] else Rows(rows.axis, rows.layout)
    return Choice([rows, REPLICATED], [output], emit, [dims])


@signature("L2Loss")
def _l2_loss(site: Site) -> Signature:
    return Signature([site.axes()], [()])


@signature("BiasAddGrad")
def _bias_gradient(site: Site) -> Signature:
    return Signature([site.axes()], [[site.axes()[channel_axis(site)]]])


@signature("Softmax LogSoftmax")
def _softmax(site: Site) -> Signature:
    return Signature([site.axes(without=[-1])], [site.axes(without=[-1])], dims=[site.dims()])


@signature("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _scan(site: Site) -> Signature:
    axes = site.axes(without=site.ints(len(site.inputs) - 1))
    return Signature([axes], [axes], dims=[site.dims()])


@signature("TopKV2")
def _top(site: Site) -> Signature:
    axes = site.axes(without=[-1])
    return Signature([axes], [axes, axes])


@signature("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(site: Site) -> Signature | None:
    if (site.rank(0), site.rank(1)) != (2, 2):
        return None
    classes = broadcast(site.dims(0)[1], site.dims(1)[1])
    return Signature([(0, None), (0, None)], [[0], (0, None)], broadcasts=True, dims=[None, (None, classes)])


@signature("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(site: Site) -> Signature:
    return Signature([(0, None), [0]], [[0], (0, None)], dims=[None, site.dims()])


@signature("InTopKV2")
def _in_top(site: Site) -> Signature:
    return Signature([(0, None), [0]], [[0]])


@signature("Bincount DenseBincount")
def _count(site: Site) -> Signature | None:
    weights = site.axes() if site.dims(2) != (0,) else ()
    if weights and site.dims(2)[:1] != site.dims()[:1]:
        return None  # They may turn out to be empty, which stands for ones.
    if site.node.op == "DenseBincount" and site.rank() == 2:
        return Signature([(0, None), (), (0, None) if weights else ()], [(0, None)])
    is_binary = site.node.op == "DenseBincount" and site.attrs["binary_output"].b
    if weights and site.rank(2) != site.rank():
        return None
    return Signature([site.axes(), (), weights], [[None]], Reduction.MAX if is_binary else Reduction.SUM)


@signature("HistogramFixedWidth")
def _histogram(site: Site) -> Signature:
    return Signature([site.axes()], [[None]])
