"""Tells a profile what a step is doing. An ordinary step gets `Marks`, which adds no op."""

from __future__ import annotations

from typing import Callable, TypeVar

import numpy as np
import tensorflow as tf

from autodist_ray.engine.builtin.profiling import Timeline
from autodist_ray.engine.builtin.sync import bridge
from autodist_ray.engine.protocol import Activity

T = TypeVar("T")


class Marks:
    def communicating_after(self, tensors: T) -> T:
        return tensors

    def computing_after(self, tensors: T) -> T:
        return tensors

    def waiting_for_owners_after(self, tensors: T) -> T:
        return tensors

    def looking_up_after(self, tensors: T) -> T:
        return tensors


class TimelineMarks(Marks):
    """Each method returns the same tensors, once all are computed and the moment is recorded."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def communicating_after(self, tensors: T) -> T:
        return _after(tensors, self._timeline.meet)

    def computing_after(self, tensors: T) -> T:
        return _after(tensors, lambda: self._timeline.mark(Activity.COMPUTE))

    def waiting_for_owners_after(self, tensors: T) -> T:
        return _after(tensors, self._timeline.await_owners)

    def looking_up_after(self, tensors: T) -> T:
        return _after(tensors, lambda: self._timeline.mark(Activity.COMMUNICATION))


def _after(tensors: T, action: Callable[[], None]) -> T:
    def act() -> list[np.ndarray]:
        action()
        return [np.array(True)]

    with tf.control_dependencies([tensor for tensor in tf.nest.flatten(tensors) if tensor is not None]):
        done = bridge.call(act, [], [tf.TensorSpec((), tf.bool)])
    with tf.control_dependencies(done):
        return tf.nest.map_structure(lambda tensor: tensor if tensor is None else tf.identity(tensor), tensors)
