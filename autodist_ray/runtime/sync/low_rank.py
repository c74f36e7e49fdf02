"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a gradient travels as its projection on a few directions.

Each step takes one round of power iteration from the last step's directions. What the projection leaves out is added to
the next gradient.
"""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import Bucket, GradientShard
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradients, cut
from autodist_ray.runtime.sync.peers import Peers
from autodist_ray.runtime.sync.plan import CallPlan
from autodist_ray.runtime.sync.weights import StepWeights


class _Matrix:
    """The state of one gradient."""

    def __init__(self, part: GradientShard) -> None:
        shard, dtype = part.shard, part.shard.variable.dtype
        shape = shard.compression.matrix(shard.shape, dtype)
        assert shape is not None
        self.part, self.shape = part, shape
        self._drawn = np.random.RandomState(part.position).randn(shape[1], shard.compression.rank).astype(dtype)
        self.residual = tf.Variable(tf.zeros(shard.shape, dtype), trainable=False)
        self.directions = tf.Variable(tf.zeros_like(self._drawn), trainable=False)

    def start(self) -> tf.Tensor:
        """The last directions, scaled so that nothing overflows. Where there is none, a drawn one."""
        last = self.directions.value()
        sizes = tf.reduce_max(tf.abs(last), axis=0)
        return tf.where(sizes > 0, last / sizes, self._drawn)


class LowRank(Exchange):
    """The `Exchange` of all such matrices of a call, in two small all-reduces."""

    def __init__(self, call: CallPlan, bucket: Bucket, peers: Peers, weights: StepWeights) -> None:
        self._number, self._label, self._peers, self._weights = call.number, bucket.label, peers, weights
        self._matrices = [_Matrix(part) for part in bucket.parts]
        self._wanted: list[tf.Tensor] = []

    def start(self, gradients: Gradients) -> Pending:
        """The weight goes into each term, so that a residual counts the same whatever the next batch's size."""
        own = [cut(matrix.part.shard, gradients[matrix.part.index]) for matrix in self._matrices]
        weight = tf.cast(self._weights.traced_share(own[0]) * self._peers.size, own[0].dtype)
        self._wanted = [
            tf.reshape(tf.math.multiply_no_nan(gradient, weight) + matrix.residual, matrix.shape)
            for gradient, matrix in zip(own, self._matrices)
        ]
        return self._mean([wanted @ matrix.start() for wanted, matrix in zip(self._wanted, self._matrices)])

    def finish(self, pending: Pending) -> ByShard:
        wanted, self._wanted = self._wanted, []
        bases = [tf.linalg.qr(columns).q for columns in self._unpacked(pending, 0)]
        own = [tf.matmul(each, basis, transpose_a=True) for each, basis in zip(wanted, bases)]
        second = self._mean(own)
        bridge.wait_together([second])
        means = self._unpacked(second, 1)

        def keep() -> None:
            for matrix, whole, basis, sent, mean in zip(self._matrices, wanted, bases, own, means):
                left_out = whole - tf.matmul(basis, sent, transpose_b=True)
                matrix.residual.assign(tf.reshape(left_out, matrix.residual.shape), read_value=False)
                matrix.directions.assign(mean, read_value=False)

        # A step that loss scaling skips must not leave infinities behind.
        tf.cond(tf.reduce_all(tf.math.is_finite(second.outputs[0])), keep, lambda: None)
        return {
            matrix.part: tf.reshape(tf.matmul(basis, mean, transpose_b=True), matrix.part.shard.shape)
            for matrix, basis, mean in zip(self._matrices, bases, means)
        }

    def state(self) -> Mapping[str, tf.Variable]:
        return {
            f"{kind}/{self._number}/{matrix.part.index}/{matrix.part.shard.start}": variable
            for matrix in self._matrices
            for kind, variable in (("residual", matrix.residual), ("directions", matrix.directions))
        }

    def _mean(self, tensors: Sequence[tf.Tensor]) -> Pending:
        flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
        return Pending(functools.partial(self._peers.even_mean, self._label), [flat], [tf.TensorSpec.from_tensor(flat)])

    def _unpacked(self, pending: Pending, axis: int) -> list[tf.Tensor]:
        rank = self._matrices[0].directions.shape[1]
        return tf.split(tf.reshape(pending.outputs[0], [-1, rank]), [matrix.shape[axis] for matrix in self._matrices])
