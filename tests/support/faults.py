"""Seeded faults. `python -m tests.support.faults ROUNDS` runs many, and prints the tally."""

import collections
import contextlib
import ctypes
import itertools
import os
import random
import signal
import socket
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import psutil
import ray
import tensorflow as tf

from autodist_ray import FailureConfig, TFTrainer
from autodist_ray.cluster.team import Team
from autodist_ray.driver.recovery import snapshots
from autodist_ray.driver.state import state_io
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.strategy import UnevenPartitionedPS
from tests.support import noisy
from tests.support.cluster import LoopbackCluster, eventually, everything_is_free, is_running
from tests.support.layouts import on_cpus

STEPS, SAVE_AT = 24, 12
# By index among the hosts: the chief, another replica, and a host that only owns variables.
FAULTS = {
    "kill the chief": 0,
    "kill a runner": 1,
    "kill an owner": 2,
    "kill a node": 1,
    "freeze a runner": 1,
    "drain a node": 2,
    "cut a link": 1,
    "reset connections": 2,
}
MOMENTS = ("step", "snapshot", "save", "restore")
_SO_ATTACH_FILTER, _DROP_EVERYTHING = 26, struct.pack("HBBI", 6, 0, 0, 0)


def runner_pids(trainer):
    return ray.get(
        [runner.__ray_call__.remote(lambda _: os.getpid()) for runner in trainer._supervisor.run.team.runners]
    )


def pause(folder):
    """Wait until the file `go` exists, and say so with the file `reached`."""
    Path(folder, "reached").touch()
    while not Path(folder, "go").exists():
        time.sleep(0.01)


def pausing_step(folder):
    def pause_if_due(count):
        if Path(folder, f"at-{count}").exists():
            pause(folder)

    counter = []

    def step(model, batch):
        counter[:] = counter or [tf.Variable(0, trainable=False)]
        tf.numpy_function(pause_if_due, [counter[0].assign_add(1)], [])
        return noisy.train_step(model, (batch[0] * 2381, batch[1]))

    return step


def model_creator():
    """Each owner's rows are too many for Ray to hand to the driver unasked."""
    layers = keras.layers
    rest = layers.Flatten(), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)
    return keras.Sequential([keras.Input([2], dtype="int32"), ShardedEmbedding(50_000, 4, sparse_updates=True), *rest])


def break_inbox(runner, for_good):
    """In a runner: have its inboxes' sockets drop every packet, or end their connections."""
    ports = {int(endpoint.contact.url.rpartition(":")[2]) for endpoint in runner._engine._endpoints}
    program = ctypes.create_string_buffer(_DROP_EVERYTHING)
    for connection in psutil.Process().net_connections():
        if connection.laddr.port in ports:
            with socket.socket(fileno=os.dup(connection.fd)) as own:
                if for_good:
                    own.setsockopt(
                        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program))
                    )
                elif connection.raddr:
                    own.shutdown(socket.SHUT_RDWR)


