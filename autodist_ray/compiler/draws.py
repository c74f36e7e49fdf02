"""Runs stateful `tf.random` ops from a variable, which every replica shares and a checkpoint can hold.

Each op has a row of it: its key, and the two halves of its counter. They move as those in TensorFlow's own kernel do,
so a seeded op draws the same numbers.
"""

from __future__ import annotations

from typing import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Node, Tensor

NAME = "state_of_draws"
_SLOTS = 128
# TensorFlow sets this many counts aside for each number, and we this many numbers for a shuffle or a sample.
_COUNTS_A_NUMBER, _UNSIZED = 256, 1 << 32
_PHILOX = 1
_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomShuffle": "StatelessShuffle",
    "Multinomial": "StatelessMultinomial",
}
_RENAMED = {"T": "Tshape", "Tout": "dtype"}


class Draws:
    """The state of one model's steps. `seed` is for the ops that have none; None takes one from the system."""

    def __init__(self, seed: int | None) -> None:
        with tf.init_scope():
            self.state = tf.Variable(np.zeros((_SLOTS, 3), np.int64), trainable=False, name=NAME)
        self._random = np.random.default_rng(seed)
        self._slots: dict[Hashable, int] = {}

    @property
    def is_half_full(self) -> bool:
        return 2 * len(self._slots) > _SLOTS

    def slot(self, key: Hashable, node: Node) -> int:
        """The same `key` gives the same slot, so a step that is traced again goes on where it was."""
        if key not in self._slots:
            self._slots[key] = len(self._slots) % _SLOTS
            seeds = [node.definition.attr[name].i for name in ("seed", "seed2")]
            seeds = seeds if any(seeds) else self._random.integers(2**62, size=2).tolist()
            values = self.state.numpy()
            values[self._slots[key]] = seeds[0], 0, seeds[1]
            self.state.assign(values)
        return self._slots[key]


def is_draw(node: Node) -> bool:
    return node.op in _STATELESS


def made_stateless(
    node: Node, state: Tensor, slot: int, new: Callable[[tf.DType, tuple[int, ...]], Tensor]
) -> list[Node]:
    """The nodes that take the place of a draw."""
    has_shape = node.op not in ("RandomShuffle", "Multinomial")
    key, counter, seed, algorithm = new(tf.uint64, (1,)), new(tf.uint64, (2,)), new(tf.int64, (2,)), new(tf.int32, ())
    advance = Node(node.name, ir.NEXT_DRAW, [state, *node.inputs[:has_shape]], [key, counter, seed], number=slot)
    constant = Node(node.name, "Const", [], [algorithm])
    constant.definition.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(_PHILOX, tf.int32))
    constant.definition.attr["dtype"].type = tf.int32.as_datatype_enum
    first, *rest = node.inputs
    inputs = [first, *rest, seed] if node.op == "Multinomial" else [first, key, counter, algorithm, *rest]
    draw = Node(node.name, _STATELESS[node.op], inputs, node.outputs, origin=node.origin)
    for name, value in node.definition.attr.items():
        if name not in ("seed", "seed2"):
            draw.definition.attr[_RENAMED.get(name, name) if has_shape else name].CopyFrom(value)
    return [advance, constant, draw]


def next_draw(node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Emits a `NEXT_DRAW`."""
    handle, *shape = inputs
    row = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)[node.number]
    count = tf.reduce_prod(tf.cast(shape[0], tf.int64)) if shape else tf.constant(_UNSIZED, tf.int64)
    moved = tf.scatter_nd([[node.number, 1]], [count * _COUNTS_A_NUMBER], [_SLOTS, 3])
    tf.raw_ops.AssignAddVariableOp(resource=handle, value=moved)
    unsigned = tf.bitcast(row, tf.uint64)
    return [unsigned[:1], unsigned[1:], tf.stack([row[0], row[1] + row[2] * 1_000_003])]
