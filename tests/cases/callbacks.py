"""A use of each class in `keras.callbacks`. It gets a way to train, and returns all that must be as in Keras alone."""

import contextlib
import http.server
import io
import json
import re
import threading

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import callbacks

from autodist_ray import TFTrainer
from autodist_ray.strategy import PS
from tests.support.alone import block, rows
from tests.support.layouts import on_cpus

CASES = {}


class Scaled(keras.layers.Layer):
    """It adds a loss whose weight a callback may set, and writes a summary."""

    def build(self, shape):
        self.penalty = self.add_weight((), "zeros", trainable=False, name="penalty")

    def call(self, x, training=False):
        self.add_loss(self.penalty * keras.ops.mean(x**2))
        if training:
            tf.summary.scalar("hidden", tf.reduce_mean(x))
        return x


def make_model(config):
    dense = lambda units, name: keras.layers.Dense(
        units, kernel_initializer=keras.initializers.HeNormal(units), name=name
    )
    model = keras.Sequential([keras.Input([3]), dense(2, "a"), Scaled(name="scaled"), dense(1, "b")], name="model")
    model.compile(keras.optimizers.SGD(**{"learning_rate": 0.03, "momentum": 0.5, **config}), "mse", metrics=["mae"])
    return model


def _batches(size):
    return [tf.data.Dataset.from_tensor_slices(rows(count)).batch(size) for count in (24, 12)]


def alone(given, epochs=3, **config):
    model, (training, validation) = make_model(config), _batches(6)
    history = model.fit(training, epochs=epochs, validation_data=validation, callbacks=given, shuffle=False, verbose=0)
    return model.weights, history.history


def distributed(given, epochs=3, **config):
    with block(counts=(1, 1)):
        return alone(given, epochs, **config)


def by_trainer(given, epochs=3, **config):
    data_creator = lambda: tuple(_batches(3))
    with TFTrainer(PS(), None, make_model, data_creator, config=config, scaling_config=on_cpus(1, 1)) as trainer:
        history = trainer.fit(epochs, callbacks=given, verbose=False).metrics_dataframe
        return trainer.get_model().weights, history.drop(columns=["epoch", "step", "rows_per_s"]).to_dict("list")


def case(kind):
    return lambda function: CASES.setdefault(kind.__name__, function)


def _numbers(logs):
    return {name: float(value) for name, value in sorted((logs or {}).items())}


class Recorder(callbacks.Callback):
    """Notes every hook, with its arguments."""

    def __init__(self):
        super().__init__()
        self.heard = []
        for hook in dir(callbacks.Callback):
            if hook.startswith("on_") and not hook.startswith("on_batch"):
                setattr(self, hook, lambda *given, hook=hook, **named: self._note(hook, *given, *named.values()))

    def _note(self, hook, *given):
        plain = lambda logs: logs["outputs"] if logs and "outputs" in logs else _numbers(logs)
        self.heard.append([hook, *(each if isinstance(each, int) else plain(each) for each in given if each != {})])
        self.heard[-1] = [each for each in self.heard[-1] if not isinstance(each, dict) or each]


@case(callbacks.Callback)
def changes_take_effect_before_the_next_step(train, folder):
    class Meddler(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.get_layer("scaled").penalty.assign_add(0.05)
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * 0.9
            self.model.stop_training = int(self.model.optimizer.iterations) == 14

        def on_epoch_end(self, epoch, logs=None):
            (self.model.load_weights if epoch == 2 else self.model.save_weights)(folder / "kept.weights.h5")
            logs["own"] = float(self.model.predict(rows(2)[0], verbose=0).sum())

    return train([Meddler()], 5)


@case(callbacks.CallbackList)
def every_hook_is_called_in_order(train, folder):
    recorder = Recorder()
    train([callbacks.CallbackList([recorder])], 2)
    assert len(recorder.heard) == 2 + 2 * (2 + 2 * 4 + 2 + 2 * 2)
    return recorder.heard


@case(callbacks.BackupAndRestore)
def a_second_run_goes_on_after_a_crash(train, folder):
    crash = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (epoch - 2))
    with pytest.raises(ZeroDivisionError):
        train([callbacks.BackupAndRestore(folder / "backup"), crash], 4)
    history = callbacks.History()
    found = train([callbacks.BackupAndRestore(folder / "backup"), history], 4)
    assert history.epoch == [2, 3] and not (folder / "backup").exists()
    return found


@case(callbacks.CSVLogger)
def the_file_has_each_epoch(train, folder):
    train([callbacks.CSVLogger(folder / "log.csv")])
    return pd.read_csv(folder / "log.csv").to_dict("list")


