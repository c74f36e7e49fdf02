"""Copies batches, which are made on the CPU, to a replica's device: the next one while a step runs."""

from __future__ import annotations

from concurrent import futures
from typing import Hashable

import tensorflow as tf

from autodist_ray.data.batch import Batch, BatchSource

# TensorFlow keeps these in the host's memory, whichever device uses them.
_STAY = (tf.string, tf.int32, tf.variant, tf.resource)


class Prefetch:
    """With no `device`, batches stay where they are."""

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._thread = futures.ThreadPoolExecutor(1, "autodist-prefetch")
        self._copies: dict[Hashable, futures.Future[tf.Tensor]] = {}

    def next(self, source: BatchSource, wrap_around: bool) -> Batch | None:
        batch = source.next(wrap_around)
        if batch is None or self._device is None:
            return batch
        self._copies = own = self._copying(batch)
        self._copies = self._copying(source.coming())
        source.begin()
        return batch._replace(flat=[own[x.ref()].result() if x.ref() in own else x for x in batch.flat])

    def _copying(self, batch: Batch | None) -> dict[Hashable, futures.Future[tf.Tensor]]:
        moved = [tensor for tensor in (batch.flat if batch else ()) if tensor.dtype not in _STAY]
        return {x.ref(): self._copies.get(x.ref()) or self._thread.submit(self._copy, x) for x in moved}

    def _copy(self, tensor: tf.Tensor) -> tf.Tensor:
        with tf.device(self._device):
            return tf.identity(tensor)
