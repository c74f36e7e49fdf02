"""The all-reduce on TensorFlow's own collectives: RING anywhere, NCCL between GPUs."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.engine.builtin.sync.graph_collectives import Bucket, Mean

_GROUP_KEY = 1


class TensorFlowCommunicator:
    """Gradients stay on their device. Make one for each replica, under its device scope."""

    def __init__(self, size: int, timeout_s: float) -> None:
        self._size, self._timeout_s = size, timeout_s
        self._share_now = 1 / size
        self._share = tf.Variable(self._share_now, dtype=tf.float64, trainable=False)
        self._inside = tf.Variable(0.0, trainable=False)
        # Orders this device's collectives. Shared between local devices, it would deadlock them.
        self._token = tf.Variable(0.0, trainable=False)

    @property
    def is_waiting(self) -> bool:
        return bool(self._inside.numpy())

    def set_share(self, share: float) -> None:
        """This replica's weight in the next means, as a fraction of all."""
        if share != self._share_now:
            self._share_now = share
            self._share.assign(share)

    def mean(self, buckets: Sequence[Bucket], implementation: str = "RING") -> list[Mean]:
        with tf.control_dependencies([buckets[0].flat]):
            entered = self._inside.assign(1.0, read_value=False)
        sums = []
        for bucket in buckets:
            dtype = bucket.flat.dtype
            wide = tf.float32 if dtype.size < 4 else dtype
            with tf.control_dependencies([entered]):
                # Scaling first keeps a half-width sum from overflowing.
                term = tf.cast(tf.cast(bucket.flat, wide) * tf.cast(self._share, wide), dtype)
            total = tf.raw_ops.CollectiveReduceV2(
                input=term,
                group_size=self._size,
                group_key=_GROUP_KEY,
                instance_key=bucket.label,
                ordering_token=[self._token.handle],
                merge_op="Add",
                final_op="Id",
                communication_hint=implementation.lower(),
                timeout_seconds=self._timeout_s,
            )
            sums.append(tf.cast(total, wide))
        with tf.control_dependencies(sums):
            self._inside.assign(0.0, read_value=False)
        return [Mean(total) for total in sums]