class Rounds:
    """One trainer, which each round takes from step 0 to the end. Close it."""

    def __init__(self, cluster):
        self._cluster, self._open, self._drained = cluster, contextlib.ExitStack(), None
        self._folder = Path(self._open.enter_context(tempfile.TemporaryDirectory()))
        creators = pausing_step(self._folder), model_creator, noisy.data_creator
        failure = FailureConfig(max_failures=1000, snapshot_every=5, timeout_s=8)
        self._trainer = TFTrainer(
            UnevenPartitionedPS(), *creators, scaling_config=on_cpus(1, 1, 0), seed=1, failure_config=failure
        )
        self._pids = runner_pids(self._trainer)
        self._start = self._trainer.save(self._folder)
        self._trainer.train(STEPS)
        self._unbroken = self._trainer.get_model().get_weights()

    def play(self, fault, moment, count, is_large):
        """`count` is of steps, or of the driver's calls in that operation. A large state stays on the hosts."""
        trainer, supervisor = self._trainer, self._trainer._supervisor
        for path in (self._folder / "reached", self._folder / "go", *self._folder.glob("at-*")):
            path.unlink(missing_ok=True)
        with mock.patch.object(state_io, "BULK_BYTES", 0 if is_large else state_io.BULK_BYTES):
            trainer.restore(self._start)
            pids, failures = runner_pids(trainer), supervisor.failures
            with ThreadPoolExecutor() as pool:
                running = pool.submit(self._run, moment, count, "file://" * is_large + str(self._folder))
                assert eventually(lambda: (self._folder / "reached").exists() or running.done())
                self._strike(fault, pids[FAULTS[fault]])
                (self._folder / "go").touch()
                np.testing.assert_equal(running.result(), [self._unbroken] * 2)
        allowed = {"drain a node": [0], "reset connections": [0, 1]}.get(fault, [1])
        assert supervisor.failures - failures in allowed
        replaced = set(pids) - set(runner_pids(trainer))
        # A broken link is blamed on one of its ends.
        assert len(replaced) <= 1 if "link" in fault or "conn" in fault else replaced == {pids[FAULTS[fault]]}
        self._pids += runner_pids(trainer)
        if fault == "drain a node":
            self._cluster.remove(self._drained, abruptly=True)

    def close(self):
        self._trainer.shutdown()
        self._open.close()
        assert everything_is_free()
        assert eventually(lambda: not any(map(is_running, self._pids)))

    def _run(self, moment, count, place):
        """The weights at the end, and again after going back to the save."""
        trainer, calls, gather, take = self._trainer, [], Team.gather, snapshots.take

        def begin(operation):
            if operation == moment and not calls:
                calls.append(itertools.count(1))

        def counted(*arguments):
            if calls and next(calls[0]) == count:
                pause(self._folder)
            return gather(*arguments)

        def snapshot(run, engine, step, *rest):
            begin("snapshot" if step == 10 else None)
            return take(run, engine, step, *rest)

        if moment == "step":
            (self._folder / f"at-{count}").touch()
        with mock.patch.object(Team, "gather", counted), mock.patch.object(snapshots, "take", snapshot):
            trainer.train(SAVE_AT)
            begin("save")
            saved = trainer.save(place)
            trainer.train(STEPS - SAVE_AT)
            first = trainer.get_model().get_weights()
            begin("restore")
            trainer.restore(saved)
            trainer.train(STEPS - SAVE_AT)
            assert trainer.step_count == STEPS
            return [first, trainer.get_model().get_weights()]

    def _strike(self, fault, pid):
        cluster, team = self._cluster, self._trainer._supervisor.run.team
        address = team.hosts[FAULTS[fault]].node.address
        if fault == "kill a node":
            cluster.remove(cluster.nodes[address], abruptly=True)
            cluster.nodes[address] = cluster.add(address)
        elif fault == "drain a node":
            self._drained, cluster.nodes[address] = cluster.nodes[address], cluster.add(address)
            cluster.drain(self._drained)
            time.sleep(1.5)  # The driver asks once a second.
        elif fault in ("cut a link", "reset connections"):
            ray.get(team.runners[FAULTS[fault]].__ray_call__.remote(break_inbox, fault == "cut a link"))
        else:
            os.kill(pid, signal.SIGSTOP if fault.startswith("freeze") else signal.SIGKILL)


def draw(seed):
    """The faults and the moments take turns, so that a few rounds cover all."""
    chance, (turn, place) = random.Random(seed), divmod(seed, len(FAULTS))
    moment = MOMENTS[(place + turn + place // len(MOMENTS) * 3) % len(MOMENTS)]
    is_large = chance.random() < 0.7
    count = chance.randint(1, STEPS if moment == "step" else 6 if is_large else 2)
    return list(FAULTS)[place], moment, count, is_large


if __name__ == "__main__":
    import tests.conftest  # noqa: F401
    from tests.support.faults import Rounds  # The hosts cannot import `__main__`.

    tally = collections.Counter()
    with contextlib.closing(LoopbackCluster()) as started, contextlib.closing(Rounds(started)) as rounds:
        for number in range(int(sys.argv[1])):
            rounds.play(*draw(number))
            tally[draw(number)[:2]] += 1
            print(f"round {number}: {draw(number)}: same weights", flush=True)
    for kind in FAULTS:
        print("|", kind, *(f"| {tally[kind, moment]}" for moment in MOMENTS), "|")
