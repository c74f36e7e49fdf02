"""A large model that is made inside the block lies in files on the driver, and is an ordinary model for all that."""

import keras
import numpy as np
import pytest

from autodist_ray.checkpoint import mapped
from autodist_ray.compat.keras_internals import raw
from autodist_ray.model import variable_files
from autodist_ray.strategy import FullySharded
from tests.support.alone import assert_close, block, outcome

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(mapped, "MAPPED_FROM_BYTES", 1)


def made():
    model = keras.Sequential([keras.Input([512]), keras.layers.Dense(512, "tanh"), keras.layers.Dense(512)])
    model.compile(keras.optimizers.Adam(epsilon=1e-3), "mse")
    return model


def in_files(model):
    large = [each for each in (*model.weights, *model.optimizer.variables) if len(each.shape) == 2]
    return [variable_files.has(raw(variable)) for variable in large]


def test_it_is_made_trained_saved_and_loaded_in_files(tmp_path):
    def program(random, check=lambda model: None):
        x, model = random.randn(4, 512).astype("float32"), made()
        check(model)
        first = model.get_weights()
        save = keras.callbacks.ModelCheckpoint(tmp_path / "best.weights.h5", save_weights_only=True)
        model.fit(x, x, epochs=2, shuffle=False, callbacks=[save], verbose=0)
        model.save(tmp_path / "model.keras")
        loaded, other = keras.models.load_model(tmp_path / "model.keras"), made()
        other.optimizer.build(other.trainable_weights)
        other.load_weights(tmp_path / "best.weights.h5")
        for each in (model, loaded, other):
            check(each)
        loaded.fit(x, x, shuffle=False, verbose=0)
        models[:] = [model]
        return first, model, loaded, other

    def check(model):
        assert all(in_files(model))

    def go_on(random):
        x = random.randn(4, 512).astype("float32")
        models[0].weights[0].assign_add(np.ones((512, 512)) * 1e-3)
        return models[0].train_on_batch(x, x), models[0]

    models = []
    expected = outcome(program), outcome(go_on)
    with block(FullySharded(), (1, 1)):
        assert_close(outcome(lambda random: program(random, check)), expected[0])
    assert_close(outcome(go_on), expected[1])
    assert not any(in_files(made()))


def test_a_full_disk_leaves_the_model_in_memory(monkeypatch):
    monkeypatch.setattr(mapped.shutil, "disk_usage", lambda _: mapped.shutil._ntuple_diskusage(1, 1, 0))
    expected = outcome(lambda _: made())
    with block(FullySharded(), (1, 1)):
        assert not any(in_files(made()))
        assert_close(outcome(lambda _: made()), expected)
