"""Chooses how many threads a replica computes on, where the user has left that open."""

from __future__ import annotations

import contextlib
import math
from typing import Callable, NamedTuple, Sequence

import psutil
import ray

from autodist_ray.cluster.hosts import Host
from autodist_ray.common import process
from autodist_ray.compat.registry import private


class Cores(NamedTuple):
    """What a runner finds where it runs."""

    machine: str
    """Equal for nodes that share a kernel, as containers do."""
    usable: frozenset[int]
    """The cores that the process may run on."""
    unreserved: float
    """The CPUs of its node that Ray has given to nobody."""
    quota: float = math.inf
    """How many cores' time its container may use. `docker --cpus` sets that, and leaves every core usable."""


def cpu_quota() -> int:
    """The machine's cores, or fewer in a container."""
    return max(int(private("ray._private.utils:get_num_cpus")(override_docker_cpu_warning=True)), 1)


def cores_here() -> Cores:
    usable = range(psutil.cpu_count() or 1)
    with contextlib.suppress(AttributeError):  # Not on every system.
        usable = psutil.Process().cpu_affinity()
    by_node = private("ray._private.state:state").available_resources_per_node()
    unreserved = by_node.get(ray.get_runtime_context().get_node_id(), {}).get("CPU", 0)
    return Cores(process.machine(), frozenset(usable), unreserved, cpu_quota())


def threads_per_replica(hosts: Sequence[Host], found: Sequence[Cores], minds_others: bool) -> int:
    """The free cores of the host that has the fewest for each replica. All wait for that one, so more would not help.

    A node of 16 CPUs on which another job holds 4 gives two replicas 6 each, or 8 unless it `minds_others`.
    """

    def share(host: Host, own: Cores) -> float:
        free = min(host.node.cpus, host.cpus + own.unreserved) if minds_others else host.node.cpus
        beside = (each for each, its in zip(hosts, found) if its.machine == own.machine and its.usable & own.usable)
        return min(
            min(free, own.quota) / host.replicas, len(own.usable) / sum(max(each.replicas, 1) for each in beside)
        )

    return max(math.floor(min(share(host, own) for host, own in zip(hosts, found) if host.replicas)), 1)


class ThreadChoice:
    """A run's threads, chosen at its first start. A process cannot change them, and they decide a sum's last bits."""

    def __init__(self) -> None:
        self._per_replica: dict[bool, int] = {}
        """By whether it is on GPUs: a run that finds them unusable starts again on CPUs."""
        self._found: Sequence[Cores] = ()

    def for_hosts(self, hosts: Sequence[Host], ask: Callable[[], Sequence[Cores]], minds_others: bool) -> list[int]:
        if not all(host.takes_free_cores for host in hosts):
            return [max(math.ceil(host.cpus), 1) for host in hosts]
        on_gpus = any(host.gpus for host in hosts)
        if on_gpus not in self._per_replica:
            self._found = ask()
            self._per_replica[on_gpus] = threads_per_replica(hosts, self._found, minds_others)
        return [max(host.replicas, 1) * self._per_replica[on_gpus] for host in hosts]

    def would_rise_on(self, first: Sequence[Host]) -> bool:
        """Whether the first few hosts would get more by themselves, as where the others share their machine."""
        now = self._per_replica.get(False)
        return bool(now and threads_per_replica(first, self._found[: len(first)], minds_others=True) > now)

    def forget(self) -> None:
        """Once the processes have ended."""
        self._per_replica.clear()
