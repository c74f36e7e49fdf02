"""Carries buckets on TensorFlow's own collectives: RING anywhere, NCCL between GPUs."""

from __future__ import annotations

import tensorflow as tf

from autodist_ray.engine.builtin.buckets import Bucket
from autodist_ray.engine.builtin.sync.bridge import Pending
from autodist_ray.engine.builtin.sync.weights import StepWeights

_GROUP_KEY = 1


class TensorFlowCarrier:
    """A `Carrier` that leaves gradients on their device. Make one for each replica, under its device scope."""

    def __init__(self, size: int, weights: StepWeights, timeout_s: float) -> None:
        self._size, self._weights, self._timeout_s = size, weights, timeout_s
        self._share: tf.Tensor | None = None
        self._inside = tf.Variable(0.0, trainable=False)
        # Orders this device's collectives. Shared between local devices, it would deadlock them.
        self._token = tf.Variable(0.0, trainable=False)

    @property
    def is_waiting(self) -> bool:
        return bool(self._inside.numpy())

    def gives_leftover(self, bucket: Bucket) -> bool:
        return False

    def start(self, bucket: Bucket, flat: tf.Tensor, with_leftover: bool) -> Pending:
        graph, wide = tf.compat.v1.get_default_graph(), tf.float32 if flat.dtype.size < 4 else flat.dtype
        if self._share is None or self._share.graph is not graph:
            self._share = self._weights.traced_share()
        with tf.control_dependencies([flat, self._share]):
            entered = self._inside.assign(1.0, read_value=False)
        with tf.control_dependencies([entered]):
            # Scaling first keeps a half-width sum from overflowing.
            term = tf.cast(tf.cast(flat, wide) * tf.cast(self._share, wide), flat.dtype)
        total = tf.raw_ops.CollectiveReduceV2(
            input=term,
            group_size=self._size,
            group_key=_GROUP_KEY,
            instance_key=bucket.label,
            ordering_token=[self._token.handle],
            merge_op="Add",
            final_op="Id",
            communication_hint=bucket.way.name.lower(),
            timeout_seconds=self._timeout_s,
        )
        with tf.control_dependencies([total]):
            self._inside.assign(0.0, read_value=False)
        return Pending(outputs=[tf.cast(total, wide)])
