"""Four Ray hosts on this machine: network namespaces with shaped links as root, else loopback addresses."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import ray

_INSIDE = "AUTODIST_RAY_BENCH_NAMESPACE"
HOSTS, MOST_HOSTS = 4, 8


def enter_private_network():
    """Start this command again in namespaces of its own, which take every link and process with them."""
    if _INSIDE not in os.environ and os.geteuid() == 0 and all(map(shutil.which, ("unshare", "ip", "tc"))):
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if subprocess.run([*unshare, "true"]).returncode == 0:
            os.execvpe(
                "unshare", [*unshare, sys.executable, "-m", "benchmarks", *sys.argv[1:]], {**os.environ, _INSIDE: "1"}
            )


def _run(command, check=True):
    subprocess.run(command.split(), check=check, stderr=None if check else subprocess.DEVNULL)


class Testbed:
    def __init__(self):
        self.can_shape = _INSIDE in os.environ
        self._home = tempfile.TemporaryDirectory(prefix="bench-")
        # Without this file, a Ray head asks cloud metadata addresses where it is.
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.update(HOME=self._home.name, RAY_TMPDIR=self._home.name, RAY_USAGE_STATS_ENABLED="0")
        os.environ.update(
            TF_CPP_MIN_LOG_LEVEL="3", PYTHONPATH=str(Path(__file__).parents[1]), RAY_enable_worker_prestart="0"
        )
        network = "10.88.0" if self.can_shape else "127.0.0"
        self._addresses = [f"{network}.{number}" for number in range(2, MOST_HOSTS + 2)]
        self.hosts = self._addresses[:HOSTS]
        if self.can_shape:
            self._make_links()
        command = str(Path(sys.executable).with_name("ray"))
        subprocess.run([command, "get-auth-token", "--generate"], capture_output=True)
        head, common = f"{network}.100", [command, "start", "--block", "--object-store-memory=1000000000"]
        options = ["--head", "--port=6399", "--num-cpus=0", "--include-dashboard=false", f"--node-ip-address={head}"]
        self._head, self._common = head, common
        self._nodes = {"head": subprocess.Popen(common + options, stdout=subprocess.DEVNULL)}
        self._wait_for(0)
        for host in self.hosts:
            self.start(host)

    def start(self, host):
        index = self._addresses.index(host)
        inside = ["ip", "netns", "exec", f"host{index}"] if self.can_shape else []
        ports = [f"--min-worker-port={20_000 + 2000 * index}", f"--max-worker-port={21_999 + 2000 * index}"]
        options = [f"--address={self._head}:6399", "--num-cpus=12", f"--node-ip-address={host}", *ports]
        self._wait_for(len(self._nodes) - 1)  # For Ray to notice those that were killed.
        self._nodes[host] = subprocess.Popen(inside + self._common + options, stdout=subprocess.DEVNULL)
        self._wait_for(len(self._nodes) - 1)

    def kill(self, host):
        """With no warning to Ray."""
        node = psutil.Process(self._nodes.pop(host).pid)
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @contextlib.contextmanager
    def with_only(self, count):
        for host in self.hosts[count:]:
            self.kill(host)
        self._wait_for(count)
        try:
            yield
        finally:
            for host in self.hosts[count:]:
                self.start(host)

    @contextlib.contextmanager
    def with_all(self):
        """`MOST_HOSTS` of them. The further ones are never shaped."""
        for host in self._addresses[HOSTS:]:
            self.start(host)
        try:
            yield
        finally:
            for host in self._addresses[HOSTS:]:
                self.kill(host)
            self._wait_for(HOSTS)

    @property
    def rates(self):
        return [None, "1gbit", "200mbit"] if self.can_shape else [None]

    def shape(self, rate):
        """Limit every host's link, both ways; None lifts the limit."""
        for index in range(HOSTS if self.can_shape else 0):
            for where, device in (("", f"link{index}"), (f"-n host{index}", "eth0")):
                if rate:
                    _run(f"tc {where} qdisc replace dev {device} root tbf rate {rate} burst 128kb latency 100ms")
                else:
                    _run(f"tc {where} qdisc del dev {device} root", check=False)

    def close(self):
        ray.shutdown()
        for node in reversed(self._nodes.values()):
            node.terminate()
            node.wait()  # The head goes last: a host that is still starting would wait for it.

    def _wait_for(self, count):
        if not ray.is_initialized():
            time.sleep(4)
            ray.init(f"{self._head}:6399", _node_ip_address=self._head, logging_level="ERROR", log_to_driver=False)
        deadline = time.monotonic() + 120
        while sum(node["Alive"] for node in ray.nodes()) != count + 1:
            if time.monotonic() > deadline:
                raise RuntimeError("A Ray node did not start.")
            time.sleep(0.2)

    def _make_links(self):
        os.makedirs("/run/netns", exist_ok=True)
        _run("mount -t tmpfs none /run/netns")
        for command in (
            "link set lo up",
            "link add hub type bridge",
            "addr add 10.88.0.100/24 dev hub",
            "link set hub up",
        ):
            _run(f"ip {command}")
        for index, host in enumerate(self._addresses):
            _run(f"ip netns add host{index}")
            _run(f"ip link add link{index} type veth peer name eth0 netns host{index}")
            _run(f"ip link set link{index} master hub up")
            for command in ("link set lo up", f"addr add {host}/24 dev eth0", "link set eth0 up"):
                _run(f"ip -n host{index} {command}")
