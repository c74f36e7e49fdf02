"""What `distribute()` costs over `TFTrainer`, and over Keras alone."""

import statistics
import time

import keras
import numpy as np
import psutil
import tensorflow as tf

import autodist_ray
from autodist_ray.strategy import AllReduce
from benchmarks.timing import ratio, seconds
from benchmarks.workloads import BATCH, EMBEDDING, LINEAR, MLP

QUIET = {"batch_size": 2 * BATCH, "verbose": 0}
TURN_S = 3
TURNS = 11


def _block():
    return autodist_ray.distribute(AllReduce(), scaling_config={"num_hosts": 2, "use_gpu": False})


def _compiled(workload):
    model = workload.model(keras)
    model.compile(workload.make_optimizer(keras.optimizers), "mse")
    return model


def _arrays(workload, steps):
    batches = workload.data(0).take(2 * steps).as_numpy_iterator()
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


def _against_the_trainer(name, workload, steps):
    model, data = _compiled(workload), _arrays(workload, steps)
    dataset = tf.data.Dataset.from_tensor_slices(data).batch(2 * BATCH).cache()
    kinds = {"arrays": data, "tf.data": [dataset]}
    with workload.trainer(AllReduce(), compiled=True) as trainer, _block():
        trainer.train(steps)
        epochs = max(round(TURN_S / seconds(trainer.train, steps)), 1)
        fit = lambda given: model.fit(*given, epochs=epochs, **QUIET)
        turn = lambda: [seconds(trainer.train, epochs * steps), *(seconds(fit, kind) for kind in kinds.values())]
        turns = [turn() for _ in range(1 + TURNS)][1:]
    theirs, *ours = ([epochs * steps / spent for spent in own] for own in zip(*turns))
    for kind, own in zip(kinds, ours):
        rates = {"steps/s": statistics.median(own), "TFTrainer": statistics.median(theirs)}
        yield {"workload": name, "data": kind, **rates, "x TFTrainer": ratio(own, theirs)}


def distribute(testbed):
    """Whole calls of `fit` are timed, with their start and the weights' way back to the driver."""
    for case in (("linear regression", LINEAR, 1000), ("embedding", EMBEDDING, 500), ("MLP", MLP, 50)):
        yield from _against_the_trainer(*case)


def _ms_to_a_step(model, data, compiles):
    ended = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ended.append(time.perf_counter()))
    if compiles:
        model.compile("sgd", "mse")
    start = time.perf_counter()
    model.fit(*data, callbacks=[note], **QUIET)
    return 1e3 * (ended[0] - start)


def second_fit(testbed):
    data = _arrays(MLP, 10)

    def median(compiles):
        model = _compiled(MLP)
        return statistics.median([_ms_to_a_step(model, data, compiles) for _ in range(10)][1:])

    for compiles in (False, True):
        alone = median(compiles)
        with _block():
            ours = median(compiles)
        what = "after compile" if compiles else "with nothing changed"
        yield {"a later fit": what, "ms to its first step": ours, "Keras alone": alone, "ratio": ours / alone}


def held_arrays(testbed):
    """The growth of what the machine's runners hold, with shared pages counted once, in an epoch of 400 MB."""

    def megabytes():
        runners = [each for each in psutil.process_iter() if "ray::TFRunner" in each.name()]
        return sum(each.memory_full_info().pss for each in runners) / 1e6

    x, y = (np.ones((125_000, width), "float32") for width in (784, 10))
    model, seen = _compiled(MLP._replace(widths=())), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(megabytes()))
    with autodist_ray.distribute(AllReduce(), scaling_config={"num_hosts": 2, "replicas_per_host": 2}):
        for rows in (2000, len(x)):
            model.fit(x[:rows], y[:rows], callbacks=[note], **QUIET)
    size, grown = (x.nbytes + y.nbytes) / 1e6, (seen[1] - seen[0]) / 2
    yield {"MB of arrays": size, "MB more on a host of two replicas": grown, "copies": grown / size}
