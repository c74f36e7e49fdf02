"""The driver's memory under `distribute()`: with data that is streamed, and with a large table."""

import os
import re
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import ray
import tensorflow as tf

from autodist_ray import distribute
from autodist_ray.common import process
from autodist_ray.layers import ShardedEmbedding

_TWO_HOSTS = {"num_hosts": 2}


def megabytes(field, pid="self"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def forget_the_peak():
    """Pages that an earlier section has left could otherwise make room, and hide growth."""
    process.trim_heap()
    process.drop_store_pages()
    Path("/proc/self/clear_refs").write_text("5")


def runner_pids(run):
    return ray.get([each.__ray_call__.remote(lambda _: os.getpid()) for each in run._session.hosts.pool.team.runners])


def streamed(testbed):
    model = keras.Sequential([keras.Input([784]), keras.layers.Dense(32), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    batch = lambda number: (tf.random.stateless_uniform([64, 784], [number, 0]), tf.ones([64, 1]))
    with distribute(scaling_config=_TWO_HOSTS) as run:
        forget_the_peak()
        for steps in (2_000, 10_000, 2_000, 10_000):
            model.fit(tf.data.Dataset.range(steps).map(batch), shuffle=False, verbose=0)
            runner = max(megabytes("RssAnon", pid) for pid in runner_pids(run))
            yield {
                "steps": steps,
                "MB of data": steps * 64 * 785 * 4 / 1e6,
                "the driver's peak so far, MB": megabytes("VmHWM"),
                "a runner's heap afterwards, MB": runner,
            }


def _recommender(rows):
    model = keras.Sequential([keras.Input([], dtype="int64"), ShardedEmbedding(rows, 64), keras.layers.Dense(1)])
    model.compile("adagrad", "mse")
    return model


def table_on_the_driver(testbed):
    """BENCH_TABLE_GB sets the table's size. Adagrad's state is as large again."""
    rows = int(float(os.environ.get("BENCH_TABLE_GB", 2)) * 1e9 / 256)
    ids = np.random.randint(rows, size=6400)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, distribute(scaling_config=_TWO_HOSTS):
        _recommender(100).fit(ids % 100, ids % 2, verbose=0)
        forget_the_peak()
        before, start = megabytes("VmRSS"), time.perf_counter()

        def row(what):
            grown = megabytes("VmHWM") - before
            sizes = {"the driver's peak has grown by, MB": grown, "x the table": grown / (rows * 256e-6)}
            return {"after": what, "seconds so far": time.perf_counter() - start, **sizes}

        model = _recommender(rows)
        model.fit(ids, ids % 2, verbose=0)
        yield row("making it, and 200 steps")
        model.save(f"{folder}/model.keras")
        yield row("saving")
        loaded = keras.models.load_model(f"{folder}/model.keras")
        np.testing.assert_array_equal(loaded(ids[:64]), model(ids[:64]))
        yield row("loading")
