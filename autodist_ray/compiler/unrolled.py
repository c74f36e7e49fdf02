"""Recognises, in a traced graph, rows that Python has taken one by one, and stacked again."""

from __future__ import annotations

from typing import Hashable, NamedTuple

import tensorflow as tf

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class Row(NamedTuple):
    """`whole[number]`, or with further indices, `whole[number, ..., 2]`."""

    op: tf.Operation
    number: int
    total: int | None
    key: Hashable
    """Equal for the same slice of any row of the same tensor."""

    def of_all(self) -> tf.Tensor:
        """That slice of every row."""
        masks = {name: self.op.get_attr(name) for name in _MASKS}
        masks.update(begin_mask=masks["begin_mask"] | 1, end_mask=masks["end_mask"] | 1)
        masks.update(shrink_axis_mask=masks["shrink_axis_mask"] & ~1)
        return tf.strided_slice(*self.op.inputs, **masks)


def row_taken(tensor: tf.Tensor) -> Row | None:
    if not tf.is_symbolic_tensor(tensor) or tensor.op.type != "StridedSlice":
        return None
    whole, *indices = tensor.op.inputs
    bounds, masks = list(map(tf.get_static_value, indices)), list(map(tensor.op.get_attr, _MASKS))
    is_first_taken = [mask & 1 for mask in masks] == [0, 0, 0, 0, 1]
    if not (is_first_taken and whole.shape.rank) or any(each is None for each in bounds):
        return None
    key = whole.ref(), *masks, *(tuple(each[1:].tolist()) for each in bounds)
    return Row(tensor.op, int(bounds[0][0]), whole.shape[0], key)


def restacked(op: tf.Operation) -> tf.Tensor | None:
    """The tensor whose rows the op stacks, all and in order."""
    if op.type != "Pack" or op.get_attr("axis") or row_taken(op.inputs[0]) is None:
        return None
    whole = op.inputs[0].op.inputs[0]
    for number, row in enumerate(map(row_taken, op.inputs)):
        is_plain = row and row.op.inputs[0] is whole and row.op.inputs[1].shape == [1]
        if not (row and is_plain and (row.number, row.total) == (number, len(op.inputs))):
            return None
    return whole
