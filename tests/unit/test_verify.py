"""`autodist-ray run --verify`."""

import re

import numpy as np
import pytest

from autodist_ray.api import cli
from autodist_ray.compiler.partition.placements import Reduction
from autodist_ray.compiler.rules import registry
from tests.support.alone import op_determinism
from tests.support.cluster import ROOT
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("threads")
REPORT = r"verifying (.*), (\d) steps?: the largest difference is ([\d.e+-]*\d).*\d ms on the cluster.*\d ms alone"
FIT = """
import sys, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
calls = []
x = np.random.randint(9, size=(70, 4))
one = lambda: calls.append(1) or np.float32(1)
noted = keras.layers.Lambda(lambda rows: rows * tf.reshape(tf.numpy_function(one, [], tf.float32), []), (4, 3))
dense = [keras.layers.Dense(5, "tanh"), keras.layers.Dropout(0.2)]
middle = [keras.layers.Embedding(9, 3), noted] if "tables" in sys.argv else dense
model = keras.Sequential([keras.Input([4]), *middle, keras.layers.Flatten(), keras.layers.Dense(1)], name="mine")
model.compile("adam", "mse", jit_compile="compiled" in sys.argv)
history = model.fit(x, x[:, 0] / 8, 10, validation_split=0.1, verbose=0).history
predicted = model.predict(x, verbose=0)
np.savez(sys.argv[1], *history.values(), *model.get_weights(), len(calls), np.random.rand(), predicted)
"""


def run(tmp_path, name, *flags):
    """The command's status, and what the script saved."""
    script = ROOT / f"tests/cases/scripts/{name}.py"
    if name in ("fit", "tables", "compiled"):
        (script := tmp_path / "train.py").write_text(FIT)
    saved = tmp_path / f"{len(flags)}.npz"
    words = ["run", "--replicas-per-host", "2,1", "--no-gpu", "--strategy", "AllReduce", *flags]
    return cli.main([*words, str(script), str(saved), name]), saved.exists() and list(np.load(saved).values())


@pytest.mark.parametrize("name", quick(["fit", "tables", "physics", "dcgan", "mirrored", "gan_by_batches"], "fit"))
def test_it_reports_and_leaves_the_result_unchanged(tmp_path, capsys, name):
    with op_determinism():  # Without it, a metric's last bits differ between any two runs.
        (status, plain), (verified_status, verified) = run(tmp_path, name), run(tmp_path, name, "--verify")
    assert (status, verified_status, len(plain)) == (0, 0, len(verified))
    for ours, theirs in zip(verified, plain):
        np.testing.assert_array_equal(ours, theirs)
    found = re.findall(REPORT, said := capsys.readouterr().err)
    assert found[0][1] == "5" and all(float(difference) < 1e-4 for _, _, difference in found), said
    if name == "fit":
        assert [title for title, _, _ in found] == [f"the {each} step of mine" for each in ("train", "test", "predict")]


@pytest.mark.parametrize("name", quick(["fit", "physics"], "fit"))
def test_it_catches_a_broken_rule(tmp_path, capsys, monkeypatch, name):
    sound = registry.SIGNATURES["BiasAddGrad"]
    monkeypatch.setitem(registry.SIGNATURES, "BiasAddGrad", lambda site: sound(site)._replace(reduction=Reduction.MAX))
    assert run(tmp_path, name, "--verify") == (1, False)
    assert re.search(
        "--verify has stopped the run: .* differs on the cluster by more than rounding", capsys.readouterr().err
    )


def test_it_passes_a_model_with_dropout_that_xla_compiles(tmp_path, capsys):
    assert run(tmp_path, "compiled", "--verify")[0] == 0, capsys.readouterr().err
