"""Seeded faults in a script with default settings. `python -m tests.support.script_faults ROUNDS` runs them."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import ray

from tests.support import unedited
from tests.support.cluster import HOSTS, LoopbackCluster, count_gpus, eventually, everything_is_free

FAULTS = ("kill the driver", "terminate the driver", "kill a runner", "kill a node", "drain a node")


def result_in(folder):
    with np.load(folder / "result.npz") as arrays:
        return list(arrays.values())


def play(cluster, fault, batch, on_every_host):
    """The result must be that of Keras alone. A lost node is not replaced until the end.

    `Auto` keeps this small model on one host, so some rounds name a builder.
    """
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        unedited.main(folder)
        expected, log = result_in(folder), stack.enter_context(open(folder / "log", "w"))
        (folder / "result.npz").unlink()
        (folder / f"at-{batch}").touch()
        saving = ["--checkpoint-dir", folder / "saved"] * ("driver" in fault)
        options = [*saving, *["--strategy", "AllReduce"] * on_every_host]
        command = [Path(sys.executable).with_name("autodist-ray"), "run", *options, unedited.__file__, folder]
        start = lambda: subprocess.Popen(command, env={**os.environ, "RAY_ADDRESS": cluster.address}, stderr=log)
        driver = start()
        stack.callback(lambda: driver.kill())
        assert eventually(lambda: (folder / "reached").exists() or driver.poll() is not None, 200)
        assert eventually(lambda: len(_runners()) >= (len(HOSTS) if on_every_host else 1)), (folder / "log").read_text()
        _strike(cluster, fault, driver, stack)
        (folder / "go").touch()
        if "driver" in fault:
            assert driver.wait(100) == (143 if "terminate" in fault else -9), (folder / "log").read_text()
            driver = start()
        assert driver.wait(300) == 0, (folder / "log").read_text()
        said = "Going on with the run" if "driver" in fault else "is draining" if "drain" in fault else "Failure 1 of 3"
        assert said in (folder / "log").read_text()
        for ours, theirs in zip(result_in(folder), expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    assert everything_is_free()


def _runners():
    actors = ray._private.state.actors().values()
    is_drivers = lambda actor: actor["JobID"] != ray.get_runtime_context().get_job_id()
    return [a for a in actors if (a["ActorClassName"], a["State"]) == ("TFRunner", "ALIVE") and is_drivers(a)]


def _strike(cluster, fault, driver, stack):
    if "driver" in fault:
        driver.send_signal(signal.SIGTERM if "terminate" in fault else signal.SIGKILL)
    elif "runner" in fault:
        os.kill(_runners()[0]["Pid"], signal.SIGKILL)
    else:
        host = min(runner["Address"]["IPAddress"] for runner in _runners())
        node = cluster.nodes[host]
        stack.callback(lambda: cluster.nodes.update({host: cluster.add(host, gpus=count_gpus() * (host == HOSTS[0]))}))
        if "drain" in fault:
            cluster.drain(node)
            eventually(lambda: False, 1.5)  # The driver asks once a second.
            stack.callback(cluster.remove, node, abruptly=True)
        else:
            cluster.remove(node, abruptly=True)


def draw(seed):
    batch = random.Random(seed).randint(10, unedited.STEPS * unedited.EPOCHS - 10)
    return FAULTS[seed % len(FAULTS)], batch, bool(seed % 2)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401

    with contextlib.closing(LoopbackCluster()) as started:
        for number in range(int(sys.argv[1])):
            play(started, *draw(number))
            print(f"round {number}: {draw(number)}: the result of Keras alone", flush=True)
