"""Runs stateful `tf.random` ops from a variable, which every replica shares and a checkpoint can hold.

TensorFlow keeps a random op's state in its kernel: a Philox key, and a counter that each call moves on. Here each op
has a *slot*, which is a row of the variable with that key and the two halves of that counter. The op becomes its
stateless twin, and the counter moves as the kernel's does, so a seeded op gives TensorFlow's own numbers.

A seeded op with no such twin runs once for all replicas, on a real kernel: see `kernels.py`.
"""

from __future__ import annotations

from typing import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat import tf_internals
from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Graph, Node, Tensor

NAME = "state_of_draws"
_FIRST_SLOTS = 128
# TensorFlow sets this many counts aside for each number of a draw, and Philox gives so many words at each count.
_COUNTS_A_NUMBER, _WORDS_A_COUNT = 256, 4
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
    """The random state of one model's or function's steps. `seed` is for the ops that have none, or None for any.

    A step of one replica's own code gives its `rank`. Rank 0 has the streams of one process, and the others their own.
    """

    def __init__(self, seed: int | None, rank: int = 0) -> None:
        with tf.init_scope():
            self.state = tf.Variable(np.zeros((_FIRST_SLOTS, 3), np.int64), False, name=NAME, shape=[None, 3])
        self._random, self._rank = np.random.default_rng([seed or 0, rank] if rank else seed), rank
        self._slots: dict[Hashable, int] = {}
        self._seeded: list[int] = []
        self._first_slots: dict[Hashable, int] = {}
        """Of each seeded op, in the first trace that had it."""
        self._seeding = tf_internals.seeding()

    def slot(self, op: Hashable, trace: Hashable, node: Node) -> int:
        """Each of TensorFlow's traces has kernels of its own, so a seeded op starts its stream again in each."""
        if self._rank and is_seeded(node):
            # In the node itself, since a `Multinomial` runs on its own kernel.
            node.definition.attr["seed2"].i ^= self._rank << 32
        seeds = _seeds_of(node)
        key = (op, trace) if any(seeds) else op
        if key not in self._slots:
            slot = self._slots[key] = len(self._slots)
            first = self._first_slots.setdefault((op, seeds), slot)
            self._seeded += [slot] * any(seeds)
            self._fill(slot, first, seeds if any(seeds) else self._random.integers(2**62, size=2).tolist())
        return self._slots[key]

    def follow_seeding(self) -> None:
        """Call it before steps. Whenever the script sets a seed, TensorFlow starts every seeded op's stream again."""
        if self._seeding is not tf_internals.seeding():
            self._seeding = tf_internals.seeding()
            if self._seeded:
                values = self.state.numpy()
                values[self._seeded, 1] = 0
                self.state.assign(values)

    def _fill(self, slot: int, first: int, seeds: Sequence[int]) -> None:
        values = self.state.numpy()
        values = np.pad(values, [(0, max(slot + 1 - len(values), 0)), (0, 0)])
        # A checkpoint may have filled it already.
        if not values[slot].any():
            # The first slot's key may since have been made rank 0's, or moved to a stream of this replica's own.
            values[slot] = (seeds[0], 0, seeds[1]) if first == slot else (values[first, 0], 0, values[first, 2])
            self.state.assign(values)


def migrated(state: np.ndarray) -> np.ndarray:
    """A saved state as slots. In checkpoints of format 1, a step of the user's own may have one key and one counter."""
    if state.ndim == 2:
        return state
    slots = np.zeros((_FIRST_SLOTS, 3), np.int64)
    slots[:, 0], slots[:, 2] = state[0], state[1] + np.arange(_FIRST_SLOTS)
    return slots


def is_draw(node: Node) -> bool:
    return node.op in _STATELESS


def is_seeded(node: Node) -> bool:
    return any(_seeds_of(node))


def has_seeded_draws(graph: Graph) -> bool:
    return any(is_seeded(node) for node in graph.walk() if node.op == ir.NEXT_DRAW or node.runs_once)


