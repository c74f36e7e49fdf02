"""Clipping by norm, and the loss scale's finite check, where an optimizer's variables are in several places."""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow as tf

from autodist_ray.runtime.sync.buckets import GradientShard
from autodist_ray.runtime.sync.gradients import Gradients, values_of, with_values
from autodist_ray.runtime.sync.plan import CallPlan, ClipAt
from autodist_ray.runtime.update.controls import Controls

Clip = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]


class Clipping:
    """Each holder has all that a norm spans, so its copy of the optimizer clips as Keras does."""

    pools = False

    def __init__(self, call: CallPlan) -> None:
        self._optimizer = call.optimizer
        self._limit = call.optimizer.clipnorm or call.optimizer.global_clipnorm

    def before_sending(self, gradients: Gradients, controls: Controls) -> Gradients:
        return gradients

    def pool(self, own: Callable[[], tf.Tensor], add_up: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor | None:
        """The totals, if they are needed: each gradient's sum of squares, then how many are not finite."""
        return None

    def is_finite(self, totals: tf.Tensor | None) -> tf.Tensor | None:
        """None if the update does not depend on it."""
        return None

    def at_holder(self, parts: Sequence[GradientShard], totals: tf.Tensor | None) -> Clip | None:
        """What takes the place of the optimizer's own clipping, if anything."""
        return None


class Pooled(Clipping):
    pools = True

    def pool(self, own: Callable[[], tf.Tensor], add_up: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        return add_up(own())

    def is_finite(self, totals: tf.Tensor) -> tf.Tensor | None:
        return tf.equal(totals[-1], 0) if self._optimizer.scales_dynamically else None

    def at_holder(self, parts: Sequence[GradientShard], totals: tf.Tensor) -> Clip | None:
        if not self._limit:
            return None
        squares = totals[:-1] if self._optimizer.clipnorm else tf.reduce_sum(totals[:-1]) + tf.zeros_like(totals[:-1])
        factors = self._limit / tf.maximum(tf.sqrt(squares), self._limit)

        def clipped(part: GradientShard, gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor | tf.IndexedSlices:
            factor = tf.cast(factors[part.index], gradient.dtype)
            # As in Keras, a sparse gradient stays sparse under `clipnorm`, and `global_clipnorm` makes it dense.
            if isinstance(gradient, tf.IndexedSlices) and self._optimizer.clipnorm:
                return tf.IndexedSlices(gradient.values * factor, gradient.indices, gradient.dense_shape)
            return gradient * factor

        return lambda gradients: list(map(clipped, parts, gradients))


class AtSender(Clipping):
    def before_sending(self, gradients: Gradients, controls: Controls) -> Gradients:
        values = [values_of(gradient) for gradient in gradients]
        limit = tf.cast(self._limit * controls.loss_scale, next(v.dtype for v in values if v is not None))
        if self._optimizer.clipnorm:
            values = [v if v is None else tf.clip_by_norm(v, tf.cast(limit, v.dtype)) for v in values]
        else:
            values, _ = tf.clip_by_global_norm(values, limit)
        return [with_values(gradient, clipped) for gradient, clipped in zip(gradients, values)]

    def at_holder(self, parts: Sequence[GradientShard], totals: tf.Tensor | None) -> Clip:
        return list


def for_call(call: CallPlan) -> Clipping:
    return {ClipAt.HOLDER: Clipping, ClipAt.POOL: Pooled, ClipAt.SENDER: AtSender}[call.clip_at](call)
