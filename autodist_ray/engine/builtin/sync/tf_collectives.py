"""Carries buckets on TensorFlow's own collectives: RING anywhere, NCCL between GPUs."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.engine.builtin.plan import Bucket
from autodist_ray.engine.builtin.sync.across import Share
from autodist_ray.engine.builtin.sync.bridge import Pending

_GROUP_KEY = 1


class TensorFlowCarrier:
    """A `Carrier` that leaves gradients on their device. Make one for each replica, under its device scope."""

    def __init__(self, size: int, share: Share, timeout_s: float) -> None:
        self._size, self._share, self._timeout_s = size, share.variable, timeout_s
        self._inside = tf.Variable(0.0, trainable=False)
        # Orders this device's collectives. Shared between local devices, it would deadlock them.
        self._token = tf.Variable(0.0, trainable=False)

    @property
    def is_waiting(self) -> bool:
        return bool(self._inside.numpy())

    def gives_leftover(self, bucket: Bucket) -> bool:
        return False

    def start(self, buckets: Sequence[Bucket], flats: Sequence[tf.Tensor], leftovers: Sequence[bool]) -> Pending:
        with tf.control_dependencies([flats[0]]):
            entered = self._inside.assign(1.0, read_value=False)
        sums = []
        for bucket, flat in zip(buckets, flats):
            wide = tf.float32 if flat.dtype.size < 4 else flat.dtype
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
                communication_hint=bucket.transport.name.lower(),
                timeout_seconds=self._timeout_s,
            )
            sums.append(tf.cast(total, wide))
        with tf.control_dependencies(sums):
            self._inside.assign(0.0, read_value=False)
        return Pending(outputs=sums)