@case(callbacks.EarlyStopping)
def the_best_weights_come_back(train, folder):
    stopping = callbacks.EarlyStopping("val_mae", mode="max", patience=2, restore_best_weights=True)
    found = train([stopping], 9)
    assert stopping.stopped_epoch < 8
    return found, stopping.best_epoch


@case(callbacks.History)
def the_history_is_kept(train, folder):
    history = callbacks.History()
    train([history])
    return history.history, history.epoch, history.params["steps"]


@case(callbacks.LambdaCallback)
def functions_hear_of_batches(train, folder):
    seen = []
    train([callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append([batch, _numbers(logs)]))], 2)
    return seen


@case(callbacks.LearningRateScheduler)
def the_rate_follows_the_schedule(train, folder):
    return train([callbacks.LearningRateScheduler(lambda epoch, rate: rate / (epoch + 1))])


@case(callbacks.ModelCheckpoint)
def models_are_saved_by_batch_and_by_epoch(train, folder):
    by_batch = callbacks.ModelCheckpoint(folder / "{epoch}-{batch}.keras", save_freq=5)
    train([by_batch, callbacks.ModelCheckpoint(folder / "best.keras", "val_loss", save_best_only=True)])
    saved = {path.name: keras.saving.load_model(path, {"Scaled": Scaled}) for path in sorted(folder.iterdir())}
    assert list(saved) == ["2-1.keras", "3-2.keras", "best.keras"]
    return {name: (model.weights, model.optimizer.variables) for name, model in saved.items()}


@case(callbacks.ProgbarLogger)
def the_bar_counts_the_steps(train, folder):
    class Shown(callbacks.ProgbarLogger):
        def set_params(self, params):
            super().set_params({**params, "verbose": 2})

    with contextlib.redirect_stdout(io.StringIO()) as shown:
        train([Shown()], 2)
    lines = re.findall(r"(\d+)/(\d+) - .*? - loss: (\S+)", shown.getvalue())
    assert len(lines) == 2
    return np.float64(lines)


@case(callbacks.ReduceLROnPlateau)
def the_rate_falls_on_a_plateau(train, folder):
    weights, history = train([callbacks.ReduceLROnPlateau(min_delta=100, patience=1, factor=0.5)], 4)
    assert history["learning_rate"][-1] < 0.01
    return weights, history


@case(callbacks.RemoteMonitor)
def a_server_hears_of_each_epoch(train, folder):
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(_numbers(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response_only(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        train([callbacks.RemoteMonitor(f"http://127.0.0.1:{server.server_port}", send_as_json=True)])
        server.shutdown()
    assert len(posts) == 3
    return posts


@case(callbacks.SwapEMAWeights)
def validation_sees_the_averages(train, folder):
    return train([callbacks.SwapEMAWeights(swap_on_epoch=True)], use_ema=True, ema_momentum=0.8)


@case(callbacks.TensorBoard)
def the_series_are_those_of_keras(train, folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train([callbacks.TensorBoard(folder, update_freq=1, histogram_freq=1, write_graph=False)], 2)
    series = {}
    for part in ("train", "validation"):
        events = EventAccumulator(str(folder / part), {"tensors": 0}).Reload()
        for tag in events.Tags()["tensors"]:
            points = [(event.step, tf.make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)]
            # A bucket's count jumps when a weight crosses its edge, so only the edges are compared.
            series[f"{part}/{tag}"] = [(step, values[:, :2] if values.ndim else values) for step, values in points]
    (hidden,) = [tag for tag in series if "hidden" in tag]
    if train is alone:  # Keras gives all of a layer's points the number of the batch that it traced, not their own.
        assert {step for step, _ in series[hidden]} == {1}
        series[hidden] = [(step, value) for (step, _), (_, value) in zip(series["train/batch_loss"], series[hidden])]
    return series


@case(callbacks.TerminateOnNaN)
def training_stops_at_the_bad_batch(train, folder):
    seen = []

    class Spoil(callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            seen.append(batch)
            if len(seen) == 6:
                self.model.get_layer("scaled").penalty.assign(np.nan)

    train([Spoil(), callbacks.TerminateOnNaN()])
    assert seen == [0, 1, 2, 3, 0, 1]
    return seen


@case(callbacks.OrbaxCheckpoint)
def orbax_saves_the_model(train, folder):
    train([callbacks.OrbaxCheckpoint(str(folder), save_freq=5, save_on_background=False)])
    model = keras.saving.load_model(str(folder), {"Scaled": Scaled})
    return model.weights, model.optimizer.variables, sorted(path.name for path in folder.iterdir())
