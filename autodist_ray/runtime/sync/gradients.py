"""The two forms of a gradient in a graph, and how a tensor is cut into a variable's shards."""

from __future__ import annotations

from typing import NamedTuple, Optional, Sequence, Union

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from autodist_ray.strategy.plan import Shard


class Rows(NamedTuple):
    """A sparse gradient."""

    ids: tf.Tensor
    values: tf.Tensor

    def merged(self) -> Rows:
        """Each row once. Only repeats are added: on a CPU, adding a row costs three times as much as copying it."""
        ids, segments = tf.unique(self.ids)
        places = tf.range(tf.size(segments))
        firsts = tf.math.unsorted_segment_min(places, segments, tf.size(ids))
        repeats = tf.where(tf.not_equal(places, tf.gather(firsts, segments)))
        added = tf.gather(self.values, tf.reshape(repeats, [-1]))
        return Rows(ids, tf.tensor_scatter_nd_add(tf.gather(self.values, firsts), tf.gather(segments, repeats), added))

    def summed_by_key(self, keys_a_row: int) -> Rows:
        """For rows whose `ids` are keys: a sum for each key, under its row number."""
        keys, sums = self.merged()
        return Rows(keys // keys_a_row, sums)

    def dense(self, length: int) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(self.values, self.ids, length)

    def as_slices(self, shape: Sequence[int]) -> tf.IndexedSlices:
        return tf.IndexedSlices(self.values, self.ids, tf.constant(list(shape), self.ids.dtype))


Gradient = Union[tf.Tensor, Rows]
Gradients = Sequence[Optional[Gradient]]
"""Those of one optimizer call, in its order."""


def values_of(gradient: Gradient | None) -> tf.Tensor:
    return gradient.values if isinstance(gradient, Rows) else gradient


def with_values(gradient: Gradient | None, values: tf.Tensor) -> Gradient:
    return Rows(gradient.ids, values) if isinstance(gradient, Rows) else values


def row_specs(shard: Shard, dtype: npt.DTypeLike) -> list[tf.TensorSpec]:
    return [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *shard.shape[1:]], dtype)]


def cut(shard: Shard, tensor: tf.Tensor) -> tf.Tensor:
    return tf.gather(tensor, shard.indices, axis=shard.axis) if shard.runs else tensor


def join(pieces: Sequence[tuple[Shard, tf.Tensor]]) -> tf.Tensor:
    """The whole variable, from a value for each of its shards."""
    shard, first = pieces[0]
    if not shard.runs:
        return first
    joined = tf.concat([value for _, value in pieces], shard.axis)
    order = np.concatenate([each.indices for each, _ in pieces])
    return joined if np.all(order[1:] > order[:-1]) else tf.gather(joined, np.argsort(order), axis=shard.axis)
