"""A job can be seen from outside: by `autodist-ray status`, in Ray's metrics, and in TensorBoard's profile."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import types
import urllib.request
from pathlib import Path

import keras
import pytest
import ray
import tensorflow as tf
import yaml

from autodist_ray import TFTrainer
from autodist_ray.api import cli
from autodist_ray.driver.monitoring import reporter, status
from autodist_ray.strategy import AllReduce
from tests.support import faults
from tests.support.alone import block, regression, rows
from tests.support.cluster import HOSTS, ROOT, eventually, run_python
from tests.support.layouts import on_cpus

BIN = Path(sys.executable).parent
long = pytest.mark.long


def endless_batches():
    return tf.data.Dataset.from_tensor_slices(rows(8)).batch(4).repeat()


def listed(capsys, *flags):
    capsys.readouterr()
    assert cli.main(["status", *flags]) == 0
    return capsys.readouterr().out


@pytest.mark.versions
def test_status_lists_a_run_by_its_scripts_name_alone(shared_runners, capsys, monkeypatch):
    name = "my \x1b[2J{train}%s é.py"
    monkeypatch.setattr(sys, "argv", [f"/some/folder/{name}", "--password=swordfish"])
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    # A script that imports it, as through ipywidgets, is still no notebook.
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    latest = lambda: json.loads(listed(capsys, "--json"))[-1]
    with block(counts=(1, 1)) as run:
        regression().fit(*rows(40), 4, verbose=0)
        assert eventually(lambda: latest()["step"] == 10)
        assert {"script": name, "state": "training", "hosts": 2, "failures": 0}.items() <= latest().items()
        # A block may get any two of the cluster's three hosts.
        hosts = [host for host in HOSTS if host in run.explain()]
        assert len(hosts) == 2 and latest()["slowest_host"] in hosts and latest()["snapshot_age_s"] >= 0
    shown = listed(capsys)
    assert re.search(r"my \\x1b\[2J\{train\}%s é\.py +finished +10 ", shown) and "\x1b" not in shown
    assert "swordfish" not in shown + listed(capsys, "--json") and "folder" not in shown
    with pytest.raises(ZeroDivisionError), block(counts=(1,)):
        regression().predict(rows(4)[0], verbose=0)
        raise ZeroDivisionError
    assert latest()["state"] == "failed"
    status.publish(status.of_cluster()[-1]._replace(state="training", updated_at=time.time() - 60))
    assert latest()["state"] == "lost"


def scraped(name):
    """By the run's id, from the endpoints that Prometheus would read."""
    found = {}
    # `LoopbackCluster` has made this token, in the tests' own home folder.
    headers = {"Authorization": f"Bearer {(Path.home() / '.ray/auth_token').read_text().strip()}"}
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        url = f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}"
        try:
            with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=5) as page:
                text = page.read().decode()
        except OSError:
            continue
        found.update(
            (run, float(value))
            for run, value in re.findall(rf'(?m)^ray_autodist_{name}\{{.*run="(\w+)".*\}} (\S+)$', text)
        )
    return found


@long
def test_rays_own_endpoint_counts_a_killed_runner(cluster):
    with TFTrainer(AllReduce(), None, regression, endless_batches, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(5)
        run = status.of_cluster()[-1].id
        assert eventually(lambda: scraped("step").get(run) == 5) and scraped("failures")[run] == 0
        os.kill(faults.runner_pids(trainer)[1], signal.SIGKILL)
        trainer.train(5)
        assert eventually(lambda: (scraped("failures").get(run), scraped("step").get(run)) == (1, 10))
        assert all(run in scraped(name) for name in reporter.GAUGES) and scraped("hosts")[run] == 2


def ops_by_host(folder):
    (run,) = Path(folder).rglob("plugins/profile/*")
    return {path.name: path.read_bytes() for path in run.glob("host_*.xplane.pb")}


@long
def test_tensorboard_profiles_the_hosts(cluster, tmp_path):
    with block(counts=(1, 1)):
        regression().fit(
            *rows(40), 4, callbacks=[keras.callbacks.TensorBoard(tmp_path, profile_batch=(1, 3))], verbose=0
        )
    profiles = ops_by_host(tmp_path)
    assert sorted(profiles) == ["host_127.0.0.2.xplane.pb", "host_127.0.0.3.xplane.pb"]
    assert all(re.search(rb"gradient_tape/\S*/a_?\d*/MatMul", profile) for profile in profiles.values())


@long
def test_the_profiler_captures_a_trainer_that_ends_before_it(cluster, tmp_path):
    plain = tf.profiler.experimental.start
    with block(counts=(1,)), tf.profiler.experimental.Profile(str(tmp_path)):
        with TFTrainer(AllReduce(), None, regression, endless_batches, scaling_config=on_cpus(1)) as trainer:
            trainer.train(2)
    assert b"MatMul" in ops_by_host(tmp_path)["host_127.0.0.2.xplane.pb"] and tf.profiler.experimental.start is plain


def test_the_dashboard_and_the_deployment_files_fit_the_product():
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    asked = {name for panel in panels for name in re.findall(r"ray_autodist_(\w+)", panel["targets"][0]["expr"])}
    assert asked == set(reporter.GAUGES)
    words = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]["entrypoint"].split()
    assert (ROOT / cli._parser().parse_args(words[1:]).script).exists()
    copied = re.findall(r"(?m)^COPY (?:--\S+ )?(.*) \S+$", (ROOT / "deploy/Dockerfile").read_text())
    assert all((ROOT / name).exists() for names in copied for name in names.split())
    subprocess.run(["bash", "-n", ROOT / "deploy/slurm.sh"], check=True)


SUBMITTER = """
import subprocess, sys
from ray.cluster_utils import Cluster

# The tests' other cluster has the agent's default port.
head = {"num_cpus": 0, "include_dashboard": True, "dashboard_agent_listen_port": 0, "object_store_memory": 200 << 20}
cluster = Cluster(True, head_node_args=head)
cluster.add_node(num_cpus=1, node_ip_address="127.0.0.5", object_store_memory=200 << 20)
try:
    address = f"http://{cluster.head_node.webui_url}"
    submit = [f"{sys.argv[1]}/ray", "job", "submit", "--address", address, "--working-dir", "."]
    run = [f"{sys.argv[1]}/autodist-ray", "run", "--strict", "--explain", "-m", "jobs.train", "--epochs", "2"]
    subprocess.run([*submit, "--", *run], check=True)
    subprocess.run([f"{sys.argv[1]}/autodist-ray", "status", "--address", cluster.address], check=True)
finally:
    cluster.shutdown()
"""


@long
def test_a_submitted_job_runs_a_module_and_shows_in_the_status(cluster, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/__init__.py").write_text("import keras\n")
    (tmp_path / "jobs/train.py").write_text((ROOT / "examples/plain_keras.py").read_text())
    alone = run_python("-m", "jobs.train", "--epochs", 2, cwd=tmp_path).splitlines()[-1]
    output = run_python("-c", SUBMITTER, BIN, cwd=tmp_path)
    assert alone.startswith("accuracy") and alone in output and "Replicas (1): 127.0.0.5" in output
    assert "64 training steps ran on 1 host, and 0 on the driver" in output
    assert re.search(r"jobs\.train +finished +64 ", output)


@pytest.mark.parametrize("module", ["no_such_package.train", "json.no_such_module", "email", ".relative"])
def test_a_module_that_is_not_there_is_named(capsys, module):
    assert cli.main(["run", "-m", module]) == 1
    assert f"There is no module named '{module}" in capsys.readouterr().err
