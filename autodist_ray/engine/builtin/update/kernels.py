"""Gives a stock optimizer faster updates. Each gives what Keras's gives on a dense gradient."""

from __future__ import annotations

import functools
from typing import ContextManager, Mapping

import keras
import tensorflow as tf

from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.update import fused


def sped_up(optimizer: keras.Optimizer, ids: Mapping[int, tf.Tensor]) -> ContextManager[None]:
    """For one call. `ids` has the distinct rows of each table whose gradient is only those."""
    of_keras = optimizer.update_step

    @functools.lru_cache(maxsize=None)
    def kernel_in(graph: tf.Graph, dtype: tf.DType) -> fused.Kernel | None:
        return fused.kernel_for(optimizer, dtype)

    def update_step(gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        own = keras_internals.raw(variable)
        rate, rows = tf.cast(learning_rate, own.dtype), ids.get(id(own))
        kernel = kernel_in(tf.compat.v1.get_default_graph(), own.dtype) if rows is None else None
        if kernel:
            kernel(own, rate, tf.cast(gradient, own.dtype))
        elif rows is None:
            of_keras(gradient, variable, learning_rate)
        elif isinstance(optimizer, keras.optimizers.SGD):
            _subtract_rows(own, rows, rate * gradient)
        elif isinstance(optimizer, keras.optimizers.Adagrad):
            _adagrad(optimizer, own, rows, rate, gradient)
        else:
            _adam(optimizer, own, rows, rate, gradient)

    return keras_internals.replaced(optimizer, "update_step", update_step)


def _subtract_rows(table: tf.Variable, rows: tf.Tensor, change: tf.Tensor) -> None:
    """Three times as fast as `scatter_sub` on a CPU."""
    table.scatter_update(tf.IndexedSlices(table.sparse_read(rows) - change, rows))


def _adagrad(
    optimizer: keras.Optimizer, table: tf.Variable, rows: tf.Tensor, rate: tf.Tensor, gradient: tf.Tensor
) -> None:
    sums = keras_internals.slot(optimizer, "sums", table)
    new_sums = sums.sparse_read(rows) + tf.square(gradient)
    sums.scatter_update(tf.IndexedSlices(new_sums, rows))
    _subtract_rows(table, rows, rate * gradient / tf.sqrt(new_sums + optimizer.epsilon))


def _adam(
    optimizer: keras.Optimizer, table: tf.Variable, rows: tf.Tensor, rate: tf.Tensor, gradient: tf.Tensor
) -> None:
    """Every row still moves. What is saved is the arithmetic on the gradient's zeros."""
    step, moments, corrections = tf.cast(optimizer.iterations + 1, table.dtype), [], []
    betas, terms = (optimizer.beta_1, optimizer.beta_2), (gradient, tf.square(gradient))
    for kind, beta, term in zip(("momentum", "velocity"), betas, terms):
        moment = keras_internals.slot(optimizer, kind, table)
        moments.append(tf.tensor_scatter_nd_add(moment * beta, rows[:, None], term * (1 - beta)))
        moment.assign(moments[-1], read_value=False)
        corrections.append(1 - tf.pow(tf.cast(beta, table.dtype), step))
    direction = moments[0] / (tf.sqrt(moments[1]) + optimizer.epsilon)
    fused.descend(table, rate * tf.sqrt(corrections[1]) / corrections[0], direction)
