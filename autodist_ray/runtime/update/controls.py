"""The learning rate, step number and loss scale, which travel with gradients to an optimizer's copies."""

from __future__ import annotations

from typing import NamedTuple

import keras
import tensorflow as tf

from autodist_ray.compat.keras_internals import counter, inner, raw


class Controls(NamedTuple):
    """Scalars in float64."""

    rate: tf.Tensor
    iterations: tf.Tensor
    loss_scale: tf.Tensor
    decays: tf.Tensor
    """1, or 0 for an asynchronous gradient whose step has already had its weight decay."""

    def pack(self) -> tf.Tensor:
        return tf.stack(list(self))

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> Controls:
        return cls(*tf.unstack(packed))

    @classmethod
    def spec(cls) -> tf.TensorSpec:
        return tf.TensorSpec([len(cls._fields)], tf.float64)


def read(optimizer: keras.Optimizer) -> Controls:
    core = inner(optimizer)
    scale = (core.loss_scale_factor or 1.0) if core is optimizer else optimizer.dynamic_scale
    values = core.learning_rate, counter(core), scale, 1.0
    return Controls(*(tf.cast(tf.convert_to_tensor(value), tf.float64) for value in values))


def advance(optimizer: keras.Optimizer, is_finite: tf.Tensor | None) -> None:
    """Count a step. A dynamic loss scale halves after an overflow, and doubles after long enough without one."""
    steps = raw(counter(inner(optimizer)))
    if is_finite is None:
        steps.assign_add(1)
        return
    streak, scale = raw(optimizer.step_counter), raw(optimizer.dynamic_scale)
    grows = is_finite & (streak == optimizer.dynamic_growth_steps - 1)
    scale.assign(scale * tf.where(grows, 2.0, tf.where(is_finite, 1.0, 0.5)))
    streak.assign(tf.where(is_finite & ~grows, streak + 1, 0))
    steps.assign_add(tf.cast(is_finite, steps.dtype))
