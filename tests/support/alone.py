"""Runs a Keras program alone and inside `distribute()`, and compares all that it returns."""

import contextlib
import re

import keras
import numpy as np
import tensorflow as tf

import autodist_ray
from autodist_ray.compat import tf_internals
from autodist_ray.strategy import AllReduce
from tests.support.layouts import on_cpus


def block(builder=None, counts=(2, 1), **options):
    return autodist_ray.distribute(builder or AllReduce(), scaling_config=on_cpus(*counts), **options)


@contextlib.contextmanager
def op_determinism():
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        tf_internals.set_deterministic(False)


def outcome(program):
    """As plain values. A model stands for its weights, its optimizer's state and its metrics."""
    keras.utils.set_random_seed(0)

    def plain(item):
        if isinstance(item, keras.Model):
            state = item.optimizer.variables if item.compiled and item.optimizer else []
            return plain([item.weights, state, item.metrics_variables])
        if isinstance(item, (list, tuple, dict)):
            return {key: plain(value) for key, value in (item.items() if isinstance(item, dict) else enumerate(item))}
        return np.array(item.to_tensor() if isinstance(item, tf.RaggedTensor) else item)

    return plain(program(np.random.RandomState(0)))


def assert_close(ours, theirs, place=(), tolerance=1e-5):
    if isinstance(theirs, dict):
        assert set(ours) == set(theirs), (place, set(ours) ^ set(theirs))
        for key in theirs:
            assert_close(ours[key], theirs[key], (*place, key), tolerance)
    elif theirs.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=str(place), strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, err_msg=str(place), strict=True)


def assert_as_alone(program, *arguments, **options):
    expected = outcome(program)
    with block(*arguments, **options):
        assert_close(outcome(program), expected)


def exchanged(explained, kind):
    """The ops that `explain()` lists as exchanged in that way, each with the bytes that it gives."""
    table = explained.explain().partition("Collectives inside a step")[2].partition("\n\n")[0]
    cells = (re.split(r"\s{2,}", line.strip()) for line in table.splitlines()[2:])
    return {row[3]: row[2] for row in cells if len(row) > 3 and row[1] == kind}


def regression(optimizer="sgd", **options):
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(4, "tanh", name="a"), keras.layers.Dense(1, name="b")]
    )
    model.compile(optimizer, "mse", **options)
    return model


def rows(count=22):
    x = np.random.RandomState(count).randn(count, 3).astype("float32")
    return x, x.sum(axis=1, keepdims=True)
