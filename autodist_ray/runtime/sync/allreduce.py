"""The exchanges among replicas: dense gradients in buckets, and sparse ones as rows."""

import functools
from typing import Mapping, Protocol, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.means import sum_dtype
from autodist_ray.comm.schedule import takes_one_round
from autodist_ray.runtime.sync import bridge, compression
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import Bucket, GradientShard
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradients, Rows, cut, row_specs
from autodist_ray.runtime.sync.peers import Peers
from autodist_ray.runtime.sync.plan import CallPlan


class Carrier(Protocol):
    """Takes the weighted mean of a flat tensor."""

    def gives_leftover(self, bucket: Bucket) -> bool:
        """Whether it rounds this bucket's sums, and can say what that lost."""

    def start(self, bucket: Bucket, flat: tf.Tensor, with_leftover: bool) -> Pending:
        """The outputs are the mean, then the leftover if it was asked for."""


class AllReduce(Exchange):
    """The `Exchange` of a bucket of dense gradients."""

    def __init__(self, call: CallPlan, bucket: Bucket, carrier: Carrier) -> None:
        self._call, self._bucket, self._carrier = call, bucket, carrier
        self._compressor = compression.for_bucket(bucket)
        self._has_leftover = self._compressor.wants_leftover and carrier.gives_leftover(bucket)

    def start(self, gradients: Gradients) -> Pending:
        flat = self._compressor.compress([cut(part.shard, gradients[part.index]) for part in self._bucket.parts])
        return self._carrier.start(self._bucket, flat, self._has_leftover)

    def finish(self, pending: Pending) -> ByShard:
        means = self._compressor.decompress(pending.outputs[0], pending.outputs[1] if self._has_leftover else None)
        return dict(zip(self._bucket.parts, means))

    def state(self) -> Mapping[str, tf.Variable]:
        return {f"residual/{self._call.number}/{key}": value for key, value in self._compressor.state().items()}


class ZeroMQCarrier:
    """Sends each large bucket as soon as the backward pass has made it, and the small ones together."""

    def __init__(self, peers: Peers, cpu: str) -> None:
        self._peers, self._cpu = peers, cpu

    def gives_leftover(self, bucket: Bucket) -> bool:
        shard = bucket.parts[0].shard
        fraction = shard.compression.wire_fraction(shard.variable.dtype, is_rows=False)
        nbytes = fraction * sum(part.shard.nbytes for part in bucket.parts)
        return self._peers.has_leaders or not takes_one_round(nbytes, self._peers.size)

    def start(self, bucket: Bucket, flat: tf.Tensor, with_leftover: bool) -> Pending:
        specs = [tf.TensorSpec(flat.shape, sum_dtype(np.dtype(flat.dtype.as_numpy_dtype)))] * (1 + with_leftover)
        send = functools.partial(self._peers.bucket_mean, bucket.label, with_leftover)
        return bridge.sent_early_if_large(Pending(send, [flat], specs), self._cpu)


class RowGather(Exchange):
    """An `Exchange` of sparse gradients: each replica gets the rows of all."""

    def __init__(self, call: CallPlan, parts: Sequence[GradientShard], peers: Peers) -> None:
        self._label, self._parts, self._peers = call.label, parts, peers

    def start(self, gradients: Gradients) -> Pending:
        inputs, specs = [], []
        for index, _, shard, *_ in self._parts:
            ids, values = tf.nest.flatten(gradients[index])
            dtype = shard.compression.wire_dtype(shard.variable.dtype, is_rows=True)
            inputs += [ids, tf.cast(values, dtype)]
            specs += row_specs(shard, sum_dtype(numpy_dtype(dtype)))
        return Pending(functools.partial(self._peers.row_means, self._parts, self._label), inputs, specs)

    def finish(self, pending: Pending) -> ByShard:
        pairs = zip(self._parts, pending.outputs[::2], pending.outputs[1::2])
        return {part: Rows(ids, tf.cast(values, part.shard.variable.dtype)) for part, ids, values in pairs}


class Alone(Exchange):
    """The `Exchange` of a single replica, whose gradients are their own means."""

    def __init__(self, parts: Sequence[GradientShard]) -> None:
        self._parts = parts

    def start(self, gradients: Gradients) -> Pending:
        return Pending(outputs=[cut(part.shard, gradients[part.index]) for part in self._parts])

    def finish(self, pending: Pending) -> ByShard:
        return dict(zip(self._parts, pending.outputs))
