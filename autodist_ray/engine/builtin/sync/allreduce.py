"""The exchanges among replicas: dense gradients in buckets, and sparse ones as rows."""

from __future__ import annotations

import functools
from typing import Mapping, Protocol, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.means import sum_dtype
from autodist_ray.comm.schedule import takes_one_round
from autodist_ray.engine.builtin.plan import Bucket, CallPlan, GradientShard
from autodist_ray.engine.builtin.sync import bridge, compression
from autodist_ray.engine.builtin.sync.bridge import Pending
from autodist_ray.engine.builtin.sync.exchange import ByShard
from autodist_ray.engine.builtin.sync.gradients import Gradients, Rows, cut, row_specs
from autodist_ray.engine.builtin.sync.peers import Peers
from autodist_ray.engine.builtin.update.controls import Controls


class Carrier(Protocol):
    """Takes the weighted means of flat tensors."""

    def gives_leftover(self, bucket: Bucket) -> bool:
        """Whether it rounds this bucket's sums, and can say what that lost."""

    def start(self, buckets: Sequence[Bucket], flats: Sequence[tf.Tensor], leftovers: Sequence[bool]) -> Pending:
        """The outputs are each bucket's mean, then the leftovers that were asked for."""


class AllReduce:
    """An `Exchange` of dense gradients."""

    def __init__(self, call: CallPlan, buckets: Sequence[Bucket], carrier: Carrier) -> None:
        self._call, self._buckets, self._carrier = call, buckets, carrier
        self._compressors = [compression.for_bucket(bucket) for bucket in buckets]
        self._leftovers = [c.wants_leftover and carrier.gives_leftover(b) for c, b in zip(self._compressors, buckets)]

    def start(self, gradients: Gradients, controls: Controls | None) -> Pending:
        flats = [
            compressor.compress([cut(part.shard, gradients[part.index]) for part in bucket.parts])
            for bucket, compressor in zip(self._buckets, self._compressors)
        ]
        return self._carrier.start(self._buckets, flats, self._leftovers)

    def finish(self, pending: Pending) -> ByShard:
        leftovers = iter(pending.outputs[len(self._buckets) :])
        means: ByShard = {}
        for bucket, compressor, mean, has_leftover in zip(
            self._buckets, self._compressors, pending.outputs, self._leftovers
        ):
            means.update(zip(bucket.parts, compressor.decompress(mean, next(leftovers) if has_leftover else None)))
        return means

    def state(self) -> Mapping[str, tf.Variable]:
        prefix = f"residual/{self._call.number}"
        return {f"{prefix}/{key}": value for each in self._compressors for key, value in each.state().items()}


class ZeroMQCarrier:
    """Sends each large bucket as soon as the backward pass has made it, and the small ones together."""

    def __init__(self, peers: Peers, cpu: str) -> None:
        self._peers, self._cpu = peers, cpu

    def gives_leftover(self, bucket: Bucket) -> bool:
        shard = bucket.parts[0].shard
        fraction = shard.compression.wire_fraction(shard.variable.dtype, is_rows=False)
        nbytes = fraction * sum(part.shard.nbytes for part in bucket.parts)
        return not takes_one_round(nbytes, self._peers.size)

    def start(self, buckets: Sequence[Bucket], flats: Sequence[tf.Tensor], leftovers: Sequence[bool]) -> Pending:
        means = self._peers.bucket_means([bucket.label for bucket in buckets], leftovers)
        small = []
        for index, flat in enumerate(flats):
            if bridge.static_bytes(flat) > bridge.COPY_BYTES:
                bridge.hand_over(functools.partial(means.send, index), [flat], self._cpu)
            else:
                small.append(index)
        specs = [tf.TensorSpec(flat.shape, sum_dtype(np.dtype(flat.dtype.as_numpy_dtype))) for flat in flats]
        specs += [spec for spec, wanted in zip(specs, leftovers) if wanted]
        return Pending(functools.partial(means.send_last, small), [flats[index] for index in small], specs)


class RowGather:
    """An `Exchange` of sparse gradients: each replica gets the rows of all."""

    def __init__(self, call: CallPlan, parts: Sequence[GradientShard], peers: Peers) -> None:
        self._label, self._parts, self._peers = call.label, parts, peers

    def start(self, gradients: Gradients, controls: Controls | None) -> Pending:
        inputs, specs = [], []
        for index, _, shard, *_ in self._parts:
            ids, values = tf.nest.flatten(gradients[index])
            dtype = shard.compression.wire_dtype(shard.variable.dtype, is_rows=True)
            inputs += [ids, tf.cast(values, dtype)]
            specs += row_specs(shard, sum_dtype(numpy_dtype(dtype)))
        shards = [part.shard for part in self._parts]
        return Pending(functools.partial(self._peers.row_means, shards, self._label), inputs, specs)

    def finish(self, pending: Pending) -> ByShard:
        pairs = zip(self._parts, pending.outputs[::2], pending.outputs[1::2])
        return {part: Rows(ids, tf.cast(values, part.shard.variable.dtype)) for part, ids, values in pairs}

    def state(self) -> Mapping[str, tf.Variable]:
        return {}


class Alone:
    """The `Exchange` of a single replica, whose gradients are their own means."""

    def __init__(self, parts: Sequence[GradientShard]) -> None:
        self._parts = parts

    def start(self, gradients: Gradients, controls: Controls | None) -> Pending:
        return Pending(outputs=[cut(part.shard, gradients[part.index]) for part in self._parts])

    def finish(self, pending: Pending) -> ByShard:
        return dict(zip(self._parts, pending.outputs))

    def state(self) -> Mapping[str, tf.Variable]:
        return {}
