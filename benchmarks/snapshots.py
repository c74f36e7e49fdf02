"""What the default snapshots cost."""

import contextlib
import statistics
import time
from unittest import mock

import keras

import autodist_ray
from autodist_ray.driver import snapshots as taking
from autodist_ray.strategy import AllReduce
from benchmarks.timing import ratio, seconds
from benchmarks.workloads import BATCH, LINEAR, MLP

TURN_S, TURNS = 12, 5


@contextlib.contextmanager
def _trainer(workload, failure):
    with workload.trainer(AllReduce(), failure_config=failure) as trainer:
        yield trainer.train


@contextlib.contextmanager
def _block(workload, failure):
    """It opens a block for each turn, since an inner block would take the hosts of an outer one."""
    model, scaling = workload.model(keras), {"num_hosts": 2, "use_gpu": False}
    model.compile(workload.make_optimizer(keras.optimizers), "mse")
    data = workload.data(0).take(50).rebatch(2 * BATCH).cache().repeat()
    with autodist_ray.distribute(AllReduce(), scaling_config=scaling, failure_config=failure):
        yield lambda steps: model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)


def _turn(kind, workload, failure):
    """Steps a second, and the share of the time that went to snapshots."""
    spent, take = [], taking.take

    def timed(*arguments):
        start = time.perf_counter()
        snapshot = take(*arguments)
        spent.append(time.perf_counter() - start)
        return snapshot

    with kind(workload, failure) as train, mock.patch.object(taking, "take", timed):
        train(30)
        count = 30
        while (taken := seconds(train, count)) < 1:
            count *= 3
        count, spent[:] = round(count * TURN_S / taken), []
        taken = seconds(train, count)
    return count / taken, sum(spent) / taken


def snapshots(testbed):
    adam = MLP._replace(optimizer="Adam")
    for name, workload, kind in (
        ("linear regression", LINEAR, _trainer),
        ("MLP, Adam", adam, _trainer),
        ("MLP, Adam", adam, _block),
    ):
        turns = [(*_turn(kind, workload, None), _turn(kind, workload, {"max_failures": 0})[0]) for _ in range(TURNS)]
        ours, shares, without = zip(*turns)
        yield {
            "workload": name,
            "through": "TFTrainer" if kind is _trainer else "distribute()",
            "steps/s": statistics.median(ours),
            "x without snapshots": ratio(ours, without),
            "% of the time in snapshots": 100 * statistics.mean(shares),
        }
