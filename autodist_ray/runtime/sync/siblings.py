"""Passes tensors between the replicas of one host, inside their steps and with no Python.

A host's first replica is its *leader*. Each other replica has a TensorFlow queue to the leader, and one back. A queue
hands on a tensor's memory as it is, takes any shape, works inside loops and branches, and can be closed to end a wait.
"""

from __future__ import annotations

import threading
import uuid
from typing import Sequence

import tensorflow as tf

from autodist_ray.comm.tcp import Endpoint


class Siblings:
    """What the replicas with those `ranks` share. They must pass tensors in the same order."""

    def __init__(self, ranks: Sequence[int], cpu: str, leader: Endpoint) -> None:
        self.ranks, self.leader = ranks, leader
        self.in_step = dict.fromkeys(ranks, False)
        self._cpu, self._lock, self._is_closed = cpu, threading.Lock(), False
        self._queues: dict[tuple[int, int, tuple[tf.DType, ...]], tf.Tensor] = {}

    def send(self, sender: int, receiver: int, tensors: Sequence[tf.Tensor]) -> None:
        """Trace it. It never waits."""
        with tf.device(self._cpu):
            queue = self._queue(sender, receiver, tuple(tensor.dtype for tensor in tensors))
            tf.raw_ops.QueueEnqueueV2(handle=queue, components=list(tensors))

    def receive(self, sender: int, receiver: int, specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
        dtypes = tuple(spec.dtype for spec in specs)
        with tf.device(self._cpu):
            tensors = tf.raw_ops.QueueDequeueV2(handle=self._queue(sender, receiver, dtypes), component_types=dtypes)
        for tensor, spec in zip(tensors, specs):
            tensor.set_shape(spec.shape)
        return tensors

    def waiting_for(self, rank: int) -> str | None:
        """A wait at a queue cannot be seen, but a step cannot end before all have begun it, nor before the leader's."""
        if not self.in_step[rank]:
            return None
        late = [other for other, is_in_step in self.in_step.items() if not is_in_step]
        return f"rank {late[0]}, on its own host" if late else self.leader.waiting_for

    def close(self) -> None:
        """From any thread. Every wait, now or later, then fails."""
        with self._lock:
            self._is_closed = True
            for queue in self._queues.values():
                tf.raw_ops.QueueCloseV2(handle=queue, cancel_pending_enqueues=True)

    def _queue(self, sender: int, receiver: int, dtypes: tuple[tf.DType, ...]) -> tf.Tensor:
        with self._lock, tf.init_scope():
            if (sender, receiver, dtypes) not in self._queues:
                queue = tf.raw_ops.FIFOQueueV2(component_types=dtypes, shared_name=uuid.uuid4().hex)
                self._queues[sender, receiver, dtypes] = queue
                if self._is_closed:
                    tf.raw_ops.QueueCloseV2(handle=queue)
            return self._queues[sender, receiver, dtypes]
