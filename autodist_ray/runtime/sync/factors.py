"""Sends a gradient as the two matrices that it is the product of (Poseidon, Zhang et al., 2017). It is exact."""

import functools

import tensorflow as tf

from autodist_ray.compiler.trace.products import factors_of
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import Bucket
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradients
from autodist_ray.runtime.sync.reach import Reach, Tensors, stacked


class Factors(Exchange):
    """The `Exchange` of one matrix. Each replica gets the factors of all, and multiplies them."""

    def __init__(self, bucket: Bucket, reach: Reach) -> None:
        (self._part,), self._label, self._reach = bucket.parts, bucket.label, reach

    def start(self, gradients: Gradients) -> Pending:
        gradient, shard = gradients[self._part.index], self._part.shard
        # Another trace than the one that was planned for may have made it in another way.
        factors = factors_of(gradient, shard.shape) or (tf.eye(shard.shape[0], dtype=shard.variable.dtype), gradient)
        folded = [tf.reshape(factor, [-1, width]) for factor, width in zip(factors, shard.shape)]
        specs = [tf.TensorSpec([None, width], shard.variable.dtype) for width in shard.shape]

        def between(own: Tensors) -> Pending:
            send = functools.partial(self._reach.peers.joined_factors, self._label)
            return bridge.sent_early(Pending(send, own, specs), self._reach.cpu)

        return self._reach.through_leader(folded, specs, stacked, between, specs)

    def finish(self, pending: Pending) -> ByShard:
        return {self._part: tf.matmul(*pending.outputs, transpose_a=True)}
