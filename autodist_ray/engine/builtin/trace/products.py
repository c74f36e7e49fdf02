"""Finds the two matrices that a gradient is the product of, such as a Dense layer's inputs and output gradients."""

from __future__ import annotations

import math

import tensorflow as tf


def factors_of(gradient: object) -> tuple[tf.Tensor, tf.Tensor] | None:
    """`a` and `b`, if the gradient is `aᵀb` once all their axes but the last are folded into one."""
    return _of_tensor(gradient) if tf.is_symbolic_tensor(gradient) else None


def rows_of(gradient: object, batch_rows: int) -> int:
    """Of those factors, or 0. An axis that is left open is taken to be the batch's."""
    factors = factors_of(gradient)
    return math.prod(batch_rows if size is None else size for size in factors[0].shape[:-1]) if factors else 0


def _of_tensor(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
    op = gradient.op
    if gradient.dtype not in (tf.float32, tf.float64) or gradient.shape.rank != 2:
        return None
    while op.type == "Identity":
        op = op.inputs[0].op
    if op.type == "MatMul":
        is_product = op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    elif op.type == "Reshape" and op.inputs[0].op.type == "Sum":
        terms, axes = op.inputs[0].op.inputs
        op = terms.op
        is_product = op.type == "BatchMatMulV2" and op.get_attr("adj_x") and not op.get_attr("adj_y")
        is_product = is_product and _are_leading(axes, terms)
    else:
        return None
    if not is_product or None in (op.inputs[0].shape.rank, op.inputs[1].shape.rank):
        return None
    a, b = (tensor.shape.as_list() for tensor in op.inputs)
    fits = a[:-1] == b[:-1] and [a[-1], b[-1]] == gradient.shape.as_list() and gradient.shape.is_fully_defined()
    return (op.inputs[0], op.inputs[1]) if fits else None


def _are_leading(axes: tf.Tensor, terms: tf.Tensor) -> bool:
    """Whether a sum takes only axes that stack matrices."""
    known = tf.get_static_value(axes)
    if known is None or terms.shape.rank is None:
        return axes.op.type == "BroadcastGradientArgs"
    return all(0 <= axis < terms.shape.rank - 2 for axis in known.ravel())
