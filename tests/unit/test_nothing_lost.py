"""With no options set: what a model is left with after a loss, an error or a signal."""

import contextlib
import functools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.autotune import hardware
from autodist_ray.data import iterators
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.recovery import journal, snapshots
from autodist_ray.errors import CheckpointError, TrainingError
from autodist_ray.strategy import PS, AllReduce
from tests.support.alone import assert_close, block, outcome, regression, rows
from tests.support.cluster import eventually
from tests.support.layouts import on_cpus
from tests.support.threads import losing

pytestmark = pytest.mark.usefixtures("threads")
EACH_BATCH = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)


def noisy():
    layers = (
        keras.layers.Dense(4, "tanh"),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(1),
    )
    model = keras.Sequential([keras.Input([3]), *layers])
    model.compile(keras.optimizers.SGD(0.02, 0.9), "mse", metrics=["mae"])
    return model


def weights_after(steps):
    keras.utils.set_random_seed(0)
    model = regression()
    model.fit(tf.data.Dataset.from_tensor_slices(rows(40)).batch(4).repeat(), steps_per_epoch=steps, verbose=0)
    return model.get_weights()


def assert_has(model, steps):
    assert int(model.optimizer.iterations) == steps
    for ours, theirs in zip(model.get_weights(), weights_after(steps)):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def fit(steps, **options):
    """Returns the model, and the call."""
    keras.utils.set_random_seed(0)
    model, data = regression(), tf.data.Dataset.from_tensor_slices(rows(40)).batch(4).repeat()
    return model, lambda: model.fit(data, steps_per_epoch=steps, verbose=0, **options)


def trainer_of(**options):
    keras.utils.set_random_seed(0)
    data_creator = lambda: tf.data.Dataset.from_tensor_slices(rows(40)).batch(2)
    return TFTrainer(AllReduce(), None, regression(), data_creator, scaling_config=on_cpus(1, 1), **options)


def test_losses_in_training_and_in_validation_change_nothing(monkeypatch):
    def program(random):
        model, (x, y) = noisy(), rows(30)
        batches = ((x[at : at + 6], y[at : at + 6]) for _ in range(3) for at in range(0, 30, 6))
        options = {"steps_per_epoch": 5, "validation_data": rows(20), "validation_batch_size": 4, "verbose": 0}
        return (
            model.fit(batches, epochs=3, callbacks=[EACH_BATCH], **options).history,
            model.predict(x, verbose=0),
            model,
        )

    expected = outcome(program)
    with block(), losing(lambda number: number in (3, 16)), losing(lambda number: number == 2, "answer"):
        assert_close(outcome(program), expected)


def test_bad_validation_data_keeps_the_steps():
    model, run = fit(100, validation_data=(np.ones((4, 7)), np.ones((4, 1))))
    with block(), pytest.raises(ValueError, match="shape"):
        run()
    assert_has(model, 100)


