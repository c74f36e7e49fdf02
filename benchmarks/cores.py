"""One host with all of the machine's cores, against one thread and against Keras alone."""

import contextlib
import os
import re
import statistics

from autodist_ray import TFTrainer
from autodist_ray.strategy import AllReduce
from benchmarks.models import TASKS, Task
from benchmarks.timing import rates_in_turns, ratio

_TURNS = 7


def _small(keras):
    inputs = keras.Input((784,))
    return keras.Model((inputs,), keras.layers.Dense(10)(inputs))


def _recurrent(keras):
    inputs = keras.Input((784,))
    hidden = keras.layers.LSTM(192, return_sequences=True)(keras.layers.Reshape((28, 28))(inputs))
    return keras.Model((inputs,), keras.layers.Dense(10)(keras.layers.LSTM(192)(hidden)))


_TASKS = {
    "one Dense layer, momentum": Task(_small, TASKS["MLP, Adam"].draw, "SGD"),
    "two LSTMs, Adam": Task(_recurrent, TASKS["MLP, Adam"].draw, "Adam"),
    **{name: TASKS[name] for name in ("MLP, Adam", "Transformer, Adam", "ResNet-20, momentum")},
}


def _keras_alone(task):
    """Its step function, without what `fit` adds to each step."""
    model, batches = task.compiled(), iter(task.data(0))
    model.make_train_function()
    return lambda steps: [model.train_function(batches) for _ in range(steps)]


def one_host(testbed):
    """BENCH_MODELS, a regular expression, picks among the models."""
    for name in filter(re.compile(os.environ.get("BENCH_MODELS", "")).search, _TASKS):
        task = _TASKS[name]
        creators = task.compiled, lambda task=task: task.data(0)
        with contextlib.ExitStack() as stack:
            contenders = {"keras": _keras_alone(task)}
            for cpus in (None, 1):
                scaling = {"num_hosts": 1, "use_gpu": False, "cpus_per_replica": cpus}
                contenders[cpus] = stack.enter_context(
                    TFTrainer(AllReduce(), None, *creators, scaling_config=scaling)
                ).train
            rates = rates_in_turns(contenders, _TURNS, 0.7)
        yield {
            "model": name,
            "steps/s": statistics.median(rates[None]),
            "x one thread": ratio(rates[None], rates[1]),
            "x Keras alone": ratio(rates[None], rates["keras"]),
        }
