"""Scripts with loops of their own give under `autodist-ray run`, on real hosts, what they give under `python`."""

import re
import shutil

import numpy as np
import pytest

from tests.support.cluster import ROOT, run_python
from tests.support.tiers import quick

NAMES = ["dcgan", "gan_by_batches", "transformer", "dqn", "physics", "mirrored", "retrieval"]
# Ray puts the driver's own folder on the workers' path, so the script is in another, which only the driver adds.
COMMAND = ["-m", "tests.support.witness", "run", "--replicas-per-host", "2,1", "--no-gpu"]


@pytest.mark.parametrize("name", quick(NAMES, "dcgan"))
def test_a_script(cluster, tmp_path, name):
    script = shutil.copy(ROOT / f"tests/cases/scripts/{name}.py", tmp_path / "train.py")
    run_python(script, tmp_path / "alone.npz")
    printed = run_python(*COMMAND, "--address", cluster.address, script, tmp_path / "ours.npz", cwd=ROOT)
    alone, ours = (np.load(tmp_path / f"{each}.npz") for each in ("alone", "ours"))
    assert list(ours) == list(alone)
    for key in alone:
        np.testing.assert_allclose(ours[key], alone[key], rtol=1e-5, atol=1e-5, err_msg=key, strict=True)
    assert re.search(r"rows by rank: \[[1-9]\d*, [1-9]\d*, [1-9]\d*\]; 0 on the driver", printed), printed
    assert "driver alone" not in printed
