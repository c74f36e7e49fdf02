"""The interface of every way in which gradients leave a replica."""

from __future__ import annotations

from typing import Dict, Mapping, Protocol

import tensorflow as tf

from autodist_ray.engine.builtin.buckets import GradientShard
from autodist_ray.engine.builtin.sync.bridge import Pending
from autodist_ray.engine.builtin.sync.gradients import Gradient, Gradients
from autodist_ray.engine.builtin.update.controls import Controls

ByShard = Dict[GradientShard, Gradient]


class Exchange(Protocol):
    """Carries some of one optimizer call's gradients. Its methods run while tracing, and add ops to the step.

    The step calls `start`, then `bridge.wait_together`, then `finish`. It may be traced many times.
    """

    def start(self, gradients: Gradients, controls: Controls | None) -> Pending:
        """Send this exchange's part of the call's gradients. `controls` are given where optimizer copies need them."""

    def finish(self, pending: Pending) -> ByShard:
        """What came back: means from the other replicas, or new values from owners."""

    def state(self) -> Mapping[str, tf.Variable]:
        """What it carries from step to step, by key in a checkpoint. It starts as zeros."""
