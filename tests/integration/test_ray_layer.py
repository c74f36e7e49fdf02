"""Placement, shipping, and freeing."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import tensorflow as tf

from autodist_ray import FailureConfig, ScalingConfig, TFTrainer
from autodist_ray.api import cli
from autodist_ray.errors import PlacementError
from autodist_ray.strategy import PS, AllReduce, Strategy
from tests.cases import c11
from tests.support import faults, zoo
from tests.support.cluster import HOSTS, eventually, everything_is_free, is_running, run_python
from tests.support.layouts import on_cpus


def trivial(scaling, builder=None, **options):
    return TFTrainer(
        builder or PS(),
        lambda w, x: x,
        lambda: tf.Variable(0.0),
        lambda context: context.rank,
        scaling_config=scaling,
        **options,
    )


@pytest.mark.long
def test_two_trainers_at_once_each_equal_their_solo_run(shared_runners):
    with zoo.trainer(AllReduce(), ["sgd"], on_cpus(1, 1)) as first, zoo.trainer(
        PS(), ["adam"], on_cpus(1, 1)
    ) as second:
        with ThreadPoolExecutor() as pool:
            hosts = [list(result) for result in pool.map(lambda trainer: trainer.train(20), (first, second))]
        assert hosts[0] == hosts[1]
        zoo.assert_same(first.get_model() + second.get_model(), zoo.one_process(["sgd", "adam"], [2] * 20))


@pytest.mark.long
def test_every_node_with_cpus_trains_even_at_a_shared_address(shared_runners, cluster):
    twin = cluster.add(HOSTS[0], cpus=1)
    try:
        with trivial(ScalingConfig(use_gpu=False)) as trainer:
            ranks = trainer.train()
    finally:
        cluster.remove(twin)
    assert sorted(ranks) == sorted([*HOSTS, f"{HOSTS[0]}#2"])
    assert list(ranks.values()) == [0, 1, 2, 3]


def test_a_resource_file_chooses_hosts_devices_and_chief(shared_runners, tmp_path, capsys):
    spec = tmp_path / "hosts.yml"
    spec.write_text(
        f"nodes:\n- address: {HOSTS[0]}\n  ssh_config: x\n- address: {HOSTS[1]}\n  chief: true\n  cpus: [0, 1]\n"
    )
    with trivial(spec) as trainer:
        assert trainer.train() == {HOSTS[1]: 0, HOSTS[0]: 2}
    assert cli.main(["cluster", str(spec)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("127")]
    assert lines == [[HOSTS[0], "worker", "1", "CPU:0"], [HOSTS[1], "chief", "2", "CPU:0", "CPU:1"]]


def test_a_ready_strategy_may_leave_devices_idle(shared_runners):
    strategy = Strategy()
    strategy.graph_config.replicas.append(f"{HOSTS[1]}:CPU:0")
    strategy.node_config.add(var_name="Variable:0").AllReduceSynchronizer.group = 0
    with trivial(on_cpus(1, 1, 1), strategy) as trainer:
        assert trainer.train() == {HOSTS[1]: 0}


def test_an_impossible_request_shows_asked_and_available(cluster):
    with pytest.raises(PlacementError, match=rf"(?s)Asked for 5 hosts.*{HOSTS[2]}: 4 CPUs"):
        trivial({"num_hosts": 5}, failure_config=FailureConfig(timeout_s=0.5))
    assert everything_is_free()


@pytest.mark.long
def test_a_run_waits_for_a_node_and_refuses_gpus_that_tensorflow_cannot_see(cluster):
    is_waiting = lambda: any(each["state"] == "PENDING" for each in ray.util.placement_group_table().values())
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(trivial, ScalingConfig(1, 16, use_gpu=True), failure_config=FailureConfig(timeout_s=60))
        assert eventually(is_waiting)
        node = cluster.add("127.0.0.9", gpus=16)
        try:
            with pytest.raises(PlacementError, match="Ray granted 16 GPUs, but TensorFlow sees"):
                starting.result()
        finally:
            cluster.remove(node)
    assert everything_is_free()


@pytest.mark.long
def test_ctrl_c_frees_everything(cluster):
    trainer = trivial(on_cpus(1))
    pids = faults.runner_pids(trainer)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.train(10**9)
    assert everything_is_free()
    assert eventually(lambda: not any(map(is_running, pids)))


SCRIPT = """
import sys, ray
ray.init(sys.argv[1])
sys.path.insert(0, sys.argv[2])
import sibling
from autodist_ray import TFTrainer
from autodist_ray.strategy import PS

def model_creator():
    import tensorflow as tf
    return tf.Variable(0.0)

with TFTrainer(PS(), sibling.step, model_creator, sibling.data, scaling_config={"num_hosts": 2}) as trainer:
    print("RESULT", [float(w) for w in trainer.train(2).values()])
