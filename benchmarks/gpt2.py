"""GPT-2 under `FullySharded`, against Keras alone. It needs keras-hub, and the preset in the folder BENCH_GPT2."""

import importlib.util
import os
import time

import keras
import numpy as np

from autodist_ray import distribute
from autodist_ray.strategy import FullySharded
from benchmarks import dense_memory
from benchmarks.on_the_driver import megabytes, runner_pids

_STEPS, _ROWS, _TOKENS = 5, 4, 32


def _trained():
    """The model, the loss of each step, and the seconds of the last."""
    import keras_hub

    keras.utils.set_random_seed(0)
    model = keras_hub.models.CausalLM.from_preset(os.environ["BENCH_GPT2"], preprocessor=None)
    model.compile(keras.optimizers.AdamW(5e-5), keras.losses.SparseCategoricalCrossentropy(True), jit_compile=False)
    words = np.random.RandomState(0).randint(1000, size=(_STEPS * _ROWS, _TOKENS + 1), dtype="int32")
    x = {"token_ids": words[:, :-1], "padding_mask": np.ones_like(words[:, :-1], bool)}
    noted = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: noted.append((logs["loss"], time.time())))
    model.fit(x, words[:, 1:], batch_size=_ROWS, shuffle=False, callbacks=[note], verbose=0)
    losses, times = zip(*noted)
    return model, np.array(losses), times[-1] - times[-2]


def gpt2(testbed):
    if not (importlib.util.find_spec("keras_hub") and "BENCH_GPT2" in os.environ):
        return
    idle, _ = dense_memory.peaks(1, 8, FullySharded())
    with distribute(FullySharded(), scaling_config={"num_hosts": 4}) as run:
        model, losses, seconds = _trained()
        peak = max(megabytes("VmHWM", pid) for pid in runner_pids(run))
    alone, expected, seconds_alone = _trained()
    apart = [np.abs(own.numpy() - other.numpy()) for own, other in zip(model.weights, alone.weights)]
    yield {
        "weights, MB": 4e-6 * model.count_params(),
        "a runner's peak over an idle one, MB": peak - idle,
        "largest difference in a loss": f"{np.abs(losses - expected).max():.1e}",
        "in a weight": f"{max(map(np.max, apart)):.1e}",
        "mean difference in a weight": f"{sum(map(np.sum, apart)) / model.count_params():.1e}",
        "seconds a step": seconds,
        "Keras alone": seconds_alone,
    }
