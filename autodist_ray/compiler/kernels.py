"""Runs an op that one process runs for all replicas, by itself and outside any graph."""

from __future__ import annotations

import weakref
from typing import Sequence

import tensorflow as tf

from autodist_ray.compat import graphs, tf_internals
from autodist_ray.compiler import draws
from autodist_ray.compiler.ir import Node

_MOST_ROWS_SKIPPED = 1 << 20
# In checkpoints of format 1, the bits above these may count calls, which tell nothing of the kernel.
_POSITIONS = 1 << 40


def run(node: Node, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    if not needs_own_kernel(node):
        return graphs.run_eagerly(node.op, node.definition, inputs, len(node.outputs))
    if node not in _kernels:
        _kernels[node] = _Sampler(node) if node.op == "Multinomial" else _OwnKernel(node, len(node.inputs))
    return _kernels[node](inputs)


def needs_own_kernel(node: Node) -> bool:
    """Eager ops with the same seeds share one kernel, and so one stream. In a graph, each op has its own."""
    return draws.is_seeded(node) and all(tensor.dtype not in (tf.resource, tf.variant) for tensor in node.inputs)


class _OwnKernel:
    """A function of one op, which takes the node's first `count` inputs."""

    def __init__(self, node: Node, count: int) -> None:
        op, attrs = node.op, node.definition.attr
        specs = [tf.TensorSpec(None, tensor.dtype) for tensor in node.inputs[:count]]
        with tf.init_scope():
            self._run = tf_internals.compiled(lambda *given: graphs.create_op(op, given, op, attrs).outputs, specs)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return self._run(list(inputs))


class _Sampler:
    """A seeded `Multinomial`, whose last input is the counter of its slot.

    The kernel's own counter cannot be set. After a restore, a repeated step or a new seed, a new kernel is moved on to
    the slot's, by drawing samples that nobody uses.
    """

    def __init__(self, node: Node) -> None:
        self._node = weakref.proxy(node)
        self._start_again()

    def __call__(self, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        logits, samples, counter = inputs
        wanted = int(counter.numpy()[0]) % _POSITIONS
        if wanted < self._position or self._seeding is not tf_internals.seeding():
            self._start_again()
        while self._position < wanted:
            self._sample(tf.zeros([min(wanted - self._position, _MOST_ROWS_SKIPPED), 1], logits.dtype), tf.constant(1))
        return self._sample(logits, samples)

    def _start_again(self) -> None:
        self._kernel, self._position, self._seeding = _OwnKernel(self._node, 2), 0, tf_internals.seeding()

    def _sample(self, logits: tf.Tensor, samples: tf.Tensor) -> Sequence[tf.Tensor]:
        outputs = self._kernel([logits, samples])
        self._position += draws.blocks_sampled(len(logits), int(samples))
        return outputs


_kernels: weakref.WeakKeyDictionary[Node, _OwnKernel | _Sampler] = weakref.WeakKeyDictionary()
