"""Compressors: what a bucket of dense gradients becomes on the wire, and how it comes back."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import tensorflow as tf

from autodist_ray.runtime.sync.buckets import Bucket


def for_bucket(bucket: Bucket) -> Cast:
    return ErrorFeedback(bucket) if bucket.parts[0].shard.compression.feeds_back else Cast(bucket)


class Cast:
    """Sends the values at the width that the rule asks for, which may be their own. It runs while tracing."""

    wants_leftover = False
    """Whether `decompress` has a use for what the collective itself lost to rounding."""

    def __init__(self, bucket: Bucket) -> None:
        self._shards = [part.shard for part in bucket.parts]
        self._dtype = self._shards[0].variable.dtype
        self._wire_dtype = self._shards[0].compression.wire_dtype(self._dtype, is_rows=False)

    def compress(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        flat, narrowed = tf.constant([-1]), (tf.cast(gradient, self._wire_dtype) for gradient in gradients)
        return tf.concat([each if each.shape.rank == 1 else tf.reshape(each, flat) for each in narrowed], 0)

    def decompress(self, mean: tf.Tensor, leftover: tf.Tensor | None) -> list[tf.Tensor]:
        sizes = [math.prod(shard.shape) for shard in self._shards]
        pieces = tf.split(mean, sizes) if len(sizes) > 1 else [mean]
        # With many variables, each op that is left out shortens the start.
        shapes = {shape: tf.constant(shape, tf.int64) for shape in dict.fromkeys(s.shape for s in self._shards)}
        shaped = (p if len(s.shape) == 1 else tf.reshape(p, shapes[s.shape]) for p, s in zip(pieces, self._shards))
        return [tf.cast(piece, self._dtype) for piece in shaped]

    def state(self) -> Mapping[str, tf.Variable]:
        return {}


class ErrorFeedback(Cast):
    """Keeps what the cast has lost so far, and sends it with the next gradient."""

    wants_leftover = True

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket)
        self._residuals = {
            f"{part.index}/{part.shard.start}": tf.Variable(tf.zeros(part.shard.shape, self._dtype), trainable=False)
            for part in bucket.parts
        }

    def compress(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        sent = []
        for gradient, residual in zip(gradients, self._residuals.values()):
            wanted = gradient + residual
            sent.append(tf.cast(wanted, self._wire_dtype))
            residual.assign(_finite(wanted - tf.cast(sent[-1], wanted.dtype)))
        return super().compress(sent)

    def decompress(self, mean: tf.Tensor, leftover: tf.Tensor | None) -> list[tf.Tensor]:
        if leftover is not None:
            for residual, lost in zip(self._residuals.values(), super().decompress(leftover, None)):
                residual.assign_add(_finite(lost))
        return super().decompress(mean, None)

    def state(self) -> Mapping[str, tf.Variable]:
        return self._residuals


def _finite(values: tf.Tensor) -> tf.Tensor:
    """A step that loss scaling skips must not leave infinities behind."""
    return tf.where(tf.math.is_finite(values), values, tf.zeros_like(values))
