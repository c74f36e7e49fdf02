"""The cross-entropy of many classes on a CPU. TensorFlow's one op takes several times as long as its softmax."""

from __future__ import annotations

import tensorflow as tf

LEAST_CLASSES = 1000


def is_worth_it(logits: tf.Tensor) -> bool:
    return logits.dtype == tf.float32 and logits.shape.rank == 2 and (logits.shape[1] or 0) >= LEAST_CLASSES


def by_softmax(logits: tf.Tensor, labels: tf.Tensor, name: str) -> list[tf.Tensor]:
    """Each row's loss, and its gradient. The op itself, under that name, still refuses a label that is out of range."""
    bounds = tf.concat([labels, tf.zeros([1], labels.dtype)], 0)
    extremes = tf.stack([tf.reduce_min(bounds), tf.reduce_max(bounds)])
    # The gather would refuse it too, but in other words.
    zeros = tf.zeros([2, logits.shape[1]])
    checked = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=zeros, labels=extremes, name=name)
    # This adds 0. TensorFlow would drop a mere control dependency on an op with no state.
    labels += tf.cast(tf.math.is_nan(checked.loss[0]), labels.dtype)
    places = tf.stack([tf.range(tf.size(labels, labels.dtype)), labels], 1)
    chances = tf.raw_ops.Softmax(logits=logits)
    # The label's own chance may round to 0, and the largest cannot.
    log_total = -tf.math.log(tf.reduce_max(chances, 1))
    loss = log_total + (tf.reduce_max(logits, 1) - tf.gather_nd(logits, places))
    return [loss, tf.tensor_scatter_nd_sub(chances, places, tf.ones_like(labels, tf.float32))]
