"""Batch normalization as TensorFlow's fused op. On a CPU, Keras's separate ops take a third of a ResNet's step."""

from __future__ import annotations

import functools

import keras
import tensorflow as tf

from autodist_ray.engine.builtin.compat import hooks


def handlers(device: str) -> dict[str, hooks.Handler]:
    """For one trace. Get them inside the traced function."""
    return {"normalization": functools.partial(_call, tf.compat.v1.get_default_graph())} if "CPU" in device else {}


def _call(
    graph: tf.Graph,
    original: hooks.Handler,
    layer: keras.Layer,
    inputs: tf.Tensor,
    training: object = None,
    mask: object = None,
) -> object:
    if not (training is True and mask is None and tf.compat.v1.get_default_graph() is graph and _fits(layer, inputs)):
        return original(layer, inputs, training=training, mask=mask)
    # Never run. The step's reductions are numbered as they are traced, and must be those of the trace that was studied.
    keras.ops.moments(inputs, list(range(inputs.shape.rank - 1)))
    with hooks.handling({}):
        return _fused(layer, inputs)


def _fits(layer: keras.Layer, inputs: tf.Tensor) -> bool:
    is_stock = type(layer) is keras.layers.BatchNormalization and layer.trainable
    if not is_stock or layer.synchronized or getattr(layer, "renorm", False) or not tf.is_symbolic_tensor(inputs):
        return False
    rank = inputs.shape.rank or 0
    is_single = inputs.dtype == tf.float32 and layer.dtype_policy.name == "float32"
    return is_single and rank > 2 and layer.axis % rank == rank - 1


def _fused(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    channels, read = layer.moving_mean.shape[0], keras.ops.convert_to_tensor
    outputs, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [-1, 1, 1, channels]),
        scale=read(layer.gamma) if layer.scale else tf.ones([channels]),
        offset=read(layer.beta) if layer.center else tf.zeros([channels]),
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.size(inputs, tf.int64) // channels, tf.float32)
    variance = unbiased * (tf.maximum(count - 1, 1) / count)
    for moving, own in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(read(moving) * layer.momentum + own * (1.0 - layer.momentum))
    if inputs.shape.rank != 4:
        outputs = tf.reshape(outputs, tf.shape(inputs))
        outputs.set_shape(inputs.shape)
    return outputs
