"""Gives a stock optimizer faster updates. Each gives what Keras's own gives."""

from __future__ import annotations

import contextlib
import functools
from typing import Collection, Iterator, Mapping

import keras
import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.model import introspect
from autodist_ray.runtime.sync.gradients import Rows
from autodist_ray.runtime.update import fused, rows, touched

# Below this many numbers, the passes that Keras makes stay in the cache, and compiling would not pay.
_COMPILED_SIZE = 1 << 18


@contextlib.contextmanager
def sped_up(
    optimizer: keras.Optimizer, ids: Mapping[int, tf.Tensor], lazy: Collection[int] = (), updates_rows: bool = False
) -> Iterator[None]:
    """For one call. `ids` has the distinct rows of each table whose gradient is only those. See `with_means`.

    `updates_rows` is as in `OptimizerInfo`.
    """
    of_keras = optimizer.update_step

    @functools.lru_cache(maxsize=None)
    def kernel_in(graph: tf.Graph, dtype: tf.DType) -> fused.Kernel | None:
        return fused.kernel_for(optimizer, dtype)

    @functools.lru_cache(maxsize=None)
    def row_kernel_in(graph: tf.Graph, dtype: tf.DType) -> rows.RowKernel | None:
        return rows.kernel_for(optimizer, dtype)

    def update_step(gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        own = keras_internals.raw(variable)
        rate, numbers = tf.cast(learning_rate, own.dtype), ids.get(id(own))
        if isinstance(gradient, tf.IndexedSlices):
            update_by_slices(tf.cast(gradient, own.dtype), variable, rate)
        elif numbers is None:
            update_whole(tf.cast(gradient, own.dtype), variable, rate)
        elif id(own) in lazy:
            touched.update(optimizer, of_keras, own, rate, numbers, gradient)
        elif kernel := row_kernel_in(tf.compat.v1.get_default_graph(), own.dtype):
            kernel(own, rate, numbers, gradient, tf.square(gradient))
        else:
            shape = tf.constant(list(own.shape), numbers.dtype)
            update_whole(tf.scatter_nd(numbers[:, None], gradient, shape), variable, rate)

    def update_by_slices(gradient: tf.IndexedSlices, variable: tf.Variable, rate: tf.Tensor) -> None:
        own = keras_internals.raw(variable)
        if kernel := updates_rows and row_kernel_in(tf.compat.v1.get_default_graph(), own.dtype):
            # Keras squares each of the repeated rows, and then adds them.
            numbers, both = Rows(gradient.indices, tf.stack([gradient.values, tf.square(gradient.values)], 1)).merged()
            kernel(own, rate, numbers, *tf.unstack(both, 2, axis=1))
        else:
            of_keras(gradient, variable, rate)

    def update_whole(gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        own = keras_internals.raw(variable)
        kernel = kernel_in(tf.compat.v1.get_default_graph(), own.dtype)
        if not (kernel and fused.is_one_op(optimizer)) and _is_worth_compiling(optimizer, own):
            tf.function(lambda g, r: of_keras(g, variable, r), autograph=False, jit_compile=True)(gradient, rate)
        elif kernel:
            kernel(own, rate, gradient)
        else:
            of_keras(gradient, variable, rate)

    with keras_internals.replaced(optimizer, "update_step", update_step), keras_internals.undecayed(optimizer, lazy):
        yield


def _is_worth_compiling(optimizer: keras.Optimizer, variable: tf.Variable) -> bool:
    """For a formula that TensorFlow has no one op for. On a GPU, XLA needs tools that a host may lack."""
    is_large = variable.dtype == tf.float32 and variable.shape.num_elements() >= _COMPILED_SIZE
    return is_large and "CPU" in variable.device and introspect.is_elementwise(optimizer)
