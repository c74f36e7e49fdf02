"""Seeded faults. `python -m tests.support.faults ROUNDS` runs many, and prints the tally."""

import collections
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import ray
import tensorflow as tf

from autodist_ray import FailureConfig
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.strategy import PartitionedPS
from tests.support import noisy
from tests.support.cluster import LoopbackCluster, eventually, everything_is_free, is_running
from tests.support.layouts import on_cpus

STEPS, SAVE_AT = 24, 12
# By index among the hosts: the chief, another replica, and a host that only owns variables.
FAULTS = {"kill the chief": 0, "kill a runner": 1, "kill an owner": 2, "kill a node": 1, "freeze a runner": 1}
SCALING = on_cpus(1, 1, 0)


def runner_pids(trainer):
    return ray.get(
        [runner.__ray_call__.remote(lambda _: os.getpid()) for runner in trainer._supervisor.run.team.runners]
    )


def pause(folder):
    """Wait until the file `go` exists, and say so with the file `reached`."""
    Path(folder, "reached").touch()
    while not Path(folder, "go").exists():
        time.sleep(0.01)


def pausing_step(folder, at):
    def pause_if_due(count):
        if count == at:
            pause(folder)

    counter = []

    def step(model, batch):
        counter[:] = counter or [tf.Variable(0, trainable=False)]
        tf.numpy_function(pause_if_due, [counter[0].assign_add(1)], [])
        return noisy.train_step(model, batch)

    return step


def unbroken_weights():
    with noisy.trainer(PartitionedPS(), SCALING, seed=1) as trainer:
        trainer.train(STEPS)
        return trainer.get_model().get_weights()


def run_round(cluster, fault, at, expected):
    """`at` is a step, or None for the middle of a save."""
    failure = FailureConfig(max_failures=1, snapshot_every=5, timeout_s=5 if fault.startswith("freeze") else 60)
    with tempfile.TemporaryDirectory() as folder:
        step = pausing_step(folder, at or -1)
        with noisy.trainer(PartitionedPS(), SCALING, step, seed=1, failure_config=failure) as trainer:
            pids, host = runner_pids(trainer), trainer._supervisor.run.team.hosts[FAULTS[fault]].node.address

            def strike():
                if fault == "kill a node":
                    cluster.remove(cluster.nodes[host], abruptly=True)
                    cluster.nodes[host] = cluster.add(host)
                else:
                    os.kill(pids[FAULTS[fault]], signal.SIGSTOP if fault.startswith("freeze") else signal.SIGKILL)
                Path(folder, "go").touch()

            def pause_once_created(place, create=Folder.create):
                create(place)
                if not at:
                    pause(folder)

            def run():
                trainer.train(SAVE_AT)
                with mock.patch.object(Folder, "create", pause_once_created):
                    saved = trainer.save(folder)
                trainer.train(STEPS - SAVE_AT)
                return saved

            with ThreadPoolExecutor() as pool:
                running = pool.submit(run)
                assert eventually(Path(folder, "reached").exists)
                strike()
                path = running.result()
            assert (trainer._supervisor.failures, trainer.step_count) == (1, STEPS)
            np.testing.assert_equal(trainer.get_model().get_weights(), expected)
            trainer.restore(path)
            trainer.train(STEPS - SAVE_AT)
            np.testing.assert_equal(trainer.get_model().get_weights(), expected)
            pids += runner_pids(trainer)
    assert everything_is_free()
    assert eventually(lambda: not any(map(is_running, pids)))


def draw(seed):
    """The faults take turns, so that a few rounds cover all."""
    chance = random.Random(seed)
    return list(FAULTS)[seed % len(FAULTS)], None if chance.random() < 0.3 else chance.randint(1, STEPS)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401

    tally, started = collections.Counter(), LoopbackCluster()
    try:
        weights = unbroken_weights()
        for number in range(int(sys.argv[1])):
            kind, when = draw(number)
            run_round(started, kind, when, weights)
            tally[kind, "in a step" if when else "during a save"] += 1
            print(f"round {number}: {kind} at {when or 'the save'}: same weights, all freed", flush=True)
    finally:
        started.close()
        print(*sorted(tally.items()), sep="\n")
