"""An unchanged `fit` under `distribute()` with no arguments, against Keras alone on all of the machine's cores."""

import contextlib
import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import keras
import numpy as np
import ray
import tensorflow as tf

from autodist_ray import distribute
from autodist_ray.driver.balance import Balance
from autodist_ray.driver.distribute import blocks
from autodist_ray.driver.distribute.workload import LEAST_STEP_S
from benchmarks.models import TASKS, Task
from benchmarks.timing import ratio, seconds

_TURNS = 5


def _recurrent(keras):
    inputs = keras.Input((40, 32))
    hidden = keras.layers.Dropout(0.2)(keras.layers.LSTM(192, return_sequences=True)(inputs))
    return keras.Model((inputs,), keras.layers.Dense(10)(keras.layers.LSTM(192)(hidden)))


def _vision_transformer(keras):
    layers, inputs = keras.layers, keras.Input((32, 32, 3))
    hidden = layers.Reshape((64, 96))(layers.Conv2D(96, 4, 4)(inputs))
    for _ in range(3):
        normal = layers.LayerNormalization()(hidden)
        hidden = hidden + layers.MultiHeadAttention(4, 24)(normal, normal)
        wide = layers.Dense(192, "gelu")(layers.LayerNormalization()(hidden))
        hidden = hidden + layers.Dropout(0.1)(layers.Dense(96)(wide))
    return keras.Model((inputs,), layers.Dense(10)(layers.GlobalAveragePooling1D()(hidden)))


def _sequences(random):
    return (random.randn(32, 40, 32).astype("float32"),), random.randint(10, size=32)


def _small(keras):
    inputs = keras.Input((784,))
    return keras.Model((inputs,), keras.layers.Dense(10)(keras.layers.Dense(512, "relu")(inputs)))


_CASES = [
    ("MLP 784-512-10, Adam", TASKS["MLP, Adam"]._replace(model=_small), "200mbit"),
    ("MLP, Adam", TASKS["MLP, Adam"], None),
    ("two LSTMs, Adam", Task(_recurrent, _sequences, "Adam"), None),
    ("Transformer, Adam", TASKS["Transformer, Adam"], None),
    ("Transformer, Adam", TASKS["Transformer, Adam"], "200mbit"),
    ("ViT, Adam", Task(_vision_transformer, TASKS["ResNet-20, momentum"].draw, "Adam"), None),
    ("ResNet-20, momentum", TASKS["ResNet-20, momentum"], None),
]


def endless(task, times=2):
    """Its batch is that of so many hosts in the other tables."""
    data = task.data(0).unbatch().batch(times * len(task.batches(0)[0][1]), True).take(8).cache().repeat()
    # As an iterator ends, it waits for the autotuner's thread to wake, which can take as long again as the pass.
    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)


def _fit(task, times=2):
    """What takes steps on a new model."""
    model = task.model(keras)
    model.compile(task.make_optimizer(keras.optimizers), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return functools.partial(epoch_s, model, endless(task, times))


def epoch_s(model, data, steps, callbacks=(), keras=keras):
    """Without the weights' way back to the driver, which a call takes once."""
    times = []
    note = lambda epoch, logs: times.append(time.perf_counter())
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)
    model.fit(data, steps_per_epoch=steps, callbacks=[clock, *callbacks], shuffle=False, verbose=0)
    return times[1] - times[0]


def _rates(fits):
    """By name, in turns of about two seconds."""
    steps = {name: max(round(2 * 5 / fit(5)), 5) for name, fit in fits.items()}
    turns = [{name: steps[name] / fit(steps[name]) for name, fit in fits.items()} for _ in range(_TURNS)]
    return {name: [turn[name] for turn in turns] for name in fits}


def _alone(action):
    """Keras's own, though a block is open."""

    def run(*arguments):
        with blocks.on_driver():
            return action(*arguments)

    return run


def _team(run):
    return run._session.hosts.pool.team


def _on_hosts(run):
    """The program, unless the driver has been found faster."""
    return next(iter(run._session.programs), None)


def _tuning_s(run, fit):
    """Trains until `Auto` has had its say. The longest call is the one in which it did."""
    times = [seconds(fit, 2)]
    is_short = lambda program: len(times) > 2 and program.workload.step_s < LEAST_STEP_S
    while (program := _on_hosts(run)) and program.supervisor.run.is_provisional and not is_short(program):
        times.append(seconds(fit, max(round(1 / program.workload.whole_step_s), 2)))
    return max(times)


def no_arguments(testbed):
    """BENCH_MODELS, a regular expression, picks among the models."""
    with testbed.with_only(2):
        for name, task, link in _CASES:
            if re.search(os.environ.get("BENCH_MODELS", ""), name) and link in testbed.rates:
                testbed.shape(link)
                yield {"model": name, "link": link or "unshaped", **_against_keras(task)}
    testbed.shape(None)


