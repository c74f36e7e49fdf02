"""The gradient of a `ShardedEmbedding`'s lookup, in which the rows of an id that repeats are summed.

Summing them in the graph would gather the whole batch's ids and rows on every replica. The parameter servers of such a
table sum what they get anyway. So where the sums go straight to an optimizer, the step gives it their terms instead.
"""

from __future__ import annotations

import dataclasses
from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.compiler.ir import Node, Tensor

MARK = "autodist_summed_rows"
"""The name of an op that takes the summed rows, their ids, the rows as they were, and theirs."""


def with_summed_gradient(table: tf.Tensor) -> tf.Tensor:
    @tf.custom_gradient
    def unchanged(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.IndexedSlices], tf.IndexedSlices]]:
        return tf.identity(values), _summed

    return unchanged(table)


def _summed(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """An id's first row gets the sum, and its others zeros. That keeps the shapes static, as XLA needs them."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient  # As when a SavedModel traces this function by itself.
    ids = tf.sort(gradient.indices)
    rows = tf.math.unsorted_segment_sum(gradient.values, tf.searchsorted(ids, gradient.indices), tf.size(ids))
    rows, ids, _, _ = tf.raw_ops.IdentityN(input=[rows, ids, gradient.values, gradient.indices], name=MARK)
    rows.set_shape(gradient.values.shape)
    return tf.IndexedSlices(rows, ids, gradient.dense_shape)


class Terms:
    """Follows the marked sums while a trace is read."""

    def __init__(self, new: Callable[[tf.DType, tuple[int | None, ...] | None], Tensor]) -> None:
        self._new = new
        self._unsummed: dict[Tensor, Tensor] = {}

    def mark(self, inputs: Sequence[Tensor]) -> None:
        self._unsummed.update(zip(inputs[:2], inputs[2:]))

    def beside(self, node: Node) -> list[Node]:
        """For a node that joins the gradients of a table's lookups: one that joins their terms."""
        if node.op != "ConcatV2" or not all(tensor in self._unsummed for tensor in node.inputs[:-1]):
            return []
        (joined,) = node.outputs
        self._unsummed[joined] = self._new(joined.dtype, joined.shape)
        inputs = [*map(self._unsummed.__getitem__, node.inputs[:-1]), node.inputs[-1]]
        return [dataclasses.replace(node, inputs=inputs, outputs=[self._unsummed[joined]])]

    def of(self, rows: Tensor, ids: Tensor) -> list[Tensor]:
        """For a sparse gradient of a `ShardedEmbedding`."""
        is_known = rows in self._unsummed and ids in self._unsummed
        return [self._unsummed[rows], self._unsummed[ids]] if is_known else [rows, ids]
