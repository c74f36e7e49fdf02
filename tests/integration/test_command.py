"""`autodist-ray run` in a process of its own: its environment, its forks, its folder and its local Ray."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.cluster import run_python

COMMAND = [Path(sys.executable).with_name("autodist-ray"), "run"]
SETTINGS = """
import os, sys
assert "tensorflow" not in sys.modules
os.environ["TF_USE_LEGACY_KERAS"] = "1"
{first_import}
import tensorflow as tf
from autodist_ray.driver.distribute import blocks
print("uses", tf.keras.Model.__module__.partition(".")[0], "in a block:", blocks.current() is not None)
"""
WORKERS = """
import keras, numpy as np

class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        x = np.random.RandomState(index).randn(8, 3).astype("float32")
        return x, x.sum(axis=1)

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
history = model.fit(Rows(workers=2, use_multiprocessing=True), epochs=4, shuffle=False, verbose=0).history
print(f"loss {history['loss'][-1]:.4f}")
"""
LABELS = """
import os, sys, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
x, y = np.eye(12, dtype="float32"), np.load("labels.npy")
model = keras.Sequential([keras.Input([12]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(4), epochs=2, shuffle=False, verbose=0)
if os.path.exists("crash"):
    sys.exit(3)
np.save("weights", model.get_weights()[0])
"""
ALONE = """
import sys, ray
from autodist_ray import ScalingConfig
from autodist_ray.cluster import connection
own = connection.Connection(ScalingConfig(num_hosts=1))
print(own.is_local, ray.get_runtime_context().gcs_address, flush=True)
input()
print(ray.get(ray.remote(lambda: "alive").remote()), flush=True)
own.close()
"""


def script_in(folder, text):
    (folder / "train.py").write_text(text)
    return folder / "train.py"


@pytest.mark.parametrize(
    "first_import",
    ["", *(pytest.param(f"import {name}", marks=pytest.mark.long) for name in ("tf_keras", "autodist_ray.layers"))],
)
def test_what_the_script_sets_before_it_imports_tensorflow_holds(tmp_path, first_import):
    printed = run_python(*COMMAND, script_in(tmp_path, SETTINGS.format(first_import=first_import)))
    assert "uses tf_keras in a block: True" in printed


@pytest.mark.long
def test_a_pydataset_with_worker_processes_ends(cluster, tmp_path):
    script = script_in(tmp_path, WORKERS)
    (expected,) = (line for line in run_python(script).splitlines() if line.startswith("loss"))
    assert expected in run_python(*COMMAND, "--address", cluster.address, "--strategy", "AllReduce", script)


@pytest.mark.long
def test_the_same_command_trains_on_a_corrected_label(cluster, tmp_path):
    script, labels = script_in(tmp_path, LABELS), np.arange(12, dtype="float32")
    command = [*COMMAND, "--address", cluster.address, "--checkpoint-dir", "saved", script]
    np.save(tmp_path / "labels", labels)
    (tmp_path / "crash").touch()
    run_python(*command, cwd=tmp_path, status=3)
    (tmp_path / "crash").unlink()
    np.save(tmp_path / "labels", np.where(labels == 9, -50, labels))
    run_python(script, cwd=tmp_path)
    expected = np.load(tmp_path / "weights.npy")
    printed = run_python(*command, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "weights.npy"), expected, atol=1e-5)
    assert "Step 3 of fit 1 is not the one" in printed and "its data has changed" in printed


@pytest.mark.long
def test_two_scripts_with_no_cluster_each_have_a_ray_of_their_own():
    """In a namespace of their own, where the other tests' cluster is out of sight."""
    both = f"""
import subprocess, sys
start = lambda: subprocess.Popen([sys.executable, "-c", {ALONE!r}], stdin=-1, stdout=-1, text=True)
first = start()
one = first.stdout.readline().split()
second = start()
other = second.stdout.readline().split()
first.communicate("\\n")
print(one[0], other[0], one[1] != other[1], second.communicate("\\n")[0])
"""
    hidden = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*hidden, sys.executable, "-c", both],
            env={**os.environ, "RAY_TMPDIR": folder},
            capture_output=True,
            text=True,
        )
    assert "True True True alive" in done.stdout, done.stderr
