"""Carries gradients on TensorFlow's own collectives, which leave them on their device: RING anywhere, NCCL on GPUs."""

from __future__ import annotations

from typing import Callable

import tensorflow as tf

from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import Bucket, Way
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradients, Rows
from autodist_ray.runtime.sync.weights import StepWeights

# TensorFlow ties each instance key to one shape for good. So rows are padded to a power of two, with a key for each.
_POWERS = 32
_FIRST_ROW_KEY = 1 << 30


class TensorFlowCarrier:
    """Make one for each replica, under its device scope.

    Its collectives have no timeout: TensorFlow would start a thread for each call. The driver keeps the deadline.
    With no `weights`, the replicas' gradients are terms of one sum.
    """

    def __init__(self, size: int, weights: StepWeights | None, group_key: int, way: Way) -> None:
        self.size, self._weights, self._group_key, self._way = size, weights, group_key, way
        self._share: tf.Tensor | None = None
        self._inside = tf.Variable(0.0, trainable=False)
        # Orders this device's collectives. Shared between local devices, it would deadlock them.
        self._token = tf.Variable(0.0, trainable=False)
        self._free_key = _FIRST_ROW_KEY

    @property
    def is_waiting(self) -> bool:
        return bool(self._inside.numpy())

    @property
    def share(self) -> tf.Tensor:
        """This replica's fraction of the step that is being traced."""
        if self._weights is None:
            return tf.constant(1.0, tf.float64)
        if self._share is None or self._share.graph is not tf.compat.v1.get_default_graph():
            self._share = self._weights.traced_share()
        return self._share

    def gives_leftover(self, bucket: Bucket) -> bool:
        return False

    def start(self, bucket: Bucket, flat: tf.Tensor, with_leftover: bool) -> Pending:
        return Pending(outputs=[self.mean(flat, bucket.way, bucket.label)])

    def take_keys(self, count: int) -> int:
        """The first of so many instance keys. All replicas ask in the same order."""
        self._free_key += count
        return self._free_key - count

    def total(self, own: tf.Tensor, key: int) -> tf.Tensor:
        """For a step whose gradients are terms of one sum."""
        return tf.cast(self.mean(own, self._way, key), own.dtype)

    def mean(self, own: tf.Tensor, way: Way, key: int | tf.Tensor) -> tf.Tensor:
        wide = tf.float32 if own.dtype.size < 4 else own.dtype
        # TensorFlow would hand bfloat16 to NCCL as float32, which then reads past the buffer.
        sent = wide if way is Way.NCCL and own.dtype == tf.bfloat16 else own.dtype
        # Scaling first keeps a half-width sum from overflowing.
        term = tf.math.multiply_no_nan(tf.cast(own, wide), tf.cast(self.share, wide)) if self._weights else own
        term = tf.cast(term, sent)
        return tf.cast(self._run(tf.raw_ops.CollectiveReduceV2, term, way, key, merge_op="Add", final_op="Id"), wide)

    def gathered(self, own: tf.Tensor, way: Way, key: int | tf.Tensor) -> tf.Tensor:
        """Everyone's, of one shape, joined in the same order on all."""
        return self._run(tf.raw_ops.CollectiveGatherV2, own, way, key)

    def _run(
        self, op: Callable[..., tf.Tensor], own: tf.Tensor, way: Way, key: int | tf.Tensor, **more: str
    ) -> tf.Tensor:
        with tf.control_dependencies([own]):
            entered = self._inside.assign(1.0, read_value=False)
        with tf.control_dependencies([entered]):
            result = op(
                input=own,
                group_size=self.size,
                group_key=self._group_key,
                instance_key=key,
                ordering_token=[self._token.handle],
                communication_hint=way.name.lower(),
                **more,
            )
        with tf.control_dependencies([result]):
            self._inside.assign(0.0, read_value=False)
        return result


class RowsOnDevice(Exchange):
    """The `Exchange` of one table's rows: gather the row numbers, then all-reduce the rows that anyone touched.

    Summing gathered rows on each replica would not do. A GPU adds them in any order, and the copies would drift apart.
    Where repeated rows must be kept, each has a place of its own in the all-reduce.
    """

    def __init__(self, bucket: Bucket, carrier: TensorFlowCarrier, rank: int) -> None:
        self._rank = rank
        (self._part,), self._way, self._carrier = bucket.parts, bucket.way, carrier
        self._count_key, self._ids_key, self._rows_key = map(carrier.take_keys, (1, _POWERS, _POWERS))

    def start(self, gradients: Gradients) -> Pending:
        carrier, way, shard = self._carrier, self._way, self._part.shard
        ids, values = tf.nest.flatten(gradients[self._part.index])
        count = tf.size(ids, tf.int64) * tf.cast(carrier.share > 0, tf.int64)
        ids, values = ids[:count], values[:count]

        counts = carrier.gathered(count[None], way, self._count_key)
        power, length = _padded(tf.reduce_max(counts))
        everyone = carrier.gathered(tf.pad(ids, [[0, length - count]], constant_values=-1), way, self._ids_key + power)
        touched = tf.boolean_mask(tf.ensure_shape(everyone, [None]), everyone >= 0)
        if self._part.keeps_repeats:
            places = tf.reduce_sum(counts[: self._rank]) + tf.range(count)
        else:
            touched = tf.unique(touched).y
            places = tf.unique(tf.concat([touched, ids], 0)).idx[tf.size(touched) :]
        total = tf.size(touched, tf.int64)

        power, length = _padded(total)
        own = tf.math.unsorted_segment_sum(values, places, length)
        wire = shard.compression.wire_dtype(shard.variable.dtype, is_rows=True)
        means = carrier.mean(tf.cast(own, wire), way, self._rows_key + power)[:total]
        return Pending(outputs=[touched, tf.ensure_shape(tf.cast(means, values.dtype), [None, *shard.shape[1:]])])

    def finish(self, pending: Pending) -> ByShard:
        return {self._part: Rows(*pending.outputs)}


def _padded(count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The least power of two that holds `count`: its exponent, and itself."""
    lengths = tf.constant([1 << power for power in range(_POWERS)], tf.int64)
    power = tf.reduce_sum(tf.cast(lengths < count, tf.int64))
    return tf.cast(power, tf.int32), lengths[power]
