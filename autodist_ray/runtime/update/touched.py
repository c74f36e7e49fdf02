"""`sparse_updates`: Keras's own update of a table, run on the rows that have a gradient and on their state alone."""

from __future__ import annotations

from typing import Any, Callable

import keras
import tensorflow as tf

from autodist_ray.compat import keras_internals


class _Rows:
    """Some rows of a variable, which an optimizer can take for a variable."""

    def __init__(self, variable: tf.Variable, ids: tf.Tensor) -> None:
        self.dtype, self._variable, self._ids = variable.dtype, variable, ids
        self._values = variable.sparse_read(ids)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._values, dtype, name=name)

    def assign(self, values: tf.Tensor) -> None:
        self._values = tf.convert_to_tensor(values)

    def assign_add(self, values: tf.Tensor) -> None:
        self._values += values

    def assign_sub(self, values: tf.Tensor) -> None:
        self._values -= values

    def write_back(self) -> None:
        tf.raw_ops.ResourceScatterUpdate(resource=self._variable.handle, indices=self._ids, updates=self._values)


def update(
    optimizer: keras.Optimizer,
    update_step: Callable[[tf.Tensor, Any, tf.Tensor], object],
    table: tf.Variable,
    rate: tf.Tensor,
    ids: tf.Tensor,
    gradient: tf.Tensor,
) -> None:
    """`ids` are distinct. It includes their weight decay."""
    held = [_Rows(table, ids)]

    def hold(slot: tf.Variable) -> _Rows:
        held.append(_Rows(slot, ids))
        return held[-1]

    if keras_internals.decays(optimizer, table):
        held[0].assign_sub(tf.convert_to_tensor(held[0]) * tf.cast(optimizer.weight_decay, table.dtype) * rate)
    with keras_internals.with_slots(optimizer, table, hold):
        update_step(gradient, held[0], rate)
    for rows in held:
        rows.write_back()
