"""The threads of real runners."""

import os

import pytest
import ray
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.cluster import kernels
from autodist_ray.cluster.team import Team
from autodist_ray.strategy import AllReduce
from tests.support import zoo
from tests.support.alone import block, op_determinism, regression, rows
from tests.support.cluster import HOSTS, eventually, everything_is_free


def start():
    options = {"config": {"optimizers": ["adam"]}, "scaling_config": {"num_hosts": 1, "use_gpu": False}}
    return TFTrainer(AllReduce(), zoo.train_step, zoo.model_creator, zoo.data_creator, **options)


def on_runner(trainer, function):
    return ray.get(trainer._supervisor.run.team.runners[0].__ray_call__.remote(lambda _: function()))


def threads(trainer):
    return on_runner(trainer, lambda: tf.config.threading.get_intra_op_parallelism_threads())


def is_held(cpus):
    return eventually(lambda: ray.cluster_resources()["CPU"] - ray.available_resources()["CPU"] == cpus)


def test_a_run_computes_on_the_free_cores_and_reserves_one(cluster):
    assert everything_is_free()
    with start() as trainer:
        assert threads(trainer) == min(len(os.sched_getaffinity(0)), 4) and is_held(1)
        trainer.train(8)
        zoo.assert_same(trainer.get_model(), zoo.one_process(["adam"], [1] * 8))


@pytest.mark.long
@pytest.mark.versions
def test_another_jobs_cores_are_left_and_the_choice_outlasts_a_failure(cluster):
    other = ray.util.placement_group([{"CPU": 3}] * len(HOSTS), "STRICT_SPREAD")
    try:
        assert other.wait(60) and is_held(9)
        trainer = start()
    finally:
        ray.util.remove_placement_group(other)
    with trainer:
        assert threads(trainer) == 1 and is_held(1)
        before = on_runner(trainer, os.getpid)
        os.kill(before, 9)
        trainer.train()
        assert on_runner(trainer, os.getpid) != before and threads(trainer) == 1


@pytest.mark.long
def test_runners_that_have_turned_onednn_on_are_replaced_once_the_script_wants_determinism(cluster, monkeypatch):
    def with_only_avx2(_):
        kernels.processor_flags = lambda: {"avx2"}

    def new_runner(team, index):
        runner = plain(team, index)
        ray.get(runner.__ray_call__.remote(with_only_avx2))
        return runner

    def switches(run):
        regression().fit(*rows(), verbose=0)
        read = lambda _: os.environ.get(kernels.SWITCH)
        return ray.get([runner.__ray_call__.remote(read) for runner in run._session.hosts.pool.team.runners])

    plain = Team._new_runner
    monkeypatch.setattr(Team, "_new_runner", new_runner)
    monkeypatch.delenv(kernels.SWITCH, raising=False)
    with block(counts=(1,)) as run:
        assert switches(run) == ["1"]
        with op_determinism():
            assert switches(run) == [None]