def _against_keras(task):
    """The models are built before the block, so that the hosts cannot load TensorFlow meanwhile."""
    fits = {"keras": _alone(_fit(task)), "ours": _fit(task)}
    first, start = {"first fit, s: keras": seconds(fits["keras"], 1)}, time.perf_counter()
    with distribute() as run:
        fits["ours"](1)
        first["first fit, s: ours"] = time.perf_counter() - start
        tuning_s, rates = _tuning_s(run, fits["ours"]), _rates(fits)
        hosts = len(program.supervisor.run.team.hosts) if (program := _on_hosts(run)) else "the driver"
    speed = {"steps/s": statistics.median(rates["ours"]), "x Keras alone": ratio(rates["ours"], rates["keras"])}
    return {"hosts": hosts, **speed, **first, "tuning, s": tuning_s}


def new_model(testbed):
    small = lambda keras: keras.Sequential([keras.Input((784,)), keras.layers.Dense(32), keras.layers.Dense(10)])
    task = Task(small, lambda random: (random.randn(16, 784).astype("float32"), random.randint(10, size=16)), "Adam")
    with distribute():
        _fit(task)(1), _alone(_fit(task))(1)
        ours, theirs = zip(*((seconds(_fit(task), 1), seconds(_alone(_fit(task)), 1)) for _ in range(7)))
    yield {"seconds for a new model's first fit": statistics.median(ours), "x Keras alone": ratio(ours, theirs)}


def predicting(testbed):
    """Each host has a core."""
    task, rates = TASKS["ResNet-20, momentum"], {1: [], 2: []}
    model, x = task.model(keras), (np.random.randn(1024, 32, 32, 3).astype("float32"),)
    for _ in range(3):
        for hosts, own in rates.items():
            with distribute(scaling_config={"num_hosts": hosts, "cpus_per_replica": 1}):
                model.predict(x, verbose=0)
                own.append(len(x[0]) / seconds(functools.partial(model.predict, x, verbose=0)))
    yield {"pictures/s on two hosts": statistics.median(rates[2]), "x one host": ratio(rates[2], rates[1])}


def _pin(runner, core):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {core})


@contextlib.contextmanager
def _half_of(core):
    """Ray's workers are niced too."""
    command = ["nice", "-n", "15", "taskset", "-c", str(core), sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(command) as other:
        try:
            yield
        finally:
            other.kill()


def slow_host(testbed):
    """Each of two hosts has a core, and another process takes half of one."""
    stack = lambda layers: [*(layers.Dense(256, "relu") for _ in range(4)), layers.Dense(10)]
    draw = lambda random: (random.randn(2048, 8).astype("float32"), random.randint(10, size=2048))
    fit = _fit(Task(lambda keras: keras.Sequential([keras.Input([8]), *stack(keras.layers)]), draw, "Adam"), 4)
    cores, steps = sorted(os.sched_getaffinity(0)), 30
    ideal, equal, by_speed = [], [], []
    with distribute(scaling_config={"num_hosts": 2, "cpus_per_replica": 1}) as run:
        fit(2)
        ray.get([runner.__ray_call__.remote(_pin, core) for runner, core in zip(_team(run).runners, cores)])
        for _ in range(_TURNS):
            run._session.programs[0].supervisor.run.balance._change(None)
            with mock.patch.object(Balance, "note"):
                fit(2)
                ideal.append(fit(steps) / 0.75)
                with _half_of(cores[1]):
                    equal.append(fit(steps))
            with _half_of(cores[1]):
                fit(5 * steps)
                by_speed.append(fit(steps))
    for name, own in (("equal", equal), ("by speed", by_speed)):
        yield {"shares": name, "ms a step": statistics.median(own) / steps * 1e3, "x the ideal": ratio(own, ideal)}


def decoding(testbed):
    def load(path):
        return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), [32, 32]) / 255, 0

    def spent(fit):
        start = time.process_time(), time.perf_counter()
        fit()
        return time.process_time() - start[0], time.perf_counter() - start[1]

    def made():
        model = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Flatten(), keras.layers.Dense(10)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return lambda: model.fit(data, shuffle=False, verbose=0)

    with tempfile.TemporaryDirectory() as folder, distribute():
        paths = [f"{folder}/{number}.jpg" for number in range(64)]
        for number, path in enumerate(paths):
            smooth = tf.image.resize(np.random.RandomState(number).rand(60, 80, 3) * 255, [480, 640])
            tf.io.write_file(path, tf.io.encode_jpeg(tf.cast(smooth, tf.uint8), quality=85))
        data = tf.data.Dataset.from_tensor_slices(paths * 48).map(load, tf.data.AUTOTUNE).batch(64).prefetch(2)
        fits = made(), _alone(made())
        ours, theirs = np.array([list(map(spent, fits)) for _ in range(1 + _TURNS)])[1:].transpose(1, 2, 0)
    yield {
        "pictures/s": len(paths) * 48 / statistics.median(ours[1]),
        "x Keras alone": ratio(theirs[1], ours[1]),
        "the driver's processor time, x Keras alone": ratio(ours[0], theirs[0]),
    }
