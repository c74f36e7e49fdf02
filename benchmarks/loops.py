"""What waits for every step, a loop of the script's own or a batch hook, against `fit` on the same hosts."""

import functools
import os
import re
import statistics
import time

import keras
import tensorflow as tf

from autodist_ray import distribute
from autodist_ray.strategy import AllReduce
from benchmarks.defaults import endless, epoch_s
from benchmarks.models import TASKS
from benchmarks.timing import ratio

_TURNS, _TURN_S, _WARMING_STEPS = 9, 4, 20


def _contenders(task):
    """Each takes so many steps and gives their seconds. A fit's are without the weights' way back, as a loop's are."""
    import tf_keras

    data = endless(task)
    fitted, looped = task.model(keras), task.model(keras)
    fitted.compile(task.make_optimizer(keras.optimizers), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    step = tf.function(functools.partial(task.step, looped, task.make_optimizer(keras.optimizers)))

    fit = functools.partial(epoch_s, fitted, data)
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logs["loss"])

    def loop(steps):
        start, total = time.perf_counter(), 0.0
        for batch in data.take(steps):
            total += step(batch)
        return time.perf_counter() - start

    inner_step = functools.partial(task.step, task.model(keras), task.make_optimizer(keras.optimizers))

    @tf.function
    def epoch(batches):
        total = 0.0
        for batch in batches:
            total += inner_step(batch)
        return total

    def inner_loop(steps):
        start = time.perf_counter()
        epoch(data.take(steps))
        return time.perf_counter() - start

    older = task.model(tf_keras)
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    older.compile(task.make_optimizer(tf_keras.optimizers.legacy), loss)

    def older_fit(steps):
        start = time.perf_counter()
        older.fit(data, steps_per_epoch=steps, verbose=0)
        return time.perf_counter() - start

    return {
        "fit": fit,
        "a loop of one's own": loop,
        "fit with a batch hook": functools.partial(fit, callbacks=[hook]),
        "a loop inside a function": inner_loop,
        "tf_keras's fit": older_fit,
    }


def own_loop(testbed):
    for name in ("MLP, Adam", "Transformer, Adam"):
        if re.search(os.environ.get("BENCH_MODELS", ""), name):
            with distribute(AllReduce(), scaling_config={"num_hosts": 2, "cpus_per_replica": 1}):
                contenders = _contenders(TASKS[name])
                for run in contenders.values():
                    run(_WARMING_STEPS)
                steps = round(_TURN_S * _WARMING_STEPS / contenders["fit"](_WARMING_STEPS))
                turns = [{who: steps / run(steps) for who, run in contenders.items()} for _ in range(_TURNS)]
            rates = {who: [turn[who] for turn in turns] for who in contenders}
            for who in list(contenders)[1:]:
                speed = {"steps/s": statistics.median(rates[who]), "x fit": ratio(rates[who], rates["fit"])}
                yield {"model": name, "under": who, **speed}