def _seeds_of(node: Node) -> tuple[int, ...]:
    attrs = node.definition.attr
    return tuple(attrs[name].i if name in attrs else 0 for name in ("seed", "seed2"))


def in_place_of(
    node: Node, state: Tensor, slot: int, new: Callable[[tf.DType, tuple[int | None, ...]], Tensor]
) -> list[Node]:
    """The nodes that take the place of a stateful op."""
    key, counter, seed = new(tf.uint64, (1,)), new(tf.uint64, (2,)), new(tf.int64, (2,))
    first, *rest = node.inputs
    takes_shape = node.op not in ("RandomShuffle", "Multinomial")
    nodes = [] if takes_shape else [_shape_of(node, first, new)]
    sizes = [first] if takes_shape else [*nodes[0].outputs, *rest]
    nodes.append(Node(node.name, ir.NEXT_DRAW, [state, *sizes], [key, counter, seed], node.definition, number=slot))
    if node.op == "Multinomial" and is_seeded(node):
        # Its twin scrambles the seed, and its numbers depend on how the kernel shares the rows among threads.
        node.inputs, node.runs_once = [*node.inputs, counter], True
        return [*nodes, node]
    algorithm = ir.constant(node.name, new(tf.int32, ()), _PHILOX)
    inputs = [first, *rest, seed] if node.op == "Multinomial" else [first, key, counter, *algorithm.outputs, *rest]
    draw = Node(node.name, _STATELESS[node.op], inputs, node.outputs, origin=node.origin)
    for name, value in node.definition.attr.items():
        if name not in ("seed", "seed2"):
            draw.definition.attr[_RENAMED.get(name, name) if takes_shape else name].CopyFrom(value)
    return [*nodes, algorithm, draw]


def _shape_of(node: Node, tensor: Tensor, new: Callable[[tf.DType, tuple[int | None, ...]], Tensor]) -> Node:
    shape = Node(node.name, "Shape", [tensor], [new(tf.int32, (None if tensor.shape is None else len(tensor.shape),))])
    shape.definition.attr["T"].type = tensor.dtype.as_datatype_enum
    shape.definition.attr["out_type"].type = tf.int32.as_datatype_enum
    return shape


def next_draw(node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Emits a `NEXT_DRAW`."""
    handle, *sizes = inputs
    state = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
    if node.number >= _FIRST_SLOTS:
        # A checkpoint that was written before this op was traced has no row for it.
        state = tf.pad(state, [[0, tf.maximum(node.number + 1 - tf.shape(state)[0], 0)], [0, 0]])
    counts = _counts_used(node.definition.op, *(tf.cast(each, tf.int64) for each in sizes))
    moved = tf.tensor_scatter_nd_add(state, [[node.number, 1]], [counts])
    tf.raw_ops.AssignVariableOp(resource=handle, value=moved)
    row = tf.ensure_shape(state[node.number], [3])
    unsigned = tf.bitcast(row, tf.uint64)
    return [unsigned[:1], unsigned[1:], tf.stack([row[0], row[1] + row[2] * 1_000_003])]


def _counts_used(op: str, shape: tf.Tensor, samples: tf.Tensor | None = None) -> tf.Tensor:
    """How far one call moves the counter."""
    if op == "Multinomial":
        return blocks_sampled(shape[0], samples)
    if op == "RandomShuffle":
        swaps = tf.where(tf.reduce_prod(shape) > 1, tf.reduce_prod(shape[:1]) - 1, 0)
        return (swaps + _WORDS_A_COUNT - 1) // _WORDS_A_COUNT
    return tf.reduce_prod(shape) * _COUNTS_A_NUMBER


def blocks_sampled(rows: int | tf.Tensor, samples: int | tf.Tensor) -> int | tf.Tensor:
    """`Multinomial` sets numbers aside for each row in blocks of four samples. Its slot counts those blocks."""
    return rows * ((samples + 3) // 4)
