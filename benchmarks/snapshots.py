"""What the default snapshots cost."""

import contextlib
import statistics
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras

import autodist_ray
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.strategy import AllReduce
from benchmarks.timing import ratio, seconds
from benchmarks.workloads import BATCH, LINEAR, MLP

TURN_S, TURNS = 7, 7


@contextlib.contextmanager
def _trainer(workload, failure):
    with workload.trainer(AllReduce(), failure_config=failure) as trainer:
        yield trainer.train


@contextlib.contextmanager
def _block(workload, failure):
    """On a thread of its own, so that two can be open."""
    model, scaling = workload.model(keras), {"num_hosts": 2, "use_gpu": False}
    model.compile(workload.make_optimizer(keras.optimizers), "mse")
    data = workload.data(0).take(50).rebatch(2 * BATCH).cache().repeat()
    block = autodist_ray.distribute(AllReduce(), scaling_config=scaling, failure_config=failure)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(block.__enter__).result()
        try:
            yield lambda steps: thread.submit(model.fit, data, steps_per_epoch=steps, shuffle=False, verbose=0).result()
        finally:
            thread.submit(block.__exit__, None, None, None).result()


def _compared(kind, workload):
    spent, take = [], Supervisor.take_snapshot
    timed = lambda supervisor: spent.append(seconds(take, supervisor))
    with kind(workload, None) as ours, kind(workload, {"max_failures": 0}) as without:
        count = 30
        ours(count), without(count)
        while (taken := seconds(without, count)) < 1:
            count *= 3
        count = round(count * TURN_S / taken)
        with mock.patch.object(Supervisor, "take_snapshot", timed):
            own, theirs = zip(*((seconds(ours, count), seconds(without, count)) for _ in range(TURNS)))
    return {
        "steps/s": count / statistics.median(own),
        "x without snapshots": ratio(theirs, own),
        "% of the time in snapshots": 100 * sum(spent) / sum(own),
    }


def snapshots(testbed):
    adam = MLP._replace(optimizer="Adam")
    yield {"workload": "linear regression", "through": "TFTrainer", **_compared(_trainer, LINEAR)}
    yield {"workload": "MLP, Adam", "through": "TFTrainer", **_compared(_trainer, adam)}
    yield {"workload": "MLP, Adam", "through": "distribute()", **_compared(_block, adam)}
