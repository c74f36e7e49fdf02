"""Updates of a table from the gradients of a few distinct rows. Each gives what Keras's own gives."""

from __future__ import annotations

import mmap
from typing import Callable

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.model.arrays import COPY_BYTES, adopt, static_bytes
from autodist_ray.runtime.update import fused

RowKernel = Callable[[tf.Variable, tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tf.Operation]
"""Takes the table, the rate, the row numbers, their gradients, and what counts as the squares of those."""
_OPS = tf.raw_ops


def kernel_for(optimizer: keras.Optimizer, dtype: tf.DType) -> RowKernel | None:
    """For one call of a stock SGD without momentum, Adagrad or Adam. With None, it needs the dense gradient."""
    if isinstance(optimizer, keras.optimizers.Adam):
        return _adam(optimizer) if fused.kernel_for(optimizer, dtype) and _decays_slowly(optimizer) else None
    return _descend if isinstance(optimizer, keras.optimizers.SGD) else _adagrad(optimizer)


def _descend(table: tf.Variable, rate: tf.Tensor, rows: tf.Tensor, gradient: tf.Tensor, squares: tf.Tensor) -> None:
    """Three times as fast as `scatter_sub` on a CPU."""
    table.scatter_update(tf.IndexedSlices(table.sparse_read(rows) - rate * gradient, rows))


def _adagrad(optimizer: keras.Optimizer) -> RowKernel:
    def update(table: tf.Variable, rate: tf.Tensor, rows: tf.Tensor, gradient: tf.Tensor, squares: tf.Tensor) -> None:
        sums = keras_internals.slot(optimizer, "sums", table)
        new_sums = sums.sparse_read(rows) + squares
        sums.scatter_update(tf.IndexedSlices(new_sums, rows))
        _descend(table, rate, rows, gradient / tf.sqrt(new_sums + optimizer.epsilon), squares)

    return update


def _decays_slowly(adam: keras.Optimizer) -> bool:
    return min(adam.beta_1, adam.beta_2) >= 0.5


def _adam(optimizer: keras.Optimizer) -> RowKernel:
    """Every row moves. The gradients are added to the moments, and then one op decays all rows and moves them.

    Its decay takes turns between the floats on either side of `beta_2`, so that the rounding does not add up.
    """
    spacing, step = 2.0**-24, tf.cast(optimizer.iterations, tf.float64)
    whole, fraction = divmod(optimizer.beta_2 / spacing, 1)
    decay = (whole + tf.floor((step + 1) * fraction) - tf.floor(step * fraction)) * spacing
    move = fused.adam_op(optimizer, tf.cast(decay, tf.float32))
    first, second = (tf.constant((1 - beta) / beta, tf.float32) for beta in (optimizer.beta_1, optimizer.beta_2))

    def update(
        table: tf.Variable, rate: tf.Tensor, rows: tf.Tensor, gradient: tf.Tensor, squares: tf.Tensor
    ) -> tf.Operation:
        for kind, added in (("momentum", gradient * first), ("velocity", squares * second)):
            moment = keras_internals.slot(optimizer, kind, table).handle
            before = _OPS.ResourceGather(resource=moment, indices=rows, dtype=tf.float32)
            _OPS.ResourceScatterUpdate(resource=moment, indices=rows, updates=before + added)
            # Or the op would copy a variable whose rows have been used.
            _OPS.DisableCopyOnRead(resource=moment)
        return move(table, rate, _zeros_like(table))

    return update


def _zeros_like(table: tf.Variable) -> tf.Tensor:
    """Pages that nobody writes to are all one page, so these take no memory and stay in the processor's cache."""
    nbytes = static_bytes(table)
    if "CPU" not in table.device or nbytes <= COPY_BYTES:
        return tf.zeros(table.shape)
    with tf.init_scope():
        return adopt(np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.float32).reshape(table.shape))
