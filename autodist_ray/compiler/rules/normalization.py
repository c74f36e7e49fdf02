"""Fused batch normalization, with one small message forward and one backward."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.partition.exchanges import Collect, Request
from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, SUMMED, Placement, Reduction, Rows
from autodist_ray.compiler.partition.sizes import product
from autodist_ray.compiler.rules.idle import skipped_without_rows
from autodist_ray.compiler.rules.registry import Choice, Site, rule

LOCAL = "autodist_local"
"""The name scope of a normalization that sees one replica's rows. Its statistics pass for replicated, but differ."""


def _leading(site: Site, *indices: int) -> Rows | None:
    """How one of those inputs is split, if that is along the batch."""
    return next((rows for rows in map(site.rows, indices) if rows and rows.axis == 0), None)


def _can_pool(site: Site) -> bool:
    """On a GPU, the op hands other values to its gradient."""
    is_single = site.node.inputs[0].dtype is tf.float32
    return is_single and site.attrs["data_format"].s == b"NHWC" and not site.context.on_gpus


def _normalized(
    x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, epsilon: float
) -> tf.Tensor:
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, mean=mean, variance=variance, epsilon=epsilon, is_training=False
    )[0]


def _count_for_each(sizes: tf.Tensor, channels: tf.Tensor) -> tf.Tensor:
    """Every op takes a fifth of a millisecond to trace, for each replica, so static sizes make one constant."""
    known = tf.get_static_value(sizes)
    if known is not None and channels.shape.is_fully_defined():
        return tf.constant(float(known.prod()), tf.float32, channels.shape)
    return tf.fill(tf.shape(channels), tf.cast(tf.reduce_prod(sizes), tf.float32))


def _along_channels(site: Site, index: int) -> Rows | None:
    """How that input is split, if its channels are rows. Layer normalization in `tf_keras` is written so.

    Each channel has statistics of its own, so the replicas need nothing from each other.
    """
    rows = site.rows(index)
    is_plain = site.attrs["data_format"].s == b"NCHW" and site.attrs["is_training"].b
    return rows if rows and rows.axis == 1 and is_plain else None


def _forward_by_channel(site: Site) -> Choice | None:
    rows = _along_channels(site, 0)
    if rows is None or site.attrs["exponential_avg_factor"].f != 1:
        return None
    # With that factor, the op ignores the mean and the variance that it is given.
    channels = Rows(0, rows.layout)
    inputs: list[Placement] = [rows, channels, channels, REPLICATED, REPLICATED]
    choice = Choice(inputs, [rows, *[channels] * 4, REPLICATED], dims=[site.dims()], can_repeat=False)
    return skipped_without_rows(site, choice, rows.layout)


def _backward_by_channel(site: Site) -> Choice | None:
    rows = _along_channels(site, 1)
    if rows is None:
        return None
    channels = Rows(0, rows.layout)
    outputs: list[Placement] = [rows, channels, channels, REPLICATED, REPLICATED]
    choice = Choice([rows, rows, *[channels] * 3, REPLICATED], outputs, dims=[site.dims(1)], can_repeat=False)
    return skipped_without_rows(site, choice, rows.layout)


@rule("FusedBatchNormV3")
def _forward(site: Site) -> Choice | None:
    rows, node = _leading(site, 0), site.node
    if rows is None:
        return _forward_by_channel(site)
    choice = Choice([rows, *[REPLICATED] * 4], [rows, *[REPLICATED] * 5], dims=[site.dims()], can_repeat=False)
    if not site.attrs["is_training"].b or LOCAL in node.name:
        return choice
    if not _can_pool(site):
        return None
    factor = site.attrs["exponential_avg_factor"].f

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        _, _, _, mean, variance, spare = scope.op(node, inputs, exponential_avg_factor=tf.compat.v1.AttrValue(f=1))
        own = tf.stack([_count_for_each(scope.local_shape(site.dims()[:3], rows), mean), mean, variance])
        (pooled,) = scope.exchanges.exchange([Request(node, own, Collect.MOMENTS, own.shape)])
        count, mean, variance = tf.unstack(pooled)
        outputs = _normalized(inputs[0], inputs[1], inputs[2], mean, variance, site.attrs["epsilon"].f)
        moving = [mean, variance * (count / tf.maximum(count - 1, 1))]
        if factor != 1:  # Otherwise the old averages are ignored, and may be empty.
            moving = [(1 - factor) * old + factor * new for old, new in zip(inputs[3:], moving)]
        return [outputs, *moving, mean, variance, spare]

    return choice._replace(emit=emit, exchanges=True)


@rule("FusedBatchNormGradV3")
def _backward(site: Site) -> Choice | None:
    """The gradient with the statistics held fixed, less what flows through the statistics."""
    rows, node = _leading(site, 1, 0), site.node
    if rows is None:
        return _backward_by_channel(site)
    outputs: list[Placement] = [rows, SUMMED, SUMMED, REPLICATED, REPLICATED]
    choice = Choice([rows, rows, *[REPLICATED] * 4], outputs, dims=[site.dims(1)], can_repeat=False)
    if not site.attrs["is_training"].b or (LOCAL in node.name and _leading(site, 1)):
        return choice
    if not _can_pool(site):
        return None

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        _, x, scale, mean, variance, _ = inputs
        epsilon = site.attrs["epsilon"].f
        direct, of_scale, of_offset, *rest = scope.op(node, inputs, is_training=tf.compat.v1.AttrValue(b=False))
        own = tf.stack([of_scale, of_offset]) / tf.cast(scope.size(product(site.dims(1)[:3])), tf.float32)
        (means,) = scope.exchanges.exchange([Request(node, own, Reduction.SUM, own.shape)])
        slope, shift = tf.unstack(means * (scale * tf.math.rsqrt(variance + epsilon)))
        return [direct - _normalized(x, slope, shift, mean, variance, epsilon), of_scale, of_offset, *rest]

    return choice._replace(emit=emit, exchanges=True)


@rule(ir.OWN_ROWS)
def _own_rows(site: Site) -> Choice | None:
    """`number` inputs have rows, and so has the first output. The others are statistics, or in a gradient, sums.

    A loss gives a number for each row, and the slope of that along its first input.
    """
    node, rows = site.node, _leading(site, 0)
    if rows is None:
        return None
    inputs = [rows if index < node.number else REPLICATED for index in range(len(node.inputs))]
    if site.attrs["kind"].s == b"loss":
        choice = Choice(inputs, [rows, rows], dims=[[None], site.dims()], can_repeat=False)
        return skipped_without_rows(site, choice, rows.layout)
    rest = SUMMED if site.attrs["kind"].s == b"gradient" else REPLICATED
    choice = Choice(inputs, [rows, *[rest] * (len(node.outputs) - 1)], dims=[site.dims()], can_repeat=False)
    # A normalization takes no rows, and says so by its statistics.
    return choice if len(node.outputs) > 1 else skipped_without_rows(site, choice, rows.layout)
