"""`FullySharded` on four hosts: its memory and its speed against PyTorch's FSDP2, and a model of 1.3 GB."""

import importlib.util
import os
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import psutil
import ray
import tensorflow as tf

from autodist_ray import TFTrainer, distribute
from autodist_ray.strategy import FullySharded
from benchmarks import dense_memory
from benchmarks.models import TASKS
from benchmarks.on_the_driver import forget_the_peak, megabytes, runner_pids
from benchmarks.real import TorchWorker
from benchmarks.sizes import STACK_DEPTH, STACK_WIDTH
from benchmarks.timing import rates_in_turns, ratio

_HOSTS, _TURNS = 4, 7
_HAS_TORCH = bool(importlib.util.find_spec("torch"))


class FSDP2:
    """It is fastest with the C library's defaults, and smallest if that maps each large block by itself."""

    def __init__(self, hosts, saves_memory=False):
        environment = {"env_vars": {"MALLOC_MMAP_THRESHOLD_": "1048576"}} if saves_memory else None
        self._workers = [
            TorchWorker.options(resources={f"node:{host}": 0.001}, runtime_env=environment).remote() for host in hosts
        ]
        address = ray.get(self._workers[0].address.remote(hosts[0]))
        ray.get([worker.join.remote(address, rank, _HOSTS) for rank, worker in enumerate(self._workers)])

    def contender(self, name, batches_of):
        ray.get([worker.prepare_sharded.remote(name, batches_of(rank)) for rank, worker in enumerate(self._workers)])
        return lambda count: ray.get([worker.run.remote(count) for worker in self._workers])

    def peak(self):
        pids = ray.get([worker.__ray_call__.remote(lambda _: os.getpid()) for worker in self._workers])
        return max(megabytes("VmHWM", pid) for pid in pids)


def _rows(count, rank, width=STACK_WIDTH):
    x = np.random.RandomState(rank).rand(count, width).astype("float32")
    return [((x,), x)]


def sharded_memory(testbed):
    row = {"weights, MB": STACK_DEPTH * STACK_WIDTH * (STACK_WIDTH + 1) * 4e-6}
    idle, peaks = dense_memory.peaks(1, 8, FullySharded()), dense_memory.peaks(STACK_DEPTH, STACK_WIDTH, FullySharded())
    row["a runner's peak over an idle one, MB"], row["the driver's, MB"] = np.subtract(peaks, idle).tolist()
    if _HAS_TORCH:
        peer = FSDP2(testbed.hosts, saves_memory=True)
        peer.contender("small stack", lambda rank: _rows(16, rank, 8))(3)
        before = peer.peak()
        peer.contender("stack", lambda rank: _rows(16, rank))(5)
        row["FSDP2's, MB"] = peer.peak() - before
    yield row


def sharded_speed(testbed):
    """BENCH_MODELS picks among the rows, by a part of their name."""
    transformer = TASKS["Transformer, Adam"]
    stack = lambda: dense_memory.stack(STACK_DEPTH, STACK_WIDTH)
    cases = {
        "Dense layers, 16 rows a host": ("stack", stack, lambda rank: _rows(16, rank)),
        "Dense layers, 512 rows a host": ("stack", stack, lambda rank: _rows(512, rank)),
        "Transformer": ("transformer", transformer.compiled, transformer.batches),
    }
    peer = FSDP2(testbed.hosts) if _HAS_TORCH else None
    for title, (name, model_creator, batches_of) in cases.items():
        if os.environ.get("BENCH_MODELS", "") not in title:
            continue

        def data_creator(context, batches_of=batches_of):
            stacked = tf.nest.map_structure(lambda *parts: np.stack(parts), *batches_of(context.rank))
            return tf.data.Dataset.from_tensor_slices(stacked).repeat()

        scaling = {"num_hosts": _HOSTS, "use_gpu": False, "cpus_per_replica": 1}
        with TFTrainer(FullySharded(), None, model_creator, data_creator, scaling_config=scaling) as trainer:
            others = {"FSDP2": peer.contender(name, batches_of)} if peer else {}
            rates = rates_in_turns({"ours": trainer.train, **others}, _TURNS, 1.0)
        row = {"model": title, "steps/s": statistics.median(rates["ours"])}
        yield {**row, "x FSDP2": ratio(rates["ours"], rates["FSDP2"])} if peer else row


def sharded_large(testbed):
    """Ten times the Dense layers. A host is lost in the second `fit`, and nothing replaces it."""
    idle_runner, idle_driver = dense_memory.peaks(1, 8, FullySharded())
    x, peaks, start = _rows(16 * _HOSTS, 0)[0][1], [], time.perf_counter()
    forget_the_peak()

    def row(after, run):
        nonlocal start
        peaks.extend(megabytes("VmHWM", pid) for pid in runner_pids(run))
        raylets = [each.pid for each in psutil.process_iter() if each.name() == "raylet" and each.status() != "zombie"]
        seconds, start = time.perf_counter() - start, time.perf_counter()
        return {
            "after": after,
            "seconds": seconds,
            "a runner's peak so far over an idle one, MB": max(peaks) - idle_runner,
            "the driver's, MB": megabytes("VmHWM") - idle_driver,
            "a raylet's whole peak, MB": max(megabytes("VmHWM", pid) for pid in raylets),
        }

    def lose_a_host(epoch, logs):
        if epoch == 1:
            peaks.extend(megabytes("VmHWM", pid) for pid in runner_pids(run))
            testbed.kill(testbed.hosts[-1])

    scaling = {"num_hosts": _HOSTS, "min_hosts": _HOSTS - 1}
    with tempfile.TemporaryDirectory() as folder, distribute(FullySharded(), scaling_config=scaling) as run:
        model = dense_memory.stack(10 * STACK_DEPTH, STACK_WIDTH)
        model.fit(x, x, len(x), epochs=2, verbose=0)
        yield row("making it, and two steps", run)
        model.fit(x, x, len(x), epochs=3, callbacks=[keras.callbacks.LambdaCallback(lose_a_host)], verbose=0)
        yield row("losing a host, and three steps", run)
        loss = model.evaluate(x, x, len(x), verbose=0)
        model.save(Path(folder, "model.keras"))
        yield row("model.save", run)
        loaded = keras.models.load_model(Path(folder, "model.keras"))
        np.testing.assert_allclose(loaded.evaluate(x, x, len(x), verbose=0), loss, rtol=1e-5)
        np.testing.assert_equal(int(loaded.optimizer.iterations), 5)
        yield row("load_model, and evaluate", run)
    testbed.start(testbed.hosts[-1])
