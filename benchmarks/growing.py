"""What a step costs as devices and hosts are added, on a model whose arithmetic costs nothing."""

import dataclasses
import functools
import os
import statistics
import time

import keras
import numpy as np
import psutil
import ray

from autodist_ray import distribute
from autodist_ray.data.batch import Sharding
from autodist_ray.driver.distribute.input.sharing import shares_by_host
from autodist_ray.payload.batches import ArrayRows, TensorBatch
from autodist_ray.payload.shares import Deal
from autodist_ray.protocol.frames import Writer
from autodist_ray.strategy import Auto, ResourceSpec, estimate
from benchmarks.defaults import endless, epoch_s
from benchmarks.models import SKELETON, TASKS
from benchmarks.on_the_driver import runner_pids
from benchmarks.timing import ratio, seconds

_DEVICES, _TURNS, _STEPS = 8, 5, 40
_MODELS = {"skeleton": SKELETON, "MLP, Adam": TASKS["MLP, Adam"], "Transformer, Adam": TASKS["Transformer, Adam"]}


def _compiled(task, keras, optimizers):
    model = task.model(keras)
    model.compile(task.make_optimizer(optimizers), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@ray.remote(num_cpus=0)
class Mirrored:
    def first_step_s(self, task, threads):
        """From when TensorFlow has been loaded, and the model built."""
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(threads)
        devices = [tf.config.LogicalDeviceConfiguration()] * _DEVICES
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
        import tf_keras

        with tf.distribute.MirroredStrategy([f"CPU:{number}" for number in range(_DEVICES)]).scope():
            self._model = _compiled(task, tf_keras, tf_keras.optimizers.legacy)
        self._data, self._keras, start = endless(task, _DEVICES), tf_keras, time.perf_counter()
        self._model.fit(self._data, steps_per_epoch=1, verbose=0)
        return time.perf_counter() - start

    def epoch_s(self, steps):
        return epoch_s(self._model, self._data, steps, keras=self._keras)


def devices(testbed):
    """BENCH_MODELS picks one of the models. Our seconds to the first step include starting the runner."""
    scaling = {"num_hosts": 1, "replicas_per_host": _DEVICES, "use_gpu": False}
    for name, task in _MODELS.items():
        if os.environ.get("BENCH_MODELS", "") not in name:
            continue
        # The first has TensorFlow's default threads. The second has been tuned, with one thread for each op.
        peers, steps = [Mirrored.remote() for _ in range(2)], _STEPS if task is SKELETON else _STEPS // 8
        their_first_s = min(ray.get(peer.first_step_s.remote(task, threads)) for threads, peer in enumerate(peers))
        fit = functools.partial(epoch_s, _compiled(task, keras, keras.optimizers), endless(task, _DEVICES))
        start = time.perf_counter()
        with distribute(scaling_config=scaling):
            fit(1)
            first_s = time.perf_counter() - start
            turns = [[fit(steps), *(ray.get(peer.epoch_s.remote(steps)) for peer in peers)] for _ in range(1 + _TURNS)]
        ours, theirs, tuned = zip(*turns[1:])
        for peer in peers:
            ray.kill(peer)
        yield {
            "model": name,
            "ms a step": statistics.median(ours) / steps * 1e3,
            "steps/s, x MirroredStrategy": ratio(theirs, ours),
            "x it with one thread an op": ratio(tuned, ours),
            "seconds to the first step": first_s,
            "x its seconds": first_s / their_first_s,
        }


def _processor_s(processes):
    return statistics.mean(sum(process.cpu_times()[:2]) for process in processes)


def _host_s(count):
    """A host's processor time for a step in each turn, and what was planned with."""
    fit = functools.partial(epoch_s, _compiled(SKELETON, keras, keras.optimizers), endless(SKELETON, count))
    with distribute(scaling_config={"num_hosts": count, "cpus_per_replica": 1, "use_gpu": False}) as run:
        fit(_STEPS // 4)
        runners, turns = list(map(psutil.Process, runner_pids(run))), []
        for _ in range(_TURNS):
            spent = []
            for steps in (2, 2 + _STEPS // 2):
                before = _processor_s(runners)
                fit(steps)
                spent.append(_processor_s(runners) - before)
            turns.append((spent[1] - spent[0]) / (_STEPS // 2))  # A call's own cost drops out.
        return turns, run._session.programs[0].supervisor.run


def _forecast_s(run, count):
    """A step on hosts that share no cores. With links that cost no time, that is a host's processor time."""
    cluster, step = run.measurements[:2]
    step = dataclasses.replace(
        step, compute_s=step.compute_s / cluster.crowding, compiled_s=step.compiled_s / cluster.crowding
    )
    nodes = [{"address": f"host{number}", "chief": not number, "cpus": [0]} for number in range(count)]
    resources, graph_item = ResourceSpec.from_dict({"nodes": nodes}), run.description.graph_item
    alone = dataclasses.replace(cluster, crowding=1.0, memory=float("inf"))
    found = []
    for links in ({"latency_s": 0, "bandwidth": float("inf")}, {"latency_s": 1e-4, "bandwidth": 1.2e9}):
        costs = dataclasses.replace(alone, **links)
        strategy = Auto(cluster=costs, step=step).build(graph_item, resources)
        found.append(estimate(strategy, graph_item, resources, costs, step).step_s)
    return found


def hosts(testbed):
    """The skeleton, with 4 rows a host. The forecasts are made from what two hosts have measured."""
    with testbed.with_all():
        measured = {count: _host_s(count) for count in (2, 4, 8)}
    for count in (2, 4, 8, 16, 64):
        row = {"hosts": count}
        if count in measured:
            of_host, _ = measured[count]
            row["a host's processor, ms a step"] = statistics.median(of_host) * 1e3
            row["x among 2"] = ratio(of_host, measured[2][0])
        processor_s, step_s = _forecast_s(measured[2][1], count)
        yield {**row, "forecast: processor, ms": processor_s * 1e3, "forecast: a step at 10 Gbit, ms": step_s * 1e3}


def dealing(testbed):
    """The driver's time to cut a chunk of 200 small batches and pickle it, with one replica a host."""
    arrays = ray.put((np.zeros((256, 64), "float32"), np.zeros(256, "float32")))
    kinds = {
        "arrays": lambda: ArrayRows(arrays, np.arange(256)),
        "tf.data": lambda: TensorBatch((np.zeros((256, 64), "float32"), np.zeros(256, "float32"))),
    }

    def deal(batches, count):
        deals = [Deal(Sharding(0, batch.split(count, 2), batch.rows)) for batch in batches]
        by_host = shares_by_host([[rank] for rank in range(count)], batches, deals, {})
        for shares in {id(each): each for each in by_host}.values():
            Writer().frames(("train", (shares,)))

    for name, make in kinds.items():
        batches, row = [make() for _ in range(200)], {"data": name}
        for count in (2, 8, 64):
            spent = statistics.median(seconds(deal, batches, count) for _ in range(11))
            row[f"µs a step, {count} hosts"] = spent / len(batches) * 1e6
        yield row