def test_a_step_that_fails_between_two_updates_on_owners_keeps_the_steps_before_it():
    class Twice(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            checked = tf.debugging.check_numerics(
                self(data[0]) / tf.cast(self.optimizer.iterations - 23, "float32"), "late"
            )
            super().train_step((data[0], data[1] + 0 * checked))
            return logs

    def trained(steps, failing):
        keras.utils.set_random_seed(0)
        model = Twice([keras.Input([3]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.02, 0.9), "mse")
        with failing:
            model.fit(*rows(4 * 20), batch_size=4, steps_per_epoch=steps, shuffle=False, verbose=0)
        return model.weights, model.optimizer.variables

    expected = outcome(lambda random: trained(11, contextlib.nullcontext()))
    with block(PS()):
        assert_close(outcome(lambda random: trained(20, pytest.raises(TrainingError, match="late"))), expected)


def test_when_tries_run_out_the_model_has_the_snapshot():
    model, run = fit(30, callbacks=[EACH_BATCH])
    with block(failure_config={"max_failures": 1, "snapshot_every": 10}), losing(lambda number: number in (3, 27)):
        with pytest.raises(TrainingError, match="died"):
            run()
    assert_has(model, 20)


@pytest.mark.long
def test_a_trainer_survives_three_losses_and_then_keeps_its_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_S", 0)
    monkeypatch.setattr(journal, "_COSTS_APART", 0)
    with trainer_of() as trainer:
        with losing(lambda number: number <= 3):
            trainer.train(7)
        with losing(lambda number: True), pytest.raises(TrainingError, match="died"):
            trainer.train(2)
        with pytest.raises(TrainingError, match="still give step 7"):
            trainer.train()
    assert_has(trainer.get_model(), 7)
    with trainer_of() as second:
        second.restore(trainer.save(tmp_path))
        second.train(2)
        assert_has(second.get_model(), 9)


@pytest.mark.long
def test_a_long_call_is_stopped_for_snapshots_by_the_clock(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_S", 0.1)
    monkeypatch.setattr(journal, "_COSTS_APART", 0)
    with trainer_of() as trainer, losing(lambda number: number > 2), pytest.raises(TrainingError, match="died"):
        trainer.train(10**9)
    assert int(trainer.get_model().optimizer.iterations) == trainer.step_count > 0


def test_a_snapshot_that_finds_no_room_does_not_end_the_run(monkeypatch, caplog):
    def full(*arguments):
        raise CheckpointError("No space left on device")

    monkeypatch.setattr(snapshots, "take", full)
    with trainer_of() as trainer:
        trainer.train(3)
        assert_has(trainer.get_model(), 3)
        with losing(lambda number: True), pytest.raises(TrainingError, match="died"):
            trainer.train()
    assert "could not be taken" in caplog.text


def test_after_a_snapshot_has_failed_the_last_one_serves_and_the_next_is_tried(monkeypatch):
    take, tried = snapshots.take, []

    def failing_once(run, engine, step):
        tried.append(step)
        if len(tried) == 2:
            raise CheckpointError("No space left on device")
        return take(run, engine, step)

    monkeypatch.setattr(snapshots, "take", failing_once)
    with trainer_of(failure_config={"snapshot_every": 3}) as trainer, losing(lambda number: number == 2):
        trainer.train(8)
        assert_has(trainer.get_model(), 8)
    assert tried == [0, 3, 6]


def test_changes_that_no_snapshot_relieves_are_dropped_and_the_last_state_is_kept(monkeypatch):
    def full(*arguments):
        raise CheckpointError("No space left on device")

    monkeypatch.setattr(snapshots, "take", full)
    monkeypatch.setattr(journal, "_MOST_OVERDUE_BYTES", 0)
    model, call = fit(9, callbacks=[EACH_BATCH])
    first = model.get_weights()
    with block(failure_config={"snapshot_every": 2}), losing(lambda number: number == 7):
        with pytest.raises(TrainingError, match="died"):
            call()
    np.testing.assert_equal(model.get_weights(), first)


@pytest.mark.parametrize("kills", [5, pytest.param(20, marks=pytest.mark.long)])
def test_losses_with_progress_between_them_never_end_a_default_run(monkeypatch, kills):
    monkeypatch.setattr(journal.Journal, "is_late", True)
    model, call = fit(2 * kills + 1, callbacks=[EACH_BATCH])
    with block() as run, losing(lambda number: number % 3 == 0):
        call()
        assert run._session.programs[0].supervisor.failures == kills
    assert_has(model, 2 * kills + 1)


def test_a_number_of_failures_that_the_user_gives_counts_for_the_whole_run():
    with trainer_of(failure_config={"max_failures": 1, "snapshot_every": 1}) as trainer:
        with losing(lambda number: number in (2, 5)), pytest.raises(TrainingError, match="died"):
            trainer.train(9)


def test_a_loss_at_every_try_ends_a_default_run():
    with trainer_of() as trainer, losing(lambda number: True) as tries, pytest.raises(TrainingError, match="died"):
        trainer.train()
    assert len(tries) == 4


def test_predictions_keep_nothing_and_no_call_is_run_again():
    class Counting(keras.layers.Layer):
        def build(self, shape):
            self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            return x + self.count.assign_add(1.0)

    def program(random):
        model, (x, y) = keras.Sequential([keras.Input([3]), keras.layers.Dense(1), Counting()]), rows(24)
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        model.fit(x, y, 4, verbose=0)
        return [model.predict(x, 4, verbose=0, callbacks=[hook]) for _ in range(3)], model

    hook = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda *_, **__: None)
    expected = outcome(program)
    with block(), losing(lambda number: number == 15, "answer") as answers, losing(lambda number: False) as trained:
        assert_close(outcome(program), expected)
    assert len(answers) == 3 * 6 + 1
    assert sum(steps[0].length for _, steps, *_ in trained) == 6


def test_the_batches_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(journal, "LEAST_BYTES", 2000)
    monkeypatch.setattr(journal, "_STATES_KEPT", 0)
    kept = []
    count = lambda *_, **__: kept.append(len(distribution._session.programs[0].supervisor._journal.entries))
    with block() as distribution:
        fit(100, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=count)])[1]()
    assert 0 < max(kept) <= 2000 // (4 * 4 * 4)


@pytest.fixture
def sigterm_at_chunk():
    """Sends it while that chunk is on the hosts."""
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield lambda wanted: losing(lambda number: number == wanted and os.kill(os.getpid(), signal.SIGTERM))
    signal.signal(signal.SIGTERM, before)


def test_sigterm_ends_the_step_and_keeps_the_weights(sigterm_at_chunk):
    model, run = fit(30, callbacks=[EACH_BATCH])
    with block(), sigterm_at_chunk(7), pytest.raises(SystemExit) as caught:
        run()
    assert caught.value.code == 143 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_has(model, 7)


