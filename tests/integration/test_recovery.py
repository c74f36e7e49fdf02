"""Failures: reported promptly when no tries are left, and recovered from exactly when some are."""

import contextlib
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import ray
import tensorflow as tf

from autodist_ray import FailureConfig, ScalingConfig, TFTrainer
from autodist_ray.errors import TrainingError
from autodist_ray.protocol.engine import StateEngine
from autodist_ray.strategy import AllReduce, PSLoadBalancing
from tests.support import faults
from tests.support.cluster import HOSTS, eventually, everything_is_free, is_running
from tests.support.layouts import on_cpus


def misbehaving(action, **options):
    """A trainer whose rank 1 calls `action` at its third step."""

    def data_creator(context):
        for index in range(100):
            if (context.rank, index) == (1, 2):
                action()
            yield np.float32(index + context.rank)

    step = lambda w, g: keras.optimizers.SGD(1.0).apply([g], [w])
    return TFTrainer(AllReduce(), step, lambda: tf.Variable(0.0), data_creator, scaling_config=on_cpus(1, 1), **options)


def _raise():
    raise ValueError("bad row")


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (_raise, r"ValueError: bad row.*in _raise"),
        (lambda: os._exit(3), "died"),
        pytest.param(
            lambda: time.sleep(1000), "timed out.*test_recovery.py.*Thread autodist-engine", marks=pytest.mark.long
        ),
    ],
)
def test_a_failure_names_host_rank_and_cause_and_leaves_nothing(cluster, action, cause):
    trainer = misbehaving(action, failure_config=FailureConfig(0 if cause == "died" else None, timeout_s=3))
    pids, host = faults.runner_pids(trainer), list(trainer.train())[1]
    with pytest.raises(TrainingError, match=f"(?s)host {host}, rank 1.*{cause}") as caught:
        trainer.train(5)
    assert (caught.value.host, caught.value.rank) == (host, 1)
    assert everything_is_free()
    assert eventually(lambda: not any(map(is_running, pids)))
    if action is _raise:
        assert (trainer.step_count, trainer.get_model().numpy()) == (2, -0.5 - 1.5)
    else:
        with pytest.raises(TrainingError, match="shut down by an earlier failure"):
            trainer.train()


def test_a_runner_is_not_blamed_for_an_input_that_a_dead_one_owed_it(cluster):
    """A snapshot's second copy is such a call. Both calls fail at once, and either error may be seen first."""
    with misbehaving(lambda: None) as trainer:
        team = trainer._supervisor.run.team
        os.kill(faults.runner_pids(trainer)[1], signal.SIGKILL)
        read = team.keep(1, StateEngine.copy, "a batch of a snapshot")
        copy = team.keep(0, StateEngine.copy, read.value)
        ray.wait([copy.ref, read.ref], num_returns=2)
        for calls, blamed in ([copy, read], team.hosts[1].name), ([copy], None):
            with pytest.raises(TrainingError) as caught:
                team.gather(calls)
            assert (caught.value.host, caught.value.is_loss) == (blamed, True)


@pytest.mark.long
def test_an_exception_uses_up_a_try(cluster, tmp_path):
    def fail_twice():
        if len(list(tmp_path.iterdir())) < 2:
            Path(tmp_path, str(os.getpid())).touch()
            _raise()

    with misbehaving(fail_twice, failure_config={"max_failures": 1}) as trainer:
        with pytest.raises(TrainingError, match="bad row"):
            trainer.train(5)
    assert len(list(tmp_path.iterdir())) == 2


class TestABrokenRun:
    @pytest.fixture(scope="class")
    def rounds(self, cluster):
        with contextlib.closing(faults.Rounds(cluster)) as started:
            yield started

    # One for each fault. In 28, a survivor's part of a save waits for the frozen runner.
    @pytest.mark.long
    @pytest.mark.parametrize("seed", [0, 1, 2, 3, 28, 5, 6, 7])
    def test_it_ends_like_an_unbroken_one_and_keeps_its_other_runners(self, rounds, seed):
        rounds.play(*faults.draw(seed))


@pytest.mark.long
def test_a_run_shrinks_to_min_hosts_and_grows_back(cluster):
    """`w` settles whatever its past, but `distance` keeps a trace of every step, and of its momentum."""

    def step(w, distance, optimizer, target):
        optimizer.apply([2 * (w - target), target], [w, distance])
        return w

    def assert_nothing_was_lost():
        alone = model_creator()
        for _ in range(trainer.step_count):
            step(*alone, tf.constant(3.0))
        np.testing.assert_allclose(trainer.get_model()[:2], alone[:2], rtol=1e-5)

    model_creator = lambda: (tf.Variable(0.0), tf.Variable(0.0), keras.optimizers.SGD(0.05, momentum=0.5))
    options = {
        "scaling_config": ScalingConfig(num_hosts=3, min_hosts=2, use_gpu=False),
        "failure_config": FailureConfig(max_failures=1, snapshot_every=40),
    }
    with TFTrainer(PSLoadBalancing(), step, model_creator, lambda: np.float32(3), **options) as trainer:
        assert len(trainer.train(5)) == 3
        pids = faults.runner_pids(trainer)
        cluster.remove(cluster.nodes[HOSTS[1]])
        try:
            assert sorted(trainer.train(5)) == [HOSTS[0], HOSTS[2]]
            assert_nothing_was_lost()
        finally:
            cluster.nodes[HOSTS[1]] = cluster.add(HOSTS[1])
        assert list(trainer.train(70).values()) == pytest.approx([3] * 3, abs=1e-4)
        assert trainer.step_count == 80
        assert len(set(pids) & set(faults.runner_pids(trainer))) == 2
        assert_nothing_was_lost()
    assert everything_is_free()
