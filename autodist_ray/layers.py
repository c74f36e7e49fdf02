"""Keras layers for models that are larger than a host."""

from __future__ import annotations

import math
import random
from typing import Any, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.common import checks
from autodist_ray.compat import hooks
from autodist_ray.compat.keras_stores import Store
from autodist_ray.compiler import summed_rows
from autodist_ray.errors import ConfigError
from autodist_ray.model import table_files, tables
from autodist_ray.protocol.first_rows import FirstRows

__all__ = ["ShardedEmbedding"]

# The standard deviation of a standard normal distribution that is cut off at 2.
_TRUNCATED_DEVIATION = 0.87962566103423978


@keras.saving.register_keras_serializable("autodist_ray")
class ShardedEmbedding(keras.layers.Layer):
    """An embedding whose rows are made by the hosts that own them. In plain Keras it is an ordinary one.

    Its gradient has one sum for each id that repeats in a call, where that of Keras's own has every repeat by itself.

    Args:
        input_dim, output_dim, mask_zero: As for `keras.layers.Embedding`.
        embeddings_initializer: One of Keras's that draws each number by itself, or a constant.
        seed: With a row's number, it decides the row's first value. Default: the initializer's.
        sparse_updates: On a cluster, a step changes only the rows that it looked up, and only their optimizer state.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: str | keras.Initializer = "uniform",
        mask_zero: bool = False,
        seed: int | None = None,
        sparse_updates: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.input_dim = checks.whole_number("input_dim", input_dim, 1)
        self.output_dim = checks.whole_number("output_dim", output_dim, 1)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.mask_zero = self.supports_masking = checks.flag("mask_zero", mask_zero)
        self.seed = seed if seed is None else checks.whole_number("seed", seed, 0)
        self.sparse_updates = checks.flag("sparse_updates", sparse_updates)
        _distribution(self.embeddings_initializer, self.input_dim, self.output_dim)

    def build(self, input_shape: Sequence[int | None] | None = None) -> None:
        if not self.built:
            seeds = self.seed, getattr(self.embeddings_initializer, "seed", None)
            seed = next((each for each in seeds if isinstance(each, int)), None)
            first_rows = FirstRows(
                *_distribution(self.embeddings_initializer, self.input_dim, self.output_dim),
                random.randrange(2**31) if seed is None else seed,
                self.output_dim,
                self.variable_dtype,
            )
            if table_files.takes((self.input_dim, self.output_dim), self.variable_dtype):
                with tables.left_unallocated(tables.Purpose.TRACING):
                    self.embeddings = tables.Table(self.input_dim, first_rows, self.sparse_updates)
                table_files.keep(self.embeddings, first_rows.between)
            else:
                self.embeddings = tables.Table(self.input_dim, first_rows, self.sparse_updates)
            self.embeddings.trainable = self.trainable

    def save_own_variables(self, store: Store) -> None:
        table_files.save(self.weights, store)

    def load_own_variables(self, store: Store) -> None:
        super().load_own_variables(table_files.Loading(store))

    def call(self, inputs: tf.Tensor | tf.RaggedTensor | tf.SparseTensor) -> tf.Tensor | tf.RaggedTensor:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self._rows(inputs.flat_values))
        return self._rows(_without_gaps(inputs))

    def compute_mask(
        self, inputs: tf.Tensor | tf.RaggedTensor | tf.SparseTensor, mask: None = None
    ) -> tf.Tensor | None:
        return keras.ops.not_equal(_without_gaps(inputs), 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*input_shape, self.output_dim)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=getattr(inputs, "ragged", False))

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("input_dim", "output_dim", "mask_zero", "seed", "sparse_updates")}
        initializer = keras.initializers.serialize(self.embeddings_initializer)
        return {**super().get_config(), **own, "embeddings_initializer": initializer}

    def _rows(self, ids: tf.Tensor) -> tf.Tensor:
        ids = ids if ids.dtype in (tf.int32, tf.int64) else tf.cast(ids, tf.int64)
        hooks.offer("needs_inlining", None)
        sums_repeats = self.embeddings.trainable and hooks.offer("sums_repeats", True)
        rows = self.embeddings.rows(ids, summed_rows.with_summed_gradient if sums_repeats else None)
        return tf.cast(rows, self.compute_dtype)


def _without_gaps(ids: tf.Tensor | tf.SparseTensor) -> tf.Tensor:
    """As in Keras, a place of a sparse tensor that has no id gets row 0."""
    is_sparse = isinstance(ids, tf.SparseTensor)
    return tf.ensure_shape(tf.sparse.to_dense(ids, validate_indices=False), ids.shape) if is_sparse else ids


def _distribution(initializer: keras.Initializer, length: int, width: int) -> tuple[str, float, float]:
    """The first three fields of `FirstRows`."""
    kinds = keras.initializers
    call = getattr(type(initializer), "__call__", None)  # noqa: B004
    if call is kinds.RandomUniform.__call__:
        return "uniform", float(initializer.minval), float(initializer.maxval - initializer.minval)
    if call in (kinds.RandomNormal.__call__, kinds.TruncatedNormal.__call__):
        draw = "normal" if call is kinds.RandomNormal.__call__ else "truncated_normal"
        return draw, float(initializer.mean), float(initializer.stddev)
    if call is kinds.VarianceScaling.__call__ and getattr(initializer, "input_axes", None) is None:
        fan = {"fan_in": length, "fan_out": width, "fan_avg": (length + width) / 2}[initializer.mode]
        deviation = math.sqrt(initializer.scale / fan)
        return {
            "uniform": ("uniform", -math.sqrt(3) * deviation, 2 * math.sqrt(3) * deviation),
            "untruncated_normal": ("normal", 0.0, deviation),
            "truncated_normal": ("truncated_normal", 0.0, deviation / _TRUNCATED_DEVIATION),
        }[initializer.distribution]
    is_constant = call is kinds.Constant.__call__ and not np.ndim(initializer.value)
    if is_constant or call in (kinds.Zeros.__call__, kinds.Ones.__call__):
        return "constant", float(initializer((), "float64")), 0.0
    raise ConfigError(
        "ShardedEmbedding makes each row by itself, so embeddings_initializer must be one of Keras's uniform, normal, "
        f"truncated normal or variance-scaling initializers, or one number, not {checks.brief(initializer)}. "
        "To start from given rows, use set_weights."
    )
