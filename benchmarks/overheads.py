"""What starting, snapshots, recovery and `fit` cost."""

import os
import signal
import statistics
import tempfile
import time

from autodist_ray import FailureConfig
from autodist_ray.errors import TrainingError
from autodist_ray.strategy import AllReduce
from benchmarks.peers import ray_train
from benchmarks.timing import seconds
from benchmarks.workloads import BATCH, MLP
from tests.support.faults import runner_pids


def _row(what, ours, other, against):
    return {"what": what, "ours": ours, "other": other, "ratio": ours / other, "the other is": against}


def overheads(testbed):
    starts, recoveries, theirs, reports = [], [], [], []
    for _ in range(3):
        start = time.perf_counter()
        with MLP.trainer(AllReduce(), failure_config=FailureConfig(max_failures=1)) as trainer:
            trainer.train()
            starts.append(time.perf_counter() - start)
            os.kill(runner_pids(trainer)[1], signal.SIGKILL)
            recoveries.append(seconds(trainer.train))
            os.kill(runner_pids(trainer)[1], signal.SIGKILL)
            start = time.perf_counter()
            try:
                trainer.train()
            except TrainingError:
                reports.append(time.perf_counter() - start)
        with tempfile.TemporaryDirectory() as folder:
            theirs.append(ray_train(MLP, folder, 100))
    start_s, (their_start_s, their_rate) = statistics.median(starts), map(statistics.median, zip(*theirs))
    yield _row("seconds from construction to the first step", start_s, their_start_s, "TensorflowTrainer")
    yield _row("seconds to recover from a killed runner", statistics.median(recoveries), start_s, "our cold start")
    yield {"what": "seconds to report a death, with no try left", "ours": statistics.median(reports)}
    plain, compiled = MLP.trainer(AllReduce()), MLP.trainer(AllReduce(), compiled=True)
    with plain, compiled, MLP.trainer(AllReduce(), failure_config=FailureConfig(max_failures=1)) as protected:
        rounds = [
            (
                100 / seconds(plain.train, 100),
                100 / seconds(protected.train, 100),
                compiled.fit(steps_per_epoch=100, verbose=False).metrics["rows_per_s"] / (2 * BATCH),
            )
            for _ in range(11)
        ]
    custom, with_snapshots, fitted = map(statistics.median, zip(*rounds))
    yield _row("steps/s with default snapshots", with_snapshots, custom, "without them")
    yield _row("steps/s of a compiled fit", fitted, custom, "our custom step")
    yield _row("steps/s of a compiled fit", fitted, their_rate, "TensorflowTrainer with tf_keras")
