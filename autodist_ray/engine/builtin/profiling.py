"""Records what a replica is doing, moment by moment, while it is being profiled."""

from __future__ import annotations

import time
from typing import Any, Callable

import tensorflow as tf

from autodist_ray.engine.builtin.sync import bridge
from autodist_ray.engine.protocol import ACTIVITIES

INPUT, COMPUTE, COMMUNICATION, WAITING = ACTIVITIES


class Timeline:
    def __init__(self) -> None:
        self._marks: list[tuple[float, str]] = []

    def mark(self, activity: str) -> None:
        """From now on, the replica does this."""
        self._marks.append((time.time(), activity))

    def take(self) -> list[tuple[str, float, float]]:
        """The activities since the last time, each with its start and end."""
        self.mark("")
        marks, self._marks = self._marks, []
        return [(activity, start, end) for (start, activity), (end, _) in zip(marks, marks[1:])]

    @staticmethod
    def after(tensors: Any, action: Callable[[], None]) -> Any:
        """The same tensors, once all are computed and `action` has run."""

        def act() -> list[Any]:
            action()
            return [True]

        with tf.control_dependencies([tensor for tensor in tf.nest.flatten(tensors) if tensor is not None]):
            done = bridge.exchange(act, [], [tf.TensorSpec((), tf.bool)])
        with tf.control_dependencies(done):
            return tf.nest.map_structure(lambda tensor: tensor if tensor is None else tf.identity(tensor), tensors)
