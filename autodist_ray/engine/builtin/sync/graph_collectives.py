"""The all-reduce that a traced step sees, and its ZeroMQ form."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Protocol, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives, Reduction, is_direct, sum_dtype
from autodist_ray.engine.builtin.sync import bridge


class Bucket(NamedTuple):
    flat: Any
    """A 1-D tensor of known length."""
    label: int
    """The same for this bucket on every replica and in every trace."""
    wants_leftover: bool = False


class Mean(NamedTuple):
    flat: Any
    leftover: Any = None
    """What the exchange itself lost to rounding, for this replica to send again."""


class Communicator(Protocol):
    def mean(self, buckets: Sequence[Bucket]) -> list[Mean]:
        """Trace the weighted mean over replicas. Buckets come in the order in which they become ready."""


class ZeroMQCommunicator:
    """Sends each large bucket as soon as the backward pass has made it, and the small ones together."""

    def __init__(self, group: Collectives, cpu: str) -> None:
        self._group, self._cpu = group, cpu

    def mean(self, buckets: Sequence[Bucket]) -> list[Mean]:
        return bridge.exchange_together([self.begin(buckets)])[0]

    def begin(self, buckets: Sequence[Bucket]) -> bridge.Round:
        """Trace the early sends. The round that is left gives the means."""
        group = self._group
        started: dict[int, Reduction] = {}
        labels = [bucket.label for bucket in buckets]

        def starter(index: int) -> Any:
            return lambda flat: started.__setitem__(index, group.start_mean(flat, labels[index]))

        sizes = [bridge.static_bytes(bucket.flat) for bucket in buckets]
        small = [i for i, size in enumerate(sizes) if size <= bridge.COPY_BYTES]
        for index, size in enumerate(sizes):
            if size > bridge.COPY_BYTES:
                bridge.hand_over(starter(index), [buckets[index].flat], self._cpu)
        lossy = [b.wants_leftover and not is_direct(size, group.size) for b, size in zip(buckets, sizes)]

        def start(*flats: np.ndarray) -> Callable[[], list[np.ndarray]]:
            for index, flat in zip(small, flats):
                starter(index)(flat)
            return finish

        def finish() -> list[np.ndarray]:
            reductions = [started.pop(index) for index in range(len(labels))]
            leftovers = [np.zeros(r.flat.size, np.float32) if want else None for r, want in zip(reductions, lossy)]
            return group.finish_means(reductions, leftovers) + [x for x in leftovers if x is not None]

        def read(outputs: Sequence[Any]) -> list[Mean]:
            leftovers = iter(outputs[len(buckets) :])
            return [Mean(flat, next(leftovers) if want else None) for flat, want in zip(outputs, lossy)]

        specs = [tf.TensorSpec(b.flat.shape, sum_dtype(np.dtype(b.flat.dtype.as_numpy_dtype))) for b in buckets]
        specs += [spec for spec, want in zip(specs, lossy) if want]
        return bridge.Round(start, [buckets[index].flat for index in small], specs, read)
