"""What starting, snapshots, recovery and `fit` cost."""

import os
import signal
import statistics
import time
from pathlib import Path

from ray.util.queue import Queue

from autodist_ray import FailureConfig
from autodist_ray.errors import TrainingError
from autodist_ray.strategy import AllReduce
from benchmarks.peers import ray_train
from benchmarks.timing import ratio, seconds
from benchmarks.workloads import MLP, Workload
from tests.support.faults import runner_pids


def _row(what, ours, other, against):
    return {"what": what, "ours": ours, "other": other, "ratio": ours / other, "the other is": against}


def overheads(testbed):
    starts, recoveries, theirs, reports = [], [], [], []
    queues = [Queue(actor_options={"num_cpus": 0}) for _ in range(2)]
    for queue in queues:
        queue.empty()  # So that its start is not timed.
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
        start = time.perf_counter()
        with ray_train(MLP, *queues) as their_fit:
            their_fit(1)
            theirs.append(time.perf_counter() - start)
    start_s, their_start_s = statistics.median(starts), statistics.median(theirs)
    yield _row("seconds from construction to the first step", start_s, their_start_s, "TensorflowTrainer")
    yield _row("seconds to recover from a killed runner", statistics.median(recoveries), start_s, "our cold start")
    yield {"what": "seconds to report a death, with no try left", "ours": statistics.median(reports)}
    plain, compiled = MLP.trainer(AllReduce()), MLP.trainer(AllReduce(), compiled=True)
    with plain, compiled, ray_train(MLP, *queues) as their_fit:
        rounds = [
            (
                100 / seconds(plain.train, 100),
                100 / seconds(lambda: compiled.fit(steps_per_epoch=100, verbose=False)),
                100 / seconds(their_fit, 100),
            )
            for _ in range(8)
        ]
    custom, fitted, their_rate = map(statistics.median, zip(*rounds[1:]))
    yield _row("steps/s of a compiled fit", fitted, custom, "our custom step")
    yield _row("steps/s of a compiled fit", fitted, their_rate, "TensorflowTrainer with tf_keras")


def fewer_hosts(testbed):
    """From the death of one of three nodes, with no other to take its place, to the end of the next step."""
    starts, going_on = [], []
    testbed.kill(testbed.hosts[3])
    for _ in range(9):
        start = time.perf_counter()
        with MLP.trainer(AllReduce()) as trainer:
            trainer.train()
            starts.append(time.perf_counter() - start)
        with MLP.trainer(AllReduce(), 3, min_hosts=2, failure_config=FailureConfig(max_failures=1)) as trainer:
            lost = list(trainer.train())[-1]
            testbed.kill(lost)
            going_on.append(seconds(trainer.train))
        testbed.start(lost)
    testbed.start(testbed.hosts[3])
    times = map(statistics.median, (going_on, starts))
    row = _row("seconds to go on with two hosts of three", *times, "our cold start on two")
    yield {**row, "ratio": ratio(going_on, starts)}


def _processor_s(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def many_variables(testbed):
    """500 small Dense layers with Adam, up to the end of the first step."""
    for compiled in (False, True):
        start = time.perf_counter()
        with Workload((8,) * 499, 8, optimizer="Adam").trainer(AllReduce(), compiled=compiled) as trainer:
            trainer.train()
            yield {
                "1,000 variables": "compiled model" if compiled else "custom step",
                "seconds to the first step": time.perf_counter() - start,
                "processor seconds, both hosts": sum(map(_processor_s, runner_pids(trainer))),
            }
