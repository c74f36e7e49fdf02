"""Traces batch normalization so that it is quick, and needs one small collective each way.

On a CPU that is TensorFlow's fused op, as Keras's separate ops take a third of a ResNet's step there. Anywhere else it
is Keras's own layer with other moments: Keras takes the variance around the mean, so one collective would wait for
another.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import hooks, keras_internals
from autodist_ray.compiler.rules.normalization import LOCAL
from autodist_ray.compiler.trace.own_rows import opaque

Fuses = Callable[[keras.Layer, tf.Tensor], bool]
OnLocal = Callable[[Sequence[tf.Variable]], None]


def own_handlers() -> dict[str, hooks.Handler]:
    """For one trace, for a CPU, of a step that is one replica's own code. Get them inside the traced function."""
    graph = tf.compat.v1.get_default_graph()

    def fuses(layer: keras.Layer, inputs: tf.Tensor) -> bool:
        return inputs.shape.rank > 2 and not layer.synchronized and tf.compat.v1.get_default_graph() is graph

    return {"normalization": functools.partial(_whole, fuses, None, False)}


def whole_batch_handlers(fuses: Fuses, on_local: OnLocal | None) -> dict[str, hooks.Handler]:
    """With `on_local`, a layer that is not synchronized sees one replica's rows, and gives it its statistics."""
    return {"normalization": functools.partial(_whole, fuses, on_local, True)}


