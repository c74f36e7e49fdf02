"""Finds the two matrices that a gradient is the product of, such as a Dense layer's inputs and output gradients."""

from __future__ import annotations

import math
from typing import Sequence

import tensorflow as tf


def factors_of(gradient: tf.Tensor | None, shape: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor] | None:
    """`a` and `b`, if the gradient of a variable of this shape is `aᵀb` once all their axes but the last are folded."""
    op = _product(gradient) if tf.is_symbolic_tensor(gradient) and len(shape) == 2 else None
    if op is None or None in (op.inputs[0].shape.rank, op.inputs[1].shape.rank):
        return None
    a, b = op.inputs
    has_widths = tf.TensorShape([a.shape[-1], b.shape[-1]]).is_compatible_with(shape)
    # A batched product may broadcast one factor over the other.
    are_alike = op.type == "MatMul" or a.shape.as_list()[:-1] == b.shape.as_list()[:-1]
    return (a, b) if has_widths and are_alike else None


def rows_of(gradient: tf.Tensor | None, shape: Sequence[int], batch_rows: int) -> int:
    """Of those factors, or 0. An axis that is left open is taken to be the batch's."""
    factors = factors_of(gradient, shape)
    return max(_rows(factor, width, batch_rows) for factor, width in zip(factors, shape)) if factors else 0


def _rows(factor: tf.Tensor, width: int, batch_rows: int) -> int:
    """Folding sequences into rows hides their length, which the tensor before it still shows."""
    sizes = [*factor.shape[:-1], width]
    if None in sizes and factor.op.type == "Reshape" and factor.op.inputs[0].shape.rank:
        source = factor.op.inputs[0].shape.as_list()
        sizes = sizes if None in source[1:] else source
    return math.prod(batch_rows if size is None else size for size in sizes) // max(width, 1)


def _product(gradient: tf.Tensor) -> tf.Operation | None:
    op = gradient.op
    if gradient.dtype not in (tf.float32, tf.float64):
        return None
    while op.type in ("Identity", "BroadcastTo"):
        op = op.inputs[0].op
    if op.type == "MatMul":
        return op if op.get_attr("transpose_a") and not op.get_attr("transpose_b") else None
    if op.type != "Reshape" or op.inputs[0].op.type != "Sum":
        return None
    terms, axes = op.inputs[0].op.inputs
    op = terms.op
    is_product = op.type == "BatchMatMulV2" and op.get_attr("adj_x") and not op.get_attr("adj_y")
    return op if is_product and _are_leading(axes, terms) else None


def _are_leading(axes: tf.Tensor, terms: tf.Tensor) -> bool:
    """Whether a sum takes only axes that stack matrices."""
    known = tf.get_static_value(axes)
    if known is None or terms.shape.rank is None:
        return axes.op.type == "BroadcastGradientArgs"
    return all(0 <= axis < terms.shape.rank - 2 for axis in known.ravel())
