"""Keeps the tests, and the Ray that they start, away from the user's home folder."""

import os
import tempfile
from pathlib import Path

import pytest

_home = tempfile.TemporaryDirectory(prefix="home-")
# Without this file, a Ray head asks cloud metadata addresses where it is.
Path(_home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(HOME=_home.name, RAY_TMPDIR=_home.name, RAY_USAGE_STATS_ENABLED="0", TF_CPP_MIN_LOG_LEVEL="2")
# Where replicas are threads of this process, each holds one of these while it waits for the others.
os.environ["TF_NUM_INTEROP_THREADS"] = "12"

try:
    import hypothesis
except ImportError:  # The AutoDist environment runs no property tests.
    pass
else:
    hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
    hypothesis.settings.load_profile("quick")


@pytest.fixture
def threads():
    """Trainers and blocks made in this test have their hosts as threads, and need no Ray."""
    from tests.support.threads import in_threads

    with in_threads():
        yield
