"""These tests run in .venv-autodist, on the real autodist package."""

import pytest

from tests.support.cluster import HOSTS, LoopbackCluster


@pytest.fixture(scope="session")
def cluster():
    started = LoopbackCluster(HOSTS[:2])
    yield started
    started.close()
