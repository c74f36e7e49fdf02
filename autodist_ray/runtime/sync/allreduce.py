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
from autodist_ray.runtime.sync.plan import CallPlan
from autodist_ray.runtime.sync.reach import Reach, Tensors, stacked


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

    def __init__(self, reach: Reach) -> None:
        self._reach = reach

    def gives_leftover(self, bucket: Bucket) -> bool:
        shard, peers = bucket.parts[0].shard, self._reach.peers
        fraction = shard.compression.wire_fraction(shard.variable.dtype, is_rows=False)
        nbytes = fraction * sum(part.shard.nbytes for part in bucket.parts)
        return peers.has_leaders or not takes_one_round(nbytes, peers.size)

    def start(self, bucket: Bucket, flat: tf.Tensor, with_leftover: bool) -> Pending:
        reach, wide = self._reach, sum_dtype(np.dtype(flat.dtype.as_numpy_dtype))
        specs = [tf.TensorSpec(flat.shape, wide)] * (1 + with_leftover)

        def between(terms: Tensors) -> Pending:
            send = functools.partial(reach.peers.bucket_mean, bucket.label, with_leftover)
            return bridge.sent_early_if_large(Pending(send, terms, specs), reach.cpu)

        return reach.start_sum(tf.cast(flat, wide) if reach.siblings else flat, between, lambda: bucket.label)


class RowGather(Exchange):
    """An `Exchange` of sparse gradients: each replica gets the rows of all."""

    def __init__(self, call: CallPlan, parts: Sequence[GradientShard], reach: Reach) -> None:
        self._label, self._parts, self._reach = call.label, parts, reach

    def start(self, gradients: Gradients) -> Pending:
        inputs, specs = [], []
        for index, _, shard, *_ in self._parts:
            ids, values = tf.nest.flatten(gradients[index])
            dtype = shard.compression.wire_dtype(shard.variable.dtype, is_rows=True)
            inputs += [ids, tf.cast(values, dtype)]
            specs += row_specs(shard, sum_dtype(numpy_dtype(dtype)))
        reach = self._reach
        if reach.siblings:
            inputs = [tf.cast(each, spec.dtype) for each, spec in zip(inputs, specs)]

        def between(rows: Tensors) -> Pending:
            return Pending(functools.partial(reach.peers.row_means, self._parts, self._label), rows, specs)

        return (
            reach.through_leader(inputs, specs, self._of_a_host, between, specs) if reach.siblings else between(inputs)
        )

    def _of_a_host(self, by_replica: Sequence[Tensors]) -> Tensors:
        """Rows that the optimizer would sum anyway cross the network once."""
        flat, crosses = stacked(by_replica), len(by_replica) < self._reach.size
        tables = zip(self._parts, map(Rows, flat[::2], flat[1::2]))
        return [
            each for part, rows in tables for each in (rows.merged() if crosses and not part.keeps_repeats else rows)
        ]

    def finish(self, pending: Pending) -> ByShard:
        pairs = zip(self._parts, pending.outputs[::2], pending.outputs[1::2])
        return {part: Rows(ids, tf.cast(values, part.shard.variable.dtype)) for part, ids, values in pairs}


class Alone(Exchange):
    """The `Exchange` of gradients that are their own means: a single replica's, or a sharded variable's slices."""

    def __init__(self, parts: Sequence[GradientShard]) -> None:
        self._parts = parts

    def start(self, gradients: Gradients) -> Pending:
        return Pending(outputs=[cut(part.shard, gradients[part.index]) for part in self._parts])

    def finish(self, pending: Pending) -> ByShard:
        return dict(zip(self._parts, pending.outputs))
