"""Faster forms of the updates of plain SGD, Adagrad and Adam. Each gives what Keras's gives on a dense gradient."""

from __future__ import annotations

from typing import ContextManager, Mapping

import keras
import tensorflow as tf

from autodist_ray.engine.builtin.compat import keras_internals


def taking_rows(optimizer: keras.Optimizer, ids: Mapping[int, tf.Tensor]) -> ContextManager[None]:
    """Have the optimizer use them. `ids` has the distinct rows of each table whose gradient is only those."""
    whole, is_sgd = optimizer.update_step, isinstance(optimizer, keras.optimizers.SGD)

    def update_step(gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        own = keras_internals.raw(variable)
        rate, rows = tf.cast(learning_rate, own.dtype), ids.get(id(own))
        if rows is None and is_sgd:
            _descend(own, rate, gradient)
        elif rows is None:
            whole(gradient, variable, learning_rate)
        elif is_sgd:
            _subtract_rows(own, rows, rate * gradient)
        elif isinstance(optimizer, keras.optimizers.Adagrad):
            _adagrad(optimizer, own, rows, rate, gradient)
        else:
            _adam(optimizer, own, rows, rate, gradient)

    return keras_internals.replaced(optimizer, "update_step", update_step)


def _descend(variable: tf.Variable, rate: tf.Tensor, direction: tf.Tensor) -> None:
    if variable.dtype in (tf.float32, tf.float64):  # One pass over the variable, where Keras makes two.
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=direction)
    else:
        variable.assign_sub(rate * direction)


def _subtract_rows(table: tf.Variable, rows: tf.Tensor, change: tf.Tensor) -> None:
    """Three times as fast as `scatter_sub` on a CPU."""
    table.scatter_update(tf.IndexedSlices(table.sparse_read(rows) - change, rows))


def _adagrad(
    optimizer: keras.Optimizer, table: tf.Variable, rows: tf.Tensor, rate: tf.Tensor, gradient: tf.Tensor
) -> None:
    sums = keras_internals.adagrad_sums(optimizer, table)
    new_sums = sums.sparse_read(rows) + tf.square(gradient)
    sums.scatter_update(tf.IndexedSlices(new_sums, rows))
    _subtract_rows(table, rows, rate * gradient / tf.sqrt(new_sums + optimizer.epsilon))


def _adam(
    optimizer: keras.Optimizer, table: tf.Variable, rows: tf.Tensor, rate: tf.Tensor, gradient: tf.Tensor
) -> None:
    """Every row still moves. What is saved is the arithmetic on the gradient's zeros."""
    step, moments, corrections = tf.cast(optimizer.iterations + 1, table.dtype), [], []
    betas, terms = (optimizer.beta_1, optimizer.beta_2), (gradient, tf.square(gradient))
    for moment, beta, term in zip(keras_internals.adam_moments(optimizer, table), betas, terms):
        moments.append(tf.tensor_scatter_nd_add(moment * beta, rows[:, None], term * (1 - beta)))
        moment.assign(moments[-1], read_value=False)
        corrections.append(1 - tf.pow(tf.cast(beta, table.dtype), step))
    direction = moments[0] / (tf.sqrt(moments[1]) + optimizer.epsilon)
    _descend(table, rate * tf.sqrt(corrections[1]) / corrections[0], direction)
