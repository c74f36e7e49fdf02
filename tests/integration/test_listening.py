"""Nothing that a run starts listens to strangers."""

import psutil
import pytest

from autodist_ray import strategy
from tests.support import noisy
from tests.support.layouts import BUILDERS, on_cpus
from tests.support.listening import assert_closed_to_outsiders
from tests.support.tiers import quick


def listening_here():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


@pytest.mark.parametrize("name", quick([*BUILDERS, "Auto"], "Auto"))
def test_no_strategy_starts_a_server(cluster, name):
    before = listening_here()
    with noisy.trainer(getattr(strategy, name)(), on_cpus(2, 1)) as trainer:
        trainer.train(2)
        assert assert_closed_to_outsiders(trainer._supervisor.run.team) == 0
        assert listening_here() == before


@pytest.mark.long
def test_the_servers_of_a_ring_admit_only_the_runs_hosts(cluster):
    with noisy.trainer(strategy.AllReduce(all_reduce_spec="RING"), on_cpus(1, 1)) as trainer:
        assert assert_closed_to_outsiders(trainer._supervisor.run.team) == 2
        assert len(trainer.train(2)) == 2
