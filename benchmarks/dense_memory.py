"""The memory that a dense model and a large table take under `distribute()`, with default settings."""

import os

import keras
import numpy as np

from autodist_ray import TFTrainer, distribute
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.strategy import Auto
from benchmarks.on_the_driver import forget_the_peak, megabytes, runner_pids
from benchmarks.sizes import STACK_WIDTH
from tests.support import faults

_ROWS = 64


def stack(depth, width):
    model = keras.Sequential([keras.Input([width]), *(keras.layers.Dense(width, "relu") for _ in range(depth))])
    model.compile("adam", "mse")
    return model


def peaks(depth, width, builder=None):
    """In MB, of the largest runner and of the driver. The second fit starts from the state that the first has left."""
    x = np.random.RandomState(0).rand(4 * _ROWS, width).astype("float32")
    forget_the_peak()
    with distribute(builder, scaling_config={"num_hosts": 4}) as run:
        model = stack(depth, width)
        model.fit(x, x, _ROWS, verbose=0)
        snapshot = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: run._session.programs[0].supervisor.take_snapshot()
        )
        model.fit(x, x, _ROWS, epochs=3, callbacks=[snapshot], verbose=0)
        return max(megabytes("VmHWM", pid) for pid in runner_pids(run)), megabytes("VmHWM")


def dense_memory(testbed):
    idle = peaks(1, 8)
    for depth in map(int, os.environ.get("BENCH_DEPTHS", "8 24").split()):
        runner, driver = (peak - before for peak, before in zip(peaks(depth, STACK_WIDTH), idle))
        weights = depth * STACK_WIDTH * (STACK_WIDTH + 1) * 4e-6
        yield {
            "weights, MB": weights,
            "a runner's peak over an idle one, MB": runner,
            "a runner's, x the weights": runner / weights,
            "the driver's, MB": driver,
            "the driver's, x the weights": driver / weights,
        }


def table_with_snapshots(testbed):
    """BENCH_TABLE_GB sets the table's size. Adam's state is twice as large."""
    gigabytes = float(os.environ.get("BENCH_TABLE_GB", 3.2))
    rows = int(gigabytes * 1e9 / 256)

    def model_creator():
        model = keras.Sequential([keras.Input([], dtype="int64"), ShardedEmbedding(rows, 64), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    def data_creator():
        ids = np.random.RandomState(0).randint(rows, size=_ROWS)
        return ids, (ids % 2).astype("float32")

    with TFTrainer(Auto(), None, model_creator, data_creator, scaling_config={"num_hosts": 2}) as trainer:
        trainer.train(3)
        peak, share = max(megabytes("VmHWM", pid) for pid in faults.runner_pids(trainer)), 3e3 * gigabytes / 2
        yield {"a runner's share, MB": share, "its peak, MB": peak, "less 1 GB, x the share": (peak - 1e3) / share}
