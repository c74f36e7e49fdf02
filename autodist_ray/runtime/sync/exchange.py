"""The base class of every way in which replicas take the mean of their gradients."""

import abc
from typing import Dict, Mapping

import tensorflow as tf

from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import GradientShard
from autodist_ray.runtime.sync.gradients import Gradient, Gradients

ByShard = Dict[GradientShard, Gradient]


class Exchange(abc.ABC):
    """Carries some of one optimizer call's gradients. Its methods run while tracing, and add ops to the step.

    The step calls `start`, then `bridge.wait_together`, then `finish`. It may be traced many times.
    """

    @abc.abstractmethod
    def start(self, gradients: Gradients) -> Pending:
        """Send this exchange's part of the call's gradients."""

    @abc.abstractmethod
    def finish(self, pending: Pending) -> ByShard:
        """The means."""

    def state(self) -> Mapping[str, tf.Variable]:
        """What it carries from step to step, by key in a checkpoint. It starts as zeros."""
        return {}