"""
SIBLING = """
import importlib.machinery

def data():
    assert importlib.machinery.PathFinder.find_spec("sibling") is None, "the host can see the files"
    return 1.0

def step(w, x):
    import keras
    from helpers.numbers import SLOPE
    if x > 0:
        keras.optimizers.SGD(1.0).apply([SLOPE * x], [w])
    return w
"""


@pytest.fixture
def client_address(cluster):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        "-m",
        "ray.util.client.server",
        "--host=127.0.0.1",
        f"--port={port}",
        f"--address={cluster.address}",
        "--mode=legacy",
    ]
    server = subprocess.Popen([sys.executable, *command])
    assert eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
    yield f"ray://127.0.0.1:{port}"
    server.kill()


@pytest.mark.long
def test_sibling_modules_reach_hosts_that_cannot_see_them_through_ray_client(client_address, tmp_path):
    (tmp_path / "hidden/helpers").mkdir(parents=True)
    (tmp_path / "hidden/sibling.py").write_text(SIBLING)
    (tmp_path / "hidden/helpers/numbers.py").write_text("SLOPE = 3.0\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    assert "RESULT [-6.0, -6.0]" in run_python("script.py", client_address, tmp_path / "hidden", cwd=tmp_path)
    assert everything_is_free()


KERAS_SCRIPT = """
import os, shutil, signal, sys, keras, numpy as np
from parts import Tilted
shutil.rmtree(os.path.dirname(os.path.abspath(__file__)))  # The hosts must do without the files.

def kill_a_runner(epoch, logs):
    if epoch == 1 and sys.argv[1:] == ["--kill"]:
        import psutil
        runner = max((p for p in psutil.process_iter() if "ray::TFRunner" in p.name()), key=lambda p: p.create_time())
        runner.send_signal(signal.SIGKILL)

keras.utils.set_random_seed(0)
x = np.random.randn(50, 3)
model = keras.Sequential([Tilted(), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, x[:, 0], batch_size=8, epochs=3, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=kill_a_runner)])
print("RESULT", *model.predict(x[:3]).ravel())
"""
PARTS = "import keras\nclass Tilted(keras.Layer):\n    def call(self, x):\n        return x + 0.5\n"


@pytest.mark.long
def test_an_unedited_keras_script_runs_by_the_command_and_outlives_a_runner(cluster, tmp_path):
    def result(*before, after=()):
        (tmp_path / "my project").mkdir()
        (tmp_path / "my project/train.py").write_text(KERAS_SCRIPT)
        (tmp_path / "my project/parts.py").write_text(PARTS)
        output = run_python(*before, "my project/train.py", *after, cwd=tmp_path)
        return output, [float(word) for word in re.search("RESULT (.*)", output)[1].split()]

    flags = f"--address {cluster.address} --strategy PartitionedPS --replicas-per-host 1,1 --max-failures 1 --no-gpu"
    output, ours = result(Path(sys.executable).with_name("autodist-ray"), "run", *flags.split(), after=["--kill"])
    assert "Failure 1 of 1" in output and output.count("RESULT") == 1
    assert ours == pytest.approx(result()[1], abs=1e-5)
    assert everything_is_free()


def test_gpus_or_cpus_are_chosen_without_being_asked(shared_runners):
    use_gpu = bool(ray.cluster_resources().get("GPU"))
    with TFTrainer(PS(), c11.train_step, c11.Model, c11.data_creator, scaling_config={"num_hosts": 1}) as trainer:
        assert (":GPU:" in trainer.strategy.graph_config.replicas[0]) == use_gpu


RAY_DATASET = """
import sys, keras, ray, tensorflow as tf, autodist_ray
ray.init(sys.argv[1])
step = lambda w, optimizer, batch: optimizer.apply([-tf.cast(tf.reduce_sum(batch["id"]), tf.float32)], [w])
options = {"datasets": {"train": ray.data.range(8)}, "scaling_config": {"num_hosts": 1}}
with autodist_ray.TFTrainer(None, step, lambda: (tf.Variable(0.0), keras.optimizers.SGD(1.0)), **options) as trainer:
    trainer.train()
    print("sum:", trainer.get_model()[0].numpy())
model = keras.Sequential([keras.Input([]), keras.layers.Rescaling(2)])
with autodist_ray.distribute(scaling_config={"num_hosts": 1}):
    print("predicted:", model.predict(ray.data.range(8), batch_size=3, verbose=0).sum())
"""


@pytest.mark.long
def test_a_ray_dataset_through_ray_client(client_address):
    output = run_python("-c", RAY_DATASET, client_address)
    assert "sum: 28.0" in output and "predicted: 56.0" in output
