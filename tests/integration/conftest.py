import pytest

from tests.support.cluster import LoopbackCluster, SharedTeam


@pytest.fixture(scope="session")
def cluster():
    started = LoopbackCluster()
    yield started
    started.close()


@pytest.fixture
def shared_runners(cluster, monkeypatch):
    """Trainers made in this test reuse the runner processes of earlier tests."""
    monkeypatch.setattr("autodist_ray.driver.startup.Team", SharedTeam)
