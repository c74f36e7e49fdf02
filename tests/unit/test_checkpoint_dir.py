"""A script that is run again from `--checkpoint-dir`. A copy of the folder stands for what `kill -9` leaves."""

import json
import os
import shutil
import signal

import keras
import numpy as np
import pytest

from autodist_ray.driver.distribute import directory, tape
from autodist_ray.errors import CheckpointError
from tests.support.alone import assert_close, block, outcome, rows
from tests.support.cluster import ROOT
from tests.support.threads import losing
from tests.unit.test_nothing_lost import EACH_BATCH, noisy

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture(autouse=True)
def saves_at_every_chance(monkeypatch):
    for name, value in (("_LEAST_S", 0), ("_COSTS_APART", 0), ("_PARTS_OF_A_FIT", 1e9)):
        monkeypatch.setattr(tape, name, value)


def script(random, hooks=(EACH_BATCH,)):
    """Callbacks that keep state, read weights and write them, and two fits with a change between."""
    model, norms, stock = noisy(), [], keras.callbacks

    def decay(epoch, logs):
        norms.append(float(np.abs(model.weights[0]).sum()))
        model.weights[1].assign(model.weights[1] * 0.5)

    callbacks = [
        *hooks,
        stock.LambdaCallback(on_epoch_end=decay),
        stock.ReduceLROnPlateau(patience=0, min_delta=100),
        stock.EarlyStopping(patience=2, min_delta=100, restore_best_weights=True),
    ]
    first = model.fit(*rows(30), 8, epochs=9, validation_data=rows(10), callbacks=callbacks, verbose=0).history
    between = model.predict(rows(5)[0], verbose=0)
    model.compile("adam", "mse")
    return first, norms, between, model.fit(*rows(30), 8, epochs=2, callbacks=list(hooks), verbose=0).history, model


def run(folder, program=script, when=lambda number: False, command="train.py"):
    """What it returns, and how many steps it took on the hosts."""
    with directory.in_use(str(folder), command), block(counts=(1, 1)), losing(when) as chunks:
        result = outcome(program)
    return result, sum(steps[0].length for _, steps, *_ in chunks)


def copying(folder, *numbers):
    return lambda number: number in numbers and shutil.copytree(folder, f"{folder}-{number}") and False


@pytest.mark.long
def test_the_same_command_goes_on_with_the_unbroken_result(tmp_path):
    expected = outcome(script)
    found, steps = run(tmp_path / "run", when=copying(tmp_path / "run", 7, 19))
    assert_close(found, expected)
    assert steps == 20 and os.listdir(tmp_path / "run") == ["run.json"]
    # The first copy is lost again on its way.
    for name, again, left in (("run-7", [5], 14), ("run-7-5", [], 10), ("run-19", [], 2)):
        found, steps = run(tmp_path / name, when=copying(tmp_path / name, *again))
        assert_close(found, expected)
        assert steps == left


def test_after_sigterm_no_step_is_taken_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(tape, "_LEAST_S", 1000)
    program, before = lambda random: script(random, hooks=()), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit), losing(lambda number: False) as taken:
            run(tmp_path, program, lambda number: number == 3 and os.kill(os.getpid(), signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    found, steps = run(tmp_path, program)
    assert_close(found, outcome(program))
    assert steps == 20 - sum(own[0].length for _, own, *_ in taken) < 20


def test_data_in_a_new_order_goes_on_from_the_start_of_its_epoch(tmp_path, caplog):
    def program(random):
        order, model = (
            np.random.default_rng().permutation(24),
            keras.Sequential([keras.Input([24]), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]),
        )
        model.compile(keras.optimizers.SGD(4.0), lambda y, out: -out)
        model.fit(np.eye(24)[order], np.zeros((24, 1)), 4, epochs=2, callbacks=[EACH_BATCH], verbose=0)
        return model.weights[0]

    run(tmp_path / "run", program, copying(tmp_path / "run", 10))
    counts, steps = run(tmp_path / "run-10", program)
    np.testing.assert_allclose(counts, 2)
    assert steps == 6 and "does not come as it did" in caplog.text


def test_a_callbacks_predictions_are_the_same_when_a_run_goes_on(tmp_path):
    def program(random):
        model, seen = noisy(), []
        look = lambda *_: seen.extend([model.predict(rows(5)[0], verbose=0), model.evaluate(*rows(5), verbose=0)])
        callbacks = [EACH_BATCH, keras.callbacks.LambdaCallback(on_epoch_end=look)]
        return model.fit(*rows(12), 6, epochs=4, callbacks=callbacks, verbose=0).history, seen, model

    expected = outcome(program)
    assert_close(run(tmp_path / "run", program, copying(tmp_path / "run", 6))[0], expected)
    found, steps = run(tmp_path / "run-6", program)
    assert_close(found, expected)
    assert steps == 3


def released(random):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    return model.fit(*rows(12), 4, epochs=2, shuffle=False, callbacks=[EACH_BATCH], verbose=0).history, model


def test_a_folder_of_format_1_opens(tmp_path):
    found, steps = run(shutil.copytree(ROOT / "tests/data/run-1", tmp_path / "run"), released)
    assert_close(found, outcome(released))
    assert steps == 2


def test_another_commands_run_and_foreign_files_are_left_alone(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/run-1", tmp_path / "run")
    before, whole = sorted(folder.rglob("*")), json.loads((folder / "run.json").read_text())
    for text, cause in (
        (json.dumps(whole), "unfinished run of another script"),
        (json.dumps({**whole, "version": 2}), "does not know"),
        ("[1, 2", "damaged"),
    ):
        (folder / "run.json").write_text(text)
        with pytest.raises(CheckpointError, match=cause):
            run(folder, command="other.py")
    assert sorted(folder.rglob("*")) == before
    with pytest.raises(CheckpointError, match="cannot be used for checkpoints"):
        run(folder / "run.json")