def _whole(
    fuses: Fuses,
    on_local: OnLocal | None,
    may_be_split: bool,
    original: hooks.Handler,
    layer: keras.Layer,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    is_local = on_local is not None and _trains(layer, inputs, training) and not layer.synchronized
    if on_local and is_local:
        on_local([keras_internals.raw(layer.moving_mean), keras_internals.raw(layer.moving_variance)])
    if _can_fuse(layer, inputs, training, mask) and fuses(layer, inputs):
        with hooks.handling({}):
            return _fused(layer, inputs, is_local)
    if is_local:
        with hooks.handling({}):
            return _on_own_rows(layer, inputs, mask)
    if may_be_split and mask is None and _trains(layer, inputs, training) and _has_plain_moments(layer, inputs):
        with keras_internals.with_moments(layer, functools.partial(_moments_by_rows, layer.axis % inputs.shape.rank)):
            return original(layer, inputs, training=training, mask=mask)
    return original(layer, inputs, training=training, mask=mask)


def _has_plain_moments(layer: keras.Layer, inputs: tf.Tensor) -> bool:
    """A float64 layer has no wider type to sum in. A synchronized one is taken to be under a strategy of its own."""
    is_stock = type(layer) is keras.layers.BatchNormalization and not (
        layer.synchronized and tf.distribute.has_strategy()
    )
    return is_stock and inputs.dtype in (tf.float16, tf.bfloat16, tf.float32) and layer.axis % inputs.shape.rank > 0


def _moments_by_rows(axis: int, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance along all other axes, from two sums over the rows that do not depend on each other.

    Each row's moments are taken around its own mean. Only those small tensors are summed in float64, which keeps the
    digits that the difference at the end would lose.
    """
    inside = [each for each in range(1, x.shape.rank) if each != axis]
    if inside:
        row_means = tf.reduce_mean(x, inside, keepdims=True)
        spreads = tf.reduce_mean(tf.math.squared_difference(x, tf.stop_gradient(row_means)), inside)
        means = tf.cast(tf.squeeze(row_means, inside), tf.float64)
        squares = tf.cast(spreads, tf.float64) + _square_around_itself(means)
    else:
        means = tf.cast(x, tf.float64)
        squares = tf.square(means)
    count = tf.cast(tf.shape(x)[0], tf.float64)
    mean, square = (tf.reduce_sum(each, 0) / count for each in (means, squares))
    return tf.cast(mean, x.dtype), tf.cast(tf.maximum(square - _square_around_itself(mean), 0), x.dtype)


def _square_around_itself(mean: tf.Tensor) -> tf.Tensor:
    """The mean of x squared, less that of (x - c) squared, for a constant c that equals the mean. So Keras has it."""
    constant = tf.stop_gradient(mean)
    return constant * (2 * mean - constant)


def _trains(layer: keras.Layer, inputs: tf.Tensor, training: bool | None) -> bool:
    """Whether it is Keras's own layer, and takes the batch's statistics."""
    is_plain = type(layer).call is keras.layers.BatchNormalization.call and not getattr(layer, "renorm", False)
    return (
        is_plain and training is True and layer.trainable and tf.is_symbolic_tensor(inputs) and bool(inputs.shape.rank)
    )


def _can_fuse(layer: keras.Layer, inputs: tf.Tensor, training: bool | None, mask: tf.Tensor | None) -> bool:
    is_stock = type(layer) is keras.layers.BatchNormalization and _trains(layer, inputs, training)
    if not is_stock or mask is not None:
        return False
    is_single = inputs.dtype == tf.float32 and layer.dtype_policy.name == "float32"
    return is_single and inputs.shape.rank > 1 and layer.axis % inputs.shape.rank == inputs.shape.rank - 1


def _fused(layer: keras.Layer, inputs: tf.Tensor, is_local: bool) -> tf.Tensor:
    channels, read = layer.moving_mean.shape[0], keras.ops.convert_to_tensor
    x = inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [-1, 1, 1, channels])
    scale = read(layer.gamma) if layer.scale else tf.ones([channels])
    offset = read(layer.beta) if layer.center else tf.zeros([channels])
    with tf.name_scope(LOCAL) if is_local else contextlib.nullcontext():
        # On a CPU, what the op keeps for its gradient is the mean and the variance, which is not made unbiased.
        outputs, _, _, mean, variance, _ = tf.raw_ops.FusedBatchNormV3(
            x=x, scale=scale, offset=offset, mean=[], variance=[], epsilon=layer.epsilon
        )
    _move(layer, mean, variance, is_local)
    if inputs.shape.rank != 4:
        outputs = tf.reshape(outputs, tf.shape(inputs))
        outputs.set_shape(inputs.shape)
    return outputs


def _move(layer: keras.Layer, mean: tf.Tensor, variance: tf.Tensor, is_local: bool) -> None:
    for moving, own in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        before = tf.cast(keras.ops.convert_to_tensor(moving), own.dtype)
        after = before * layer.momentum + tf.stop_gradient(own) * (1.0 - layer.momentum)
        # A replica with no rows has no statistics.
        moving.assign(tf.where(tf.math.is_nan(own), before, after) if is_local else after)


def _on_own_rows(layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Keras's own arithmetic, in two functions that the compiler does not look into: forward, and backward."""
    x = tf.cast(inputs, tf.float32) if inputs.dtype.size < 4 else inputs
    masks = [] if mask is None else [tf.convert_to_tensor(mask)]
    ones = tf.ones(layer.moving_mean.shape, x.dtype)
    weights = [
        tf.cast(layer.gamma, x.dtype) if layer.scale else ones,
        tf.cast(layer.beta, x.dtype) if layer.center else 0 * ones,
    ]

    def forward(x: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        *own_mask, scale, offset = rest
        mean, variance = (tf.reshape(each, [-1]) for each in keras_internals.moments(layer, x, *own_mask or [None]))
        outputs = keras.ops.batch_normalization(x, mean, variance, layer.axis, offset, scale, layer.epsilon)
        return [outputs, *(tf.where(tf.size(x) > 0, each, float("nan") * each) for each in (mean, variance))]

    def backward(x: tf.Tensor, upstream: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([x, *rest[-2:]])
            outputs = forward(x, *rest)[0]
        of_x, *others = tape.gradient(outputs, [x, *rest[-2:]], upstream)
        return [of_x, *(tf.where(tf.size(x) > 0, each, tf.zeros_like(each)) for each in others)]

    @tf.custom_gradient
    def normalized(x: tf.Tensor, *own: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        gradient = lambda upstream, *_: opaque(backward, "gradient", [x, upstream, *masks], own)
        return opaque(forward, "", list(map(tf.stop_gradient, [x, *masks])), list(map(tf.stop_gradient, own))), gradient

    outputs, mean, variance = normalized(x, *weights)
    _move(layer, mean, variance, True)
    outputs.set_shape(inputs.shape)
    return tf.cast(outputs, layer.compute_dtype)
