"""Ops that make tensors from shapes. Where one axis is as long as the batch, each replica makes its own slice."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, Layout, OwnRows, Rows
from autodist_ray.compiler.partition.sizes import product, quotient
from autodist_ray.compiler.rules.registry import Choice, Signature, Site, rule, signature

# TensorFlow's numbers for Philox, and for its own choice, which is Philox unless XLA compiles the op.
_PHILOX = ([1], [3])


@signature("Fill")
def _fill(site: Site) -> Signature:
    labels = range(len(site.sizes(0)))
    return Signature([], [labels], shapes={0: labels}, creates=True)


@signature(
    "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2 StatelessRandomUniformIntV2 Empty"
)
def _draw_dims(site: Site) -> Signature:
    return Signature([], [[None] * len(site.sizes(0))], dims=[site.sizes(0)])


@rule("StatelessRandomUniformV2 StatelessRandomNormalV2")
def _draw(site: Site) -> Choice | None:
    """A replica's slice of one draw, bit for bit: Philox gives a few numbers at each count, so it can be skipped to."""
    dims, dtype = site.sizes(0), site.node.outputs[0].dtype
    blocks = ((base, quotient(dims[0], base.total)) for base in site.context.bases if dims)
    layout = next((Layout.of(base, 1, block) for base, block in blocks if block), None)
    if layout is None or site.ints(3) not in _PHILOX or site.context.is_compiled:
        return None
    rows, group = Rows(0, layout), 2 if dtype is tf.float64 else 4

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        width = tf.cast(scope.size(product(dims[1:])), tf.int64)
        start, count = (tf.cast(each, tf.int64) * width for each in (scope.start(layout), scope.extent(layout)))
        dropped = start % group
        length = tf.cast([dropped + count], inputs[0].dtype)
        (drawn,) = scope.op(site.node, [length, inputs[1], _skipped(inputs[2], start // group), inputs[3]])
        return [tf.reshape(drawn[dropped:], scope.local_shape(dims, rows))]

    return Choice([REPLICATED] * 4, [rows], emit, [dims])


def _skipped(counter: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """The counter has 128 bits."""
    signed = tf.bitcast(counter, tf.int64)
    low = signed[0] + counts
    return tf.bitcast(tf.stack([low, signed[1] + tf.cast((signed[0] < 0) & (low >= 0), tf.int64)]), tf.uint64)


@signature("Range")
def _range_dims(site: Site) -> Signature | None:
    return Signature([], [[None]], dims=[site.sizes(1)]) if (site.sizes(0), site.sizes(2)) == ([0], [1]) else None


@rule("Range")
def _range(site: Site) -> Choice | None:
    """The numbers of the batch's rows."""
    base = next((base for base in site.context.bases if [base.total] == site.sizes(1)), None)
    if base is None or _range_dims(site) is None:
        return None
    layout, dtype = Layout.of(base), site.node.outputs[0].dtype
    emit = lambda scope, _: [tf.cast(tf.range(scope.extent(layout)) + scope.start(layout), dtype)]
    return Choice([REPLICATED] * 3, [Rows(0, layout)], emit, [site.sizes(1)], OwnRows(layout))
