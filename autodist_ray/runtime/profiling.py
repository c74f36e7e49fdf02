"""Records what a replica is doing, moment by moment, while it is being profiled."""

from __future__ import annotations

import functools
import time
from typing import Callable, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.protocol.messages import Activity, Interval
from autodist_ray.runtime.sync import bridge

T = TypeVar("T")


class Timeline:
    """`lockstep` are the replicas that every step waits for, if it does."""

    def __init__(self, lockstep: Collectives | None) -> None:
        self._lockstep = lockstep
        self._marks: list[tuple[float, Activity]] = []

    def mark(self, activity: Activity) -> None:
        """From now on, the replica does this."""
        self._marks.append((time.time(), activity))

    def compute(self) -> None:
        self.mark(Activity.COMPUTE)

    def look_up(self) -> None:
        self.mark(Activity.COMMUNICATION)

    def meet(self) -> None:
        """Wait for the slowest replica here, so that waiting is not taken for communication."""
        if self._lockstep:
            self.mark(Activity.WAITING)
            self._lockstep.barrier().wait()
        self.mark(Activity.COMMUNICATION)

    def await_owners(self) -> None:
        """Out of lockstep, a late reply means that another replica is behind."""
        if not self._lockstep:
            self.mark(Activity.WAITING)

    def take(self) -> list[Interval]:
        """The activities since the last time."""
        marks, self._marks = self._marks, []
        ends = [*(start for start, _ in marks[1:]), time.time()]
        return [Interval(activity, start, end) for (start, activity), end in zip(marks, ends)]


class Marks(NamedTuple):
    """Tells a timeline from inside a traced step. An ordinary step has none, and gains no op."""

    timeline: Timeline | None = None

    def after(self, tensors: T, event: Callable[[Timeline], None]) -> T:
        """The same tensors, once all are computed and the event is recorded."""
        if self.timeline is None:
            return tensors
        with tf.control_dependencies([tensor for tensor in tf.nest.flatten(tensors) if tensor is not None]):
            done = bridge.call(functools.partial(_record, self.timeline, event), [], [tf.TensorSpec((), tf.bool)])
        with tf.control_dependencies(done):
            return tf.nest.map_structure(lambda tensor: tensor if tensor is None else tf.identity(tensor), tensors)


def _record(timeline: Timeline, event: Callable[[Timeline], None]) -> list[np.ndarray]:
    event(timeline)
    return [np.array(True)]
