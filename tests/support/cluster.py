"""A Ray cluster on loopback addresses, which needs no root, and runners that tests can share."""

import contextlib
import dataclasses
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import ray
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2

from autodist_ray.cluster.runner import TFRunner
from autodist_ray.cluster.team import Team

HOSTS = ("127.0.0.2", "127.0.0.3", "127.0.0.4")
ROOT = Path(__file__).parents[2]


def count_gpus():
    if not shutil.which("nvidia-smi"):
        return 0
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.count("GPU ")


class LoopbackCluster:
    """A head with no CPUs, and a node for each host. The first node gets the machine's GPUs."""

    def __init__(self, hosts=HOSTS):
        ray_command = str(Path(sys.executable).with_name("ray"))
        subprocess.run([ray_command, "get-auth-token", "--generate"], capture_output=True)
        # Otherwise each node starts a worker for every CPU.
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
        head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 300 << 20}
        self._cluster = Cluster(initialize_head=True, head_node_args=head)
        self.address = self._cluster.address
        self.nodes = {host: self.add(host, gpus=0 if index else count_gpus()) for index, host in enumerate(hosts)}
        ray.init(self.address, logging_level="WARNING")

    def add(self, address, cpus=4, gpus=0):
        return self._cluster.add_node(
            node_ip_address=address, num_cpus=cpus, num_gpus=gpus, object_store_memory=300 << 20
        )

    def remove(self, node, abruptly=False):
        if abruptly:
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
            self._cluster.worker_nodes.remove(node)
        else:
            self._cluster.remove_node(node)

    def drain(self, node):
        """As a cloud does before it takes a spot instance."""
        reason, deadline_ms = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION, int(time.time() + 600) * 1000
        assert GcsClient(address=self.address).drain_node(node.node_id, reason, "", deadline_ms)[0]

    def close(self):
        ray.shutdown()
        self._cluster.shutdown()


@contextlib.contextmanager
def with_gpus(cluster, count):
    """One more node, on which Ray counts GPUs that are not there."""
    node = cluster.add("127.0.0.9", gpus=count)
    try:
        yield node
    finally:
        cluster.remove(node)


def everything_is_free():
    """Whether no placement group is left and every CPU has come back."""

    def check():
        groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        return not groups and ray.available_resources().get("CPU") == ray.cluster_resources().get("CPU")

    return eventually(check)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def run_python(*args, cwd=None, env=None, python=sys.executable, status=0):
    """Run a driver in a process of its own, and return all that it printed."""
    done = subprocess.run(
        [str(python), *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=380,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


class SharedTeam(Team):
    """Takes runners that have already loaded TensorFlow, which is most of a start-up, and hands them back."""

    idle = {}

    def __init__(self, placement, *arguments):
        # Their threads must follow from their kind, whatever is free.
        placement.hosts = [dataclasses.replace(host, takes_free_cores=False) for host in placement.hosts]
        super().__init__(placement, *arguments)

    def _new_runner(self, index):
        host = self.hosts[index]
        if host.gpus:
            return super()._new_runner(index)
        spare = self.idle.setdefault(self._kind(host), [])
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(host.node.id, soft=False)
        options = {"num_cpus": 0, "max_concurrency": 8, "scheduling_strategy": place}
        return spare.pop() if spare else ray.remote(TFRunner).options(**options).remote()

    def close(self):
        for host, runner in list(zip(self.hosts, self.runners)):
            if not host.gpus and ray.wait([runner.call.remote("entries")], timeout=5)[0] and self._is_at_rest(runner):
                self.idle[self._kind(host)].append(runner)
                self.runners.remove(runner)
        super().close()

    @staticmethod
    def _kind(host):
        """TensorFlow fixes its devices and threads once for each process."""
        return host.node.id, host.spec.cpus, host.cpus

    @staticmethod
    def _is_at_rest(runner):
        """And not too large: earlier trainers' engines stay in its memory. Servers rename its devices for good."""

        def has_servers(_):
            from autodist_ray.compat import tf_internals

            return tf_internals.context.context()._collective_ops_server_def is not None

        try:
            if ray.get(runner.__ray_call__.remote(has_servers)):
                return False
            peak_kb = ray.get(runner.__ray_call__.remote(lambda _: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
            return peak_kb < 2e6 and eventually(
                lambda: not any(each.stack for each in ray.get(runner.progress.remote())), 2
            )
        except ray.exceptions.RayError:
            return False
