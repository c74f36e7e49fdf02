"""A slower replica gets fewer rows, and the answer stays that of Keras alone."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray.comm.schedule import lengths_of
from autodist_ray.driver.balance import Balance
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.protocol.messages import Effort
from autodist_ray.strategy import AllReduce, PartitionedPS
from tests.support.alone import assert_as_alone, block, regression, rows
from tests.support.layouts import Factored
from tests.support.tiers import quick


@given(st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=9), st.integers(0, 500))
def test_lengths_add_up_and_follow_the_weights(weights, more):
    total = len(weights) + more
    lengths, exact = lengths_of(total, weights), np.array(weights) / sum(weights) * total
    assert sum(lengths) == total and min(lengths) >= 1
    assert exact.min() < 1 or np.abs(lengths - exact).max() < 2


def simulated(balance, busy_s, chunks, step_s=max):
    """`busy_s` gives each replica's seconds for a step from their rows. Returns those rows at the end."""
    for _ in range(chunks):
        lengths = lengths_of(96, balance.weights or [1, 1])
        own = busy_s(np.array(lengths))
        balance.note([Effort(10, 10 * count, 10 * step_s(own), 10 * each) for count, each in zip(lengths, own)])
    return lengths


def test_shares_follow_the_speeds_there_and_back():
    balance = Balance()
    assert simulated(balance, lambda rows: rows * [1e-3, 2e-3], 20) == [64, 32]
    assert simulated(balance, lambda rows: rows * 1e-3, 20) == [48, 48]
    assert balance.changes == 2


def test_noise_and_short_steps_change_nothing():
    balance, random = Balance(), np.random.RandomState(0)
    simulated(balance, lambda rows: rows * 1e-3 * random.uniform(0.9, 1.1, 2), 500)
    simulated(balance, lambda rows: rows * [1e-5, 3e-5], 500)
    assert balance.changes == 0


def test_a_change_waits_until_it_would_have_paid_for_its_tracing():
    balance, slow = Balance(), lambda rows: rows * [1e-3, 2e-3]
    balance.note([Effort(1, 48, 20, 20)] * 2)
    assert simulated(balance, slow, 20) == [48, 48]
    assert simulated(balance, slow, 20) == [64, 32]


def test_a_change_that_slows_the_step_is_undone():
    """Rank 1 has work of its own, for which rank 0 waits before it computes."""
    balance = Balance()
    assert simulated(balance, lambda rows: rows * 1e-3 + [0, 0.05], 13, lambda own: own[0] + 0.05) == [48, 48]
    assert balance.changes == 2


@pytest.fixture
def ever_changing(threads, monkeypatch):
    """The shares change after each chunk. Gives each chunk's efforts."""
    coming, told = itertools.cycle([(0.7, 0.01, 0.29), (0.1, 0.3, 0.6)]), []
    monkeypatch.setattr(Balance, "note", lambda self, efforts: (told.append(efforts), self._change(next(coming))))
    return told


def across_rows(random):
    layers = keras.layers
    stack = layers.Dense(300, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(300)
    model = keras.Sequential([keras.Input([3]), *stack, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.001, 0.9), "mse", metrics=["mae"])
    return model.fit(*rows(32), 10, verbose=0).history, model


def ragged(random):
    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight(shape=(9, 1))

        def call(self, ids):
            return tf.reduce_sum(tf.gather(self.table, ids), axis=1)

    ids, model = tf.ragged.constant([random.randint(9, size=random.randint(4)).tolist() for _ in range(30)]), Bag()
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensor_slices((ids, random.randn(30, 1).astype("float32"))).batch(10)
    return model.fit(data, shuffle=False, verbose=0).history, model


def stateful(random):
    model = keras.Sequential([keras.Input(batch_shape=[10, 2, 3]), keras.layers.SimpleRNN(1, stateful=True)])
    model.compile("sgd", "mse")
    return model.fit(random.randn(30, 2, 3), random.randn(30, 1), 10, shuffle=False, verbose=0).history, model


def sharded(random):
    model = keras.Sequential([keras.Input([], dtype="int32"), ShardedEmbedding(50, 4), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model.fit(random.randint(50, size=30), random.randn(30, 1), 10, verbose=0).history, model


CASES = [(across_rows, "factors"), (across_rows, "owners"), (ragged, ""), (stateful, ""), (sharded, "owners")]


@pytest.mark.parametrize(("program", "way"), quick(CASES, CASES[0]))
def test_changing_shares_give_the_answer_of_keras_alone(ever_changing, program, way):
    assert_as_alone(program, {"owners": PartitionedPS, "factors": Factored, "": AllReduce}[way]())
    assert any(first.rows > 3 * second.rows > 0 for first, second, _ in ever_changing)


def test_timing_never_decides_what_local_statistics_see(ever_changing):
    with block(batch_statistics="local"):
        regression().fit(*rows(), 6, verbose=0)
    assert not ever_changing
