"""Traces `all_reduce` and `all_gather` into a step.

Gradients are averaged over replicas afterwards, each by its share. So the gradient that comes back to a replica's input
is the average of all replicas' upstream gradients, divided by its share where the input counts in full.
"""

from __future__ import annotations

import functools
import itertools
from typing import Callable

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.trace.crossing import open_along
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.peers import Peers
from autodist_ray.runtime.sync.weights import StepWeights

# Below the labels of optimizer calls.
FIRST_LABEL = -2


class OverPeers:
    """The `Across` of one trace."""

    def __init__(self, peers: Peers, weights: StepWeights) -> None:
        self._peers, self._weights = peers, weights
        self._labels = itertools.count(FIRST_LABEL, -1)
        self._shares: dict[tf.Graph, tf.Tensor] = {}

    def _share(self) -> tf.Tensor:
        """This replica's fraction of the step's weight, in float64; 1 if it has none."""
        graph = tf.compat.v1.get_default_graph()
        if graph not in self._shares:
            share = self._weights.traced_share()
            self._shares[graph] = tf.where(share > 0, share, tf.ones_like(share))
        return self._shares[graph]

    def reduce(self, tensor: tf.Tensor, op: str) -> tf.Tensor:
        @tf.custom_gradient
        def reduced(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                mean = self.reduce(tf.convert_to_tensor(upstream), "mean")
                return mean if op == "mean" else mean / tf.cast(share, mean.dtype)

            return self._call(self._peers.mean if op == "mean" else self._peers.total, own), gradient

        share = self._share()
        return reduced(tensor)

    def gather(self, tensor: tf.Tensor, axis: int) -> tf.Tensor:
        specs = [tf.TensorSpec(open_along(tensor, axis), tensor.dtype), tf.TensorSpec((), tf.int32)]

        @tf.custom_gradient
        def gathered(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            joined, start = bridge.call(functools.partial(self._peers.join, next(self._labels), axis), [own], specs)

            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                mean = self.reduce(tf.convert_to_tensor(upstream), "mean")
                # An idle replica's rows may not be in it. Its gradient is dropped, so any will do.
                places = tf.minimum(start + tf.range(tf.shape(own)[axis]), tf.shape(mean)[axis] - 1)
                return tf.ensure_shape(tf.gather(mean, places, axis=axis), own.shape) / tf.cast(share, mean.dtype)

            return joined, gradient

        share = self._share()
        return gathered(tensor)

    def _call(self, function: Callable[[int, np.ndarray], np.ndarray], tensor: tf.Tensor) -> tf.Tensor:
        label = next(self._labels)
        return bridge.call(lambda own: [function(label, own)], [tensor], [tf.TensorSpec(tensor.shape, tensor.dtype)])[0]
