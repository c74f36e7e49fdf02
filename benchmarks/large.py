"""A table that is larger than any host's part of the machine."""

import os
import re
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

from autodist_ray import Predictor, TFTrainer
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.strategy import Auto
from benchmarks.timing import steps_per_s
from benchmarks.workloads import BATCH, EMBEDDING, IDS
from tests.support.faults import runner_pids

_ROW_BYTES = 256


def _creator(rows, optimizer):
    def model_creator():
        table = ShardedEmbedding(rows, _ROW_BYTES // 4, sparse_updates=True)
        layers = table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([IDS], dtype="int32"), *layers])
        model.compile(optimizer, "mse")
        return model

    return model_creator


def _trainer(rows, optimizer, hosts):
    data = lambda context: EMBEDDING._replace(tables=((rows, 1),)).data(context.rank).map(lambda x, y: (x[0], y))
    return TFTrainer(Auto(), None, _creator(rows, optimizer), data, scaling_config={"num_hosts": hosts})


def _peak(pids):
    return 1024 * max(int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids)


def large_table(testbed):
    """BENCH_TABLE_GB sets the table's size. Adagrad's state is as large again."""
    rows, ids = int(float(os.environ.get("BENCH_TABLE_GB", 8)) * 1e9 / _ROW_BYTES), np.zeros([BATCH, IDS], "int32")
    with _trainer(4000, "adagrad", 4) as trainer:
        trainer.train(50)
        idle = _peak(runner_pids(trainer))
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()

    def row(what, trainer=None):
        nonlocal start
        found = {"after": what, "seconds": time.perf_counter() - start, "the driver's peak, MB": _peak(["self"]) / 1e6}
        if trainer:
            pids = runner_pids(trainer)
            share = 2 * rows * _ROW_BYTES / len(pids)
            found.update(
                {"a runner's peak, MB": _peak(pids) / 1e6, "less an idle one, x share": (_peak(pids) - idle) / share}
            )
        start = time.perf_counter()
        return found

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        with _trainer(rows, "adagrad", 4) as trainer:
            yield row("starting on 4 hosts", trainer)
            trainer.train(200)
            yield row("200 steps", trainer)
            saved = trainer.save(f"file://{folder}")
            yield row("saving", trainer)
        with _trainer(rows, "adagrad", 3) as trainer:
            trainer.restore(saved)
            trainer.train(50)
            yield row("starting on 3 hosts, restoring, and 50 steps", trainer)
        Predictor(saved, _creator(rows, "adagrad")).predict(ids + np.random.randint(rows, size=ids.shape))
        yield row("predicting")


def larger_table(testbed):
    trainers = {rows: _trainer(rows, "adam", 2) for rows in (100_000, 10_000_000)}
    for rows, rate in steps_per_s({rows: trainer.train for rows, trainer in trainers.items()}, 11).items():
        with trainers[rows] as trainer:
            sent = max(trainer.profile(20).bytes_sent.values())
            yield {"table rows": rows, "ms a step": 1e3 / rate, "kB sent a step": sent / 1e3}
