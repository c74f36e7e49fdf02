"""Notices a loop that trains eagerly, which no trace can take to the cluster."""

from __future__ import annotations

import functools
from typing import Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compiler.ir import Nest
from autodist_ray.driver.distribute import blocks


def _noticing(event: str, original: Handler) -> Handler:
    @functools.wraps(original)
    def update(optimizer: keras.Optimizer, grads: Sequence[tf.Tensor], trainable_variables: Nest) -> None:
        if tf.executing_eagerly() and (block := blocks.current()):
            block.notices.updated_eagerly(_weights_among(trainable_variables))
            block.tally.steps_on_driver += 1
        original(optimizer, grads, trainable_variables)

    @functools.wraps(original)
    def gradient(tape: tf.GradientTape, target: Nest, sources: Nest, *args: Nest, **kwargs: Nest) -> Nest:
        if tf.executing_eagerly() and (block := blocks.current()):
            block.notices.differentiated_eagerly(_weights_among(sources))
        return original(tape, target, sources, *args, **kwargs)

    return hooks.unconverted(update if event == "update" else gradient)


def _weights_among(nest: Nest) -> list[tf.Variable]:
    return [raw(each) for each in tf.nest.flatten(nest) if isinstance(each, (tf.Variable, keras.Variable))]


noticed = PatchSet("eager", _noticing).applied
