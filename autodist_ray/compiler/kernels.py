"""Runs an op that one process runs for all replicas, by itself and outside any graph."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.compat import graphs, tf_internals
from autodist_ray.compat.tf_internals import FlatFunction
from autodist_ray.compiler import draws
from autodist_ray.compiler.ir import Node, Tensor

_MOST_ROWS_SKIPPED = 1 << 20
# In checkpoints of format 1, the bits above these may count calls, which tell nothing of the kernel.
_POSITIONS = 1 << 40


def run(node: Node, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    if not needs_own_kernel(node):
        return graphs.run_eagerly(node.op, node.definition, inputs, len(node.outputs))
    if node not in _kernels:
        # A copy, so that the kernel does not keep its own key alive.
        copy = dataclasses.replace(node)
        _kernels[node] = _Sampler(copy) if node.op == "Multinomial" else _own_kernel(copy, node.inputs)
    return _kernels[node](list(inputs))


def needs_own_kernel(node: Node) -> bool:
    """Eager ops with the same seeds share one kernel, and so one stream. In a graph, each op has its own."""
    return draws.is_seeded(node) and all(tensor.dtype not in (tf.resource, tf.variant) for tensor in node.inputs)


def _own_kernel(node: Node, inputs: Sequence[Tensor], beside: Callable[[], list[tf.Tensor]] = list) -> FlatFunction:
    """A function of one op. It also returns what `beside` traces."""

    def function(*given: tf.Tensor) -> list[tf.Tensor]:
        return [*graphs.create_op(node.op, given, node.op, node.definition.attr).outputs, *beside()]

    with tf.init_scope():
        return tf_internals.compiled(function, [tf.TensorSpec(None, tensor.dtype) for tensor in inputs])


class _Sampler:
    """A seeded `Multinomial`, whose last input is the counter of its slot.

    The kernel's own counter cannot be set. After a restore, a repeated step or a new seed, a new kernel is moved on to
    the slot's, by drawing samples that nobody uses.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._start_again()

    def __call__(self, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        logits, samples, counter = inputs
        wanted, outputs = int(counter.numpy()[0]) % _POSITIONS, None
        if wanted < self._position:
            self._start_again()
        while outputs is None:
            if self._position < wanted:
                rows = min(wanted - self._position, _MOST_ROWS_SKIPPED)
                self._sample(tf.zeros([rows, 1], logits.dtype), tf.constant(1))
            else:
                outputs = self._sample(logits, samples)
        return outputs

    def _start_again(self) -> None:
        self._kernel = _own_kernel(self._node, self._node.inputs[:2], _marker)
        self._position, self._first_marker = 0, -1

    def _sample(self, logits: tf.Tensor, samples: tf.Tensor) -> Sequence[tf.Tensor] | None:
        """None if TensorFlow has replaced the kernel, as it does when it clears its caches."""
        *outputs, marker = self._kernel([logits, samples])
        if int(marker) == self._first_marker:
            self._start_again()
            return None
        self._first_marker = int(marker) if self._first_marker < 0 else self._first_marker
        self._position += draws.blocks_sampled(len(logits), int(samples))
        return outputs


def _marker() -> list[tf.Tensor]:
    """A number that comes again only when its function's kernels are new."""
    bounds = {"minval": tf.constant(0, tf.int64), "maxval": tf.constant(1 << 62, tf.int64)}
    return [tf.raw_ops.RandomUniformInt(shape=tf.zeros([0], tf.int32), seed=1, seed2=1, **bounds)]


_kernels: weakref.WeakKeyDictionary[Node, FlatFunction] = weakref.WeakKeyDictionary()
