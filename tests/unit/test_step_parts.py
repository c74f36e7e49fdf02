"""The engine's own faster forms of what TensorFlow offers, against TensorFlow's and NumPy's."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray.data.iterators import elements_of
from autodist_ray.model.introspect import describe
from autodist_ray.runtime.sync.gradients import Rows
from autodist_ray.runtime.update.apply import with_means

Pair = collections.namedtuple("Pair", "y x")
A, B, C = np.arange(3), np.arange(3.0) + 10, np.array(["a", "b", "c"])


@pytest.mark.parametrize(
    "structure",
    [A, (A, (B, C)), ({"z": A, "a": {"y": B, "b": C}}, A), Pair(A, B), (A, None), tf.ragged.constant([[[1], []]])],
)
def test_a_dataset_gives_the_elements_that_iter_does(structure):
    dataset = tf.data.Dataset.from_tensor_slices(structure)
    assert repr(list(elements_of(dataset))) == repr(list(dataset))


@given(st.lists(st.integers(0, 9), max_size=30), st.sampled_from([(), (3,), (2, 2)]))
def test_merging_sums_each_row_once(ids, tail):
    ids = np.array(ids, "int64")
    values = np.random.RandomState(0).randint(100, size=(len(ids), *tail)).astype("float32")
    merged = Rows(ids, values).merged()
    assert sorted(merged.ids.numpy()) == sorted(set(ids))
    for row, total in zip(merged.ids.numpy(), merged.values.numpy()):
        np.testing.assert_equal(total, values[ids == row].sum(axis=0))


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_an_update_from_rows_equals_that_of_keras_from_a_dense_gradient(kind):
    random = np.random.RandomState(0)
    start = random.randn(8, 3).astype("float32")
    ours, theirs = ([keras.Variable(start), keras.Variable(start)] for _ in range(2))
    fast, plain = (getattr(keras.optimizers, kind)(0.1, clipnorm=2.0) for _ in range(2))
    info = describe(fast, dict(enumerate(ours)), False, None)
    assert info.updates_rows
    for _ in range(20):
        rows = Rows(random.randint(8, size=4), random.randn(4, 3).astype("float32"))
        with_means(fast, info, [rows, rows.dense(8)], ours, lambda given: fast.apply(given, ours))
        plain.apply([rows.dense(8)] * 2, theirs)
    for actual, expected in zip([*ours, *fast.variables], [*theirs, *plain.variables]):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=2e-6)
