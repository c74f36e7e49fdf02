"""The examples, run as a user would."""

import gzip
import re
import shutil
import socket
import subprocess
import tempfile

import numpy as np
import pytest

from tests.support.cluster import ROOT, everything_is_free, run_python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(cluster, tmp_path):
    return lambda name, *words: run_python(EXAMPLES / name, "--address", cluster.address, *words, cwd=tmp_path)


@pytest.fixture
def data_dir(tmp_path):
    """Fashion-MNIST's files, with a class shown by one bright line. `make bench` trains on the real ones."""
    random = np.random.RandomState(0)
    for part, count in (("train", 2000), ("t10k", 200)):
        labels = random.randint(10, size=count).astype("uint8")
        images = random.randint(100, size=(count, 28, 28)).astype("uint8")
        images[np.arange(count), labels] = 255
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes(), 1))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes(), 1))
    return tmp_path


def is_free(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def number_after(words, output):
    return float(re.search(rf"{words} (\d[\d.]*(e-\d+)?)", output)[1])


@pytest.mark.long
def test_linear_regression_runs_alone_from_a_wheel_and_from_a_git_url(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "autodist_ray", source / "autodist_ray")
    for name in ("pyproject.toml", "setup.py", "README.md", "MANIFEST.in", "autodist_ray.pth"):
        shutil.copy(ROOT / name, source)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=source, check=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run_python("-m", "pip", "wheel", *offline, "-w", tmp_path, source)
    run_python("-m", "pip", "install", *offline, "--target", tmp_path / "wheel", *tmp_path.glob("*.whl"))
    run_python("-m", "pip", "install", *offline, "--target", tmp_path / "git", f"git+{source.as_uri()}")
    files = [
        {p.relative_to(top): p.read_bytes() for p in top.glob("autodist_ray/**/*") if p.suffix in (".py", ".yaml")}
        for top in (source, tmp_path / "wheel", tmp_path / "git")
    ]
    assert files[0] == files[1] == files[2]
    assert (tmp_path / "wheel/autodist_ray.pth").exists()

    shutil.copy(EXAMPLES / "linear_regression_ray.py", tmp_path)
    with tempfile.TemporaryDirectory() as scratch:  # It starts a Ray, unless it finds the processes of the tests' own.
        env = {"PYTHONPATH": str(tmp_path / "wheel"), "RAY_TMPDIR": scratch}
        assert str(tmp_path) in run_python(
            "-c", "import autodist_ray; print(autodist_ray.__file__)", cwd=tmp_path, env=env
        )
        output = run_python("linear_regression_ray.py", cwd=tmp_path, env=env)
    assert re.search(r"step 30  host 127\S+  loss 0.9364  b 2.0105", output)
    assert not re.search(r"tensorflow|cuda|oneDNN|\.cc:", output, re.IGNORECASE), output


@pytest.mark.long
def test_keras_fit(example):
    assert number_after("differ by at most", example("keras_fit.py")) < 1e-5


@pytest.mark.long
def test_fashion_mnist(example, data_dir):
    assert number_after("test accuracy", example("fashion_mnist.py", "--data-dir", data_dir, "--epochs", 3)) > 0.95


@pytest.mark.long
def test_recommender(example):
    output = example("recommender.py")
    assert number_after("error after", output) < number_after("error before", output) / 10


@pytest.mark.long
def test_click_model(example):
    output = example("click_model.py", "--largest", 5000, "--files", 2)
    assert number_after("served AUC", output) == number_after("validated AUC", output) > 0.8


@pytest.mark.long
def test_train_score_serve(example, data_dir):
    port = next(filter(is_free, range(8100, 8200)))  # Ray's processes may take any that the system would hand out.
    output = example("train_score_serve.py", "--data-dir", data_dir, "--epochs", 3, "--port", port)
    assert number_after("scored accuracy", output) == number_after("validated accuracy", output) > 0.95
    assert number_after(r"served class \d,", output) < 1e-5
    assert everything_is_free()


@pytest.mark.long
def test_the_loop_of_its_own_learns_the_ring_and_is_verified(cluster, tmp_path):
    flags = "--address", cluster.address, "--num-hosts", "2", "--no-gpu", "--verify"
    printed = run_python("-m", "tests.support.witness", "run", *flags, EXAMPLES / "own_loop.py", cwd=ROOT)
    assert number_after("the largest difference is", printed) < 1e-4
    assert abs(number_after("epoch 12: .* the mean radius", printed) - 2) < 0.3
    assert "; 0 on the driver" in printed


@pytest.mark.long
@pytest.mark.parametrize("words", [[], ["--seed", 1]])
def test_tfrecords(cluster, tmp_path, words):
    flags = "--address", cluster.address, "--num-hosts", "2", "--no-gpu"
    script = EXAMPLES / "tfrecords.py", tmp_path / "naïve records", *words
    printed = run_python("-m", "tests.support.witness", "run", *flags, *script, cwd=ROOT)
    assert number_after("189 steps, accuracy", printed) > 0.98 and "rows by rank: [6000, 6000]" in printed
