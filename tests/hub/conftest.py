from tests.integration.conftest import cluster, shared_runners

__all__ = ["cluster", "shared_runners"]
