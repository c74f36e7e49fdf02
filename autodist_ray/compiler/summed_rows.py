"""The gradient of a `ShardedEmbedding`'s lookup, in which the rows of an id that repeats are summed.

Summing them in the graph would gather the whole batch's ids and rows on every replica. The parameter servers of such a
table sum what they get anyway. So where the sums go straight to an optimizer, the step gives it their terms instead.

A table may be looked up several times in a step. The optimizer then gets a sum for each lookup of an id, and may square
or clip each by itself. So those terms travel under *keys*, `id * KEYS_A_ROW + lookup`. They are summed by key on their
way, and the keys become ids again just before the optimizer.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.compiler.ir import Node, Tensor, constant
from autodist_ray.errors import UnsupportedError

MARK = "autodist_summed_rows"
"""The name of an op that takes the summed rows and ids, the unsummed rows and ids, and those ids times `KEYS_A_ROW`."""
KEYS_A_ROW = 1 << 16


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
    first_keys = tf.cast(gradient.indices, tf.int64) * KEYS_A_ROW
    rows, ids, *_ = tf.raw_ops.IdentityN(input=[rows, ids, gradient.values, gradient.indices, first_keys], name=MARK)
    rows.set_shape(gradient.values.shape)
    return tf.IndexedSlices(rows, ids, gradient.dense_shape)


class Terms:
    """Follows the marked sums while a trace is read."""

    def __init__(self, new: Callable[[tf.DType, tuple[int | None, ...] | None], Tensor]) -> None:
        self._new = new
        self._lookups = 0
        self._unsummed: dict[Tensor, Tensor] = {}
        """Maps the summed rows to the unsummed rows, and the summed ids to the unsummed ids."""
        self._keys: dict[Tensor, Tensor] = {}
        """Maps the summed ids to the keys of the unsummed rows."""
        self._joined: set[Tensor] = set()
        """The rows and ids that are of several lookups."""

    def mark(self, name: str, inputs: Sequence[Tensor]) -> list[Node]:
        """Takes the inputs of a marked op. Returns the nodes that make the keys of the unsummed rows."""
        rows, ids, term_rows, term_ids, first_keys = inputs
        if self._lookups == KEYS_A_ROW:
            raise UnsupportedError(f"A step may call ShardedEmbedding layers at most {KEYS_A_ROW:,} times.")
        lookup = constant(name, self._new(tf.int64, ()), self._lookups)
        keys = Node(name, "AddV2", [first_keys, *lookup.outputs], [self._new(tf.int64, first_keys.shape)])
        keys.definition.attr["T"].type = tf.int64.as_datatype_enum
        self._lookups += 1
        self._unsummed.update({rows: term_rows, ids: term_ids})
        self._keys[ids] = keys.outputs[0]
        return [lookup, keys]

    def beside(self, node: Node) -> list[Node]:
        """For a node that joins the gradients of a table's lookups: those that join their terms, and their keys."""
        if node.op != "ConcatV2" or not all(tensor in self._unsummed for tensor in node.inputs[:-1]):
            return []
        self._joined.update(node.outputs)
        has_keys = all(tensor in self._keys for tensor in node.inputs[:-1])
        return [self._join(node, self._unsummed), *([self._join(node, self._keys)] if has_keys else [])]

    def of(self, rows: Tensor, ids: Tensor, keeps_lookups_apart: bool) -> tuple[list[Tensor], int]:
        """The rows and ids that the step hands on for a `ShardedEmbedding`'s gradient, and how many keys a row has.

        A gradient that is not a marked sum is handed on unchanged, with 0 keys.
        """
        if rows not in self._unsummed or ids not in self._keys:
            return [rows, ids], 0
        if keeps_lookups_apart and ids in self._joined:
            return [self._unsummed[rows], self._keys[ids]], KEYS_A_ROW
        return [self._unsummed[rows], self._unsummed[ids]], 1

    def _join(self, node: Node, counterparts: dict[Tensor, Tensor]) -> Node:
        """Copies a `ConcatV2` to join the counterparts of the pieces, and adds the result to `counterparts`."""
        *pieces, axis = node.inputs
        (joined,) = node.outputs
        inputs = [counterparts[piece] for piece in pieces]
        counterparts[joined] = self._new(inputs[0].dtype, joined.shape)
        definition = copy.deepcopy(node.definition)
        definition.attr["T"].type = inputs[0].dtype.as_datatype_enum
        return dataclasses.replace(node, inputs=[*inputs, axis], outputs=[counterparts[joined]], definition=definition)
