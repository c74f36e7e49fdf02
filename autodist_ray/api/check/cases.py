"""The models that `check` trains, each with the answer of one NumPy process.

None has a float32 matrix product, which GPUs round to fewer bits.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.protocol.job import Context

_RATE, _MOMENTUM = 0.125, 0.5
_VECTOR, _TABLE, _LOOKUPS = 4_000_000, (100_000, 32), 5_000


class Case(NamedTuple):
    model_creator: Callable[[], object]
    data_creator: Callable[[Context], object]
    train_step: Callable[..., object]
    expected: Callable[[int, int], list[np.ndarray]]
    """The weights, given the replicas and the steps."""


class Weights(tf.Module):
    def __init__(self, *values: np.ndarray) -> None:
        super().__init__()
        self.all = [tf.Variable(value, name=f"weight_{number}") for number, value in enumerate(values)]


def _points(rank: int) -> tuple[np.ndarray, np.ndarray]:
    x, noise = np.random.RandomState(rank).randn(2, 1000)
    return x, 3 * x + 2 + noise


def _line_step(model: Weights, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        slope, offset = model.all
        loss = tf.reduce_mean(tf.square(slope * x + offset - y))
    keras.optimizers.SGD(_RATE).apply(tape.gradient(loss, [slope, offset]), [slope, offset])
    return loss


def _line_after(replicas: int, steps: int) -> list[np.ndarray]:
    x, y = np.concatenate([_points(rank) for rank in range(replicas)], axis=1)
    slope, offset = np.array(5.0), np.array(0.0)
    for _ in range(steps):
        errors = slope * x + offset - y
        slope, offset = slope - _RATE * 2 * np.mean(errors * x), offset - _RATE * 2 * np.mean(errors)
    return [slope, offset]


def _targets(rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What a replica pulls the vector to; and which rows of the table, to what. Replicas differ in how many."""
    random, count = np.random.default_rng(rank), _LOOKUPS + 100 * rank
    vector, rows = (random.standard_normal(shape, np.float32) for shape in (_VECTOR, (count, _TABLE[1])))
    return vector, random.integers(_TABLE[0], size=count), rows


def _large_step(model: Weights, target: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        vector, table = model.all
        loss = (tf.reduce_sum(tf.square(vector - target)) + tf.reduce_sum(tf.square(tf.gather(table, ids) - rows))) / 2
    to_vector, to_table = tape.gradient(loss, [vector, table])
    keras.optimizers.SGD(_RATE, momentum=_MOMENTUM).apply([to_vector], [vector])
    keras.optimizers.SGD(_RATE).apply([to_table], [table])
    return loss


def _large_after(replicas: int, steps: int) -> list[np.ndarray]:
    target, pulls, lookups = np.zeros(_VECTOR), np.zeros(_TABLE), np.zeros((_TABLE[0], 1))
    for own, ids, rows in map(_targets, range(replicas)):
        target += own / replicas
        np.add.at(pulls, ids, rows)
        np.add.at(lookups, ids, 1)
    vector, velocity, table = np.ones(_VECTOR), np.zeros(_VECTOR), np.ones(_TABLE)
    for _ in range(steps):
        velocity = _MOMENTUM * velocity - _RATE * (vector - target)
        vector += velocity
        table -= _RATE * (lookups * table - pulls) / replicas
    return [vector, table]


LINE = Case(
    lambda: Weights(np.array(5.0), np.array(0.0)), lambda context: _points(context.rank), _line_step, _line_after
)
"""AutoDist's case c11, a linear regression in float64."""
LARGE = Case(
    lambda: Weights(np.ones(_VECTOR, np.float32), np.ones(_TABLE, np.float32)),
    lambda context: _targets(context.rank),
    _large_step,
    _large_after,
)
"""A vector of 16 MB with a dense gradient, and a table of 13 MB with a sparse one."""
