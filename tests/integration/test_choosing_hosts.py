"""The hosts that a model does not need are given back to Ray, and taken again for one that does."""

import contextlib

import pytest
import ray

from autodist_ray import distribute
from autodist_ray.driver.distribute import workload
from tests.cases.adversaries import adversaries
from tests.support.alone import assert_close, outcome, regression, rows
from tests.support.cluster import eventually, everything_is_free
from tests.support.pretending import computing_takes, heavy, replicas_of, tiny
from tests.support.tiers import quick
from tests.support.traffic import through_the_driver


@pytest.mark.parametrize("then_more", quick([False, True], False))
def test_hosts_are_freed_and_taken_back(cluster, shared_runners, then_more):
    def fitted(random):
        model = regression("adam")
        return model.fit(*rows(), 6, verbose=0).history, model

    reserved = lambda: ray.cluster_resources()["CPU"] - ray.available_resources()["CPU"]
    expected = outcome(fitted)
    with distribute(scaling_config={"use_gpu": False}) as run:
        for seconds_on, hosts in [(tiny, 1), (heavy, 3)][: 1 + then_more]:
            with computing_takes(seconds_on):
                assert_close(outcome(fitted), expected)
            assert replicas_of(run) == hosts
            assert eventually(lambda hosts=hosts: reserved() == hosts)
    assert everything_is_free()


def test_a_block_reserves_a_host_on_entry_and_frees_it_unused(cluster):
    with distribute(scaling_config={"use_gpu": False}):
        assert eventually(lambda: ray.available_resources()["CPU"] < ray.cluster_resources()["CPU"])
    assert everything_is_free()


@pytest.mark.long
def test_joining_steps_and_taking_more_hosts_move_no_weight_through_the_driver(cluster, monkeypatch):
    def program(random, counted=contextlib.nullcontext):
        first, second, validate, models = adversaries(width=300)
        x = rows(12)[0]
        first(x)
        with counted() as moved:
            losses = [[second(x), validate(x), first(x)] for _ in range(4)]
        if moved:
            # The driver sends only what no step had changed yet: the second model, and its optimizer's first state.
            assert moved.fetched == 0 and moved.sent <= 3 * sum(each.numpy().nbytes for each in models[0].weights)
        return losses, models

    monkeypatch.setattr(workload.Workload, "has_trained_long", property(lambda own: own._steps >= 2))
    monkeypatch.setattr(workload.Workload, "step_s", 3.0)
    expected = outcome(program)
    options = {"scaling_config": {"use_gpu": False}, "failure_config": {"max_failures": 0}}
    with distribute(**options) as run, computing_takes(heavy, starts_on_one=True):
        assert_close(outcome(lambda random: program(random, through_the_driver)), expected)
    assert replicas_of(run) == 3 and everything_is_free()
