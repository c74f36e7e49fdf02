"""A script that is run again from `--checkpoint-dir`. A copy of the folder stands for what `kill -9` leaves."""

import contextlib
import functools
import json
import logging
import os
import re
import shutil
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.driver.distribute import directory, tape
from autodist_ray.errors import CheckpointError
from tests.support.alone import assert_close, block, outcome, regression, rows
from tests.support.cluster import ROOT
from tests.support.threads import losing
from tests.support.tiers import quick
from tests.unit.test_nothing_lost import EACH_BATCH, noisy
from tests.unit.test_seeded_draws import noisy_model, normal, sampled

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
    # A claim's scratch file may vanish while it is copied.
    copy = functools.partial(shutil.copytree, folder, ignore=shutil.ignore_patterns("*.tmp"))
    return lambda number: number in numbers and copy(f"{folder}-{number}") and False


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


def test_data_in_a_new_order_is_trained_on_from_the_start(tmp_path, caplog):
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
    assert steps == 12 and "Step 1 of fit 1 is not the one" in caplog.text


def configured(crashes=False, late_label=0, scale=1, momentum=0.5, rate=0.1, start=1, between=1, epochs=3):
    """A script whose imported settings and data may differ from one run to the next. It has fits of 9 and 3 steps."""

    def program(random):
        def batches():
            for number in range(9):
                x, y = rows(4 + number % 3)
                yield x[:4], y[:4] + late_label * (number == 7)

        model = regression()
        model.compile(keras.optimizers.SGD(0.1, momentum), lambda y, out: scale * (y - out) ** 2)
        model.weights[0].assign(model.weights[0] * start)
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: rate if epoch == 2 else 0.1)
        options = {"shuffle": False, "verbose": 0, "callbacks": [EACH_BATCH, schedule]}
        first = model.fit(batches(), steps_per_epoch=3, epochs=epochs, **options).history
        model.weights[0].assign(model.weights[0] * between)
        second = model.fit(*rows(12), 4, **options).history
        if crashes:
            raise ZeroDivisionError
        return first, second, model

    return program


CHANGES = {
    "nothing": ({}, 0, "Going on with the run"),
    "a label": ({"late_label": 5}, 12, "Step 8 of fit 1 .* its data has changed"),
    "the loss": ({"scale": 2}, 12, "Step 1 of fit 1 .* the model, its loss or its optimizer has changed"),
    "the optimizer": ({"momentum": 0.6}, 12, "Step 1 of fit 1 .* its optimizer has changed"),
    "a later rate": ({"rate": 0.2}, 12, "Step 7 of fit 1 .* a rate or another variable"),
    "the first weights": ({"start": 2}, 12, "Step 1 of fit 1 .*kernel starts from other values"),
    "weights between two fits": ({"between": 2}, 3, "Step 1 of fit 2 .*kernel starts from other values"),
    "fewer epochs": ({"epochs": 2}, 9, "Step 7 of fit 1 .* the fit now ends there"),
}


@pytest.mark.parametrize("name", quick(CHANGES, "nothing", "a label", "the loss"))
def test_a_script_that_crashed_after_its_fits_never_gets_a_stale_model(tmp_path, caplog, name):
    changes, steps_left, said = CHANGES[name]
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, configured(crashes=True))
    try:
        found, steps = run(tmp_path, configured(**changes))
    except CheckpointError as error:  # The command does this by itself.
        logging.getLogger("autodist_ray").warning(error)
        found, steps = run(tmp_path, configured(**changes))
    assert_close(found, outcome(configured(**changes)))
    assert steps == steps_left and re.search(said, caplog.text), caplog.text


def test_it_trains_on_from_the_last_state_that_fits_even_if_the_script_catches_everything(tmp_path):
    def catching(random):
        with contextlib.suppress(Exception):
            return configured(late_label=5)(random)
        return 0

    run(tmp_path / "run", configured(), copying(tmp_path / "run", 9))
    with pytest.raises(CheckpointError, match="Step 8 of fit 1 .* gone back to step 6"):
        run(tmp_path / "run-9", catching)
    found, steps = run(tmp_path / "run-9", catching)
    assert_close(found, outcome(catching))
    assert steps == 3 + 3


def test_seeded_draws_go_on_where_they_were(tmp_path):
    def program(random):
        model = noisy_model(lambda x: normal(x) + sampled(x, 1))
        seeding = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 1 and tf.random.set_seed(5))
        return model.fit(
            *rows(16), 6, epochs=3, callbacks=[EACH_BATCH, seeding], shuffle=False, verbose=0
        ).history, model

    run(tmp_path / "run", program, copying(tmp_path / "run", 8))
    found, steps = run(tmp_path / "run-8", program)
    assert_close(found, outcome(program))
    assert steps == 2


def test_a_folder_that_another_run_holds_is_refused(tmp_path):
    with directory.in_use(str(tmp_path), "train.py --rate 0.1"):
        with pytest.raises(CheckpointError, match="is in use by process"):
            run(tmp_path, released, command="train.py --rate 0.2")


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
