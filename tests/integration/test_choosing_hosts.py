"""The hosts that a model does not need are given back to Ray, and taken again for one that does."""

import pytest
import ray

from autodist_ray import distribute
from tests.support.alone import assert_close, outcome, regression, rows
from tests.support.cluster import eventually, everything_is_free
from tests.support.pretending import computing_takes, heavy, replicas_of, tiny
from tests.support.tiers import quick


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
