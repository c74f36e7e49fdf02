"""Makes `tf.distribute`'s mirrored strategies do nothing: one replica, on the default device, with no scope.

Keras and `tf.nn.compute_average_loss` divide by the replicas that they see, and the whole batch is ours to split.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Mapping, Sequence, TypeVar

import tensorflow as tf

from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compat.registry import private

T = TypeVar("T")
_Default: type = private("tensorflow.python.distribute.distribute_lib:_DefaultDistributionExtended")


class _OneDevice(_Default):
    worker_devices = parameter_devices = ("/job:localhost/replica:0/task:0/device:CPU:0",)

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy)
        # The script runs once, so it is the chief, whatever TF_CONFIG says.
        self._cluster_resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))

    def _scope(self, strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[tf.distribute.Strategy]:
        return contextlib.nullcontext(strategy)

    def _call_for_each_replica(
        self, function: Callable[..., T], args: Sequence[tf.Tensor], kwargs: Mapping[str, tf.Tensor]
    ) -> T:
        return function(*args, **kwargs)


def _standing_in(event: str, original: Handler) -> Handler:
    @functools.wraps(original)
    def initialise(strategy: tf.distribute.Strategy, *args: object, **kwargs: object) -> None:
        tf.distribute.Strategy.__init__(strategy, _OneDevice(strategy))

    return initialise


standing_in = PatchSet("strategies", _standing_in).applied
"""For the strategies that are made meanwhile, which stay so."""
