"""Under `distribute()`, the driver's copy of a large `ShardedEmbedding` lies in files, and is saved and loaded so."""

import gc
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.checkpoint import mapped, state
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.strategy import PartitionedPS
from tests.support.alone import assert_as_alone, assert_close, block, outcome
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("threads")
ROWS = 10_000
IDS = np.random.RandomState(0).permutation(ROWS)[:24]


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch):
    monkeypatch.setattr(mapped, "MAPPED_FROM_BYTES", 1 << 16)
    monkeypatch.setattr(state.batches, "__defaults__", (1 << 15, *state.batches.__defaults__[1:]))


def is_in_a_file(variable):
    address = np.asarray(memoryview(variable.value.value())).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(each, 16) for each in line.split()[0].split("-"))
        if low <= address < high:
            return line.endswith("(deleted)")


def all_in_files(model):
    large = [each for each in (*model.weights, *model.optimizer.variables) if each.shape[:1] == (ROWS,)]
    return len(large) > 1 and all(map(is_in_a_file, large))


@pytest.mark.parametrize(("optimizer", "way"), quick([("adagrad", "fit"), ("adam", "function")], ("adagrad", "fit")))
@pytest.mark.versions
def test_it_trains_saves_and_loads_as_alone(tmp_path, optimizer, way):
    def train(model):
        @tf.function
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(ids) - 1) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        return model.fit(IDS, IDS % 2, 8, verbose=0) if way == "fit" else [step(IDS), step(IDS)]

    def program(random):
        model = keras.Sequential(
            [keras.Input([], dtype="int64"), ShardedEmbedding(ROWS, 8, seed=1), keras.layers.Dense(1)]
        )
        model.compile(optimizer, "mse")
        train(model)
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
        in_files.append(all_in_files(loaded))
        train(loaded)
        in_files.extend([all_in_files(model), all_in_files(loaded)])
        loaded.save(tmp_path / "model.keras")
        return model, loaded, loaded(IDS)

    in_files = []
    expected = outcome(program)
    with block(PartitionedPS()):
        assert_close(outcome(program), expected)
    assert in_files == [False] * 3 + [True] * 3
    gc.collect()
    assert_close(outcome(lambda random: keras.models.load_model(tmp_path / "model.keras").weights), expected[1][0])


@pytest.mark.long
def test_one_replica_moves_its_rows_as_far_as_keras_does():
    def program(random):
        model = keras.Sequential([keras.Input([], dtype="int64"), ShardedEmbedding(ROWS, 1, seed=1)])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model, model.fit(IDS, IDS % 2, 8, epochs=2, verbose=0).history

    assert_as_alone(program, PartitionedPS(), counts=(1,))