def test_the_scripts_own_handler_sees_a_whole_step_and_stops_the_fit(sigterm_at_chunk):
    def handler(*details):
        seen.append(int(model.optimizer.iterations))
        model.stop_training = True

    (model, run), seen = fit(30, callbacks=[EACH_BATCH]), []
    signal.signal(signal.SIGTERM, handler)
    with block(), sigterm_at_chunk(7):
        run()
    assert seen == [7] and signal.getsignal(signal.SIGTERM) is handler
    assert_has(model, 7)


@pytest.mark.parametrize(("chunk", "callbacks"), [(14, [EACH_BATCH]), (2, [])])
def test_a_trainers_fit_saves_on_sigterm_and_goes_on_from_there(sigterm_at_chunk, tmp_path, chunk, callbacks):
    options = {"storage_path": tmp_path, "name": "run", "resume_from_checkpoint": "auto", "verbose": False}
    with trainer_of() as trainer, sigterm_at_chunk(chunk), pytest.raises(SystemExit):
        trainer.fit(3, callbacks=callbacks, **options)
    assert (tmp_path / f"run/checkpoint-{13 if callbacks else 20}").exists()
    with trainer_of() as trainer:
        assert trainer.fit(3, **options).metrics_dataframe["step"].tolist() == [10, 20, 30]
        assert_has(trainer.get_model(), 30)


def test_two_threads_each_have_a_block(monkeypatch):
    calls, both, run = [], threading.Barrier(2), Program.run
    monkeypatch.setattr(
        Program, "run", lambda program, *rest: calls.append(program.firsts[0].tracing.model) or run(program, *rest)
    )
    meeting = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: both.wait(60))
    fits = [fit(steps, epochs=2, callbacks=[meeting]) for steps in (3, 5)]

    def work(pair):
        with block(counts=(1, 1)):
            pair[1]()

    list(ThreadPoolExecutor(2).map(work, fits))
    for (model, _), steps in zip(fits, (6, 10)):
        assert_has(model, steps)
        assert calls.count(model) >= 2


def test_a_fit_that_was_wrapped_earlier_runs_on_the_cluster(monkeypatch):
    original, logged = keras.Model.fit, []

    def autolog(model, *args, **kwargs):
        listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logged.append(batch))
        return original(model, *args, **kwargs, callbacks=[listener])

    monkeypatch.setattr(keras.Model, "fit", functools.wraps(original)(autolog), raising=False)
    model, run = fit(4)
    with block(), losing(lambda number: False) as chunks:
        run()
    assert logged == [0, 1, 2, 3] and len(chunks) == 4
    monkeypatch.undo()
    assert_has(model, 4)


def test_an_iterator_that_is_slow_to_end_holds_up_no_other():
    class Iterator:
        def __init__(self, delay):
            self.delay = delay

        def __del__(self):
            self.delay.wait(60)
            ended.append(self.delay)

    slow, quick, ended = threading.Event(), threading.Event(), []
    quick.set()
    for delay in (slow, quick):
        iterators._disposal().put([Iterator(delay)])
    assert eventually(lambda: ended == [quick], 20)
    slow.set()


@pytest.mark.long
def test_many_small_predictions_leave_no_threads():
    model, count = regression(), lambda: len(os.listdir("/proc/self/task"))
    with block(counts=(1,)):
        predict = lambda calls: [model.predict(rows(4)[0], verbose=0) for _ in range(calls)]
        predict(10)
        before = count()
        predict(50)
        assert eventually(lambda: count() <= before + 8, 10)


def test_each_timed_copy_is_of_a_new_tensor(monkeypatch):
    copied, identity = [], tf.identity
    monkeypatch.setattr(hardware.tf, "identity", lambda tensor: copied.append(tensor) or identity(tensor))
    monkeypatch.setattr(hardware, "_sample_update", lambda step: (time.monotonic, 1))
    monkeypatch.setattr(hardware.tf_internals, "memory_limits", lambda: {"CPU:0": 1 << 30})
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda name: {"current": 0})
    assert hardware.devices(["CPU:0"], "CPU:0", None, 0).host_bandwidth > 0
    assert len(set(map(id, copied))) == len(copied) > 3


def test_a_replica_that_never_had_rows_passes_a_check_of_its_mask():
    def step(w, optimizer, ids):
        tf.Assert(tf.reduce_all(tf.reduce_any(ids != 0, axis=1)), ["A row is all masked."])
        optimizer.apply([tf.reduce_mean(tf.cast(ids, tf.float32))], [w])
        return w * tf.cast(ids[0, 0], tf.float32)

    data_creator = lambda context: tf.data.Dataset.from_tensors([[2, 4]]).take(1 - context.rank)
    model_creator = lambda: (tf.Variable(0.0), keras.optimizers.SGD(1.0))
    with TFTrainer(AllReduce(), step, model_creator, data_creator, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train()
        assert trainer.get_model()[0].numpy() == -3
