"""Chooses hosts and devices from a list of nodes. Pure: it knows nothing of Ray."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from dataclasses import dataclass
from typing import Callable, Optional, Sequence, Tuple, Union

from autodist_ray.cluster.config import ScalingConfig
from autodist_ray.common import checks
from autodist_ray.errors import PlacementError
from autodist_ray.strategy.resource_file import NodeSpec
from autodist_ray.strategy.resource_spec import ResourceSpec, from_nodes, nodes_of


@dataclass(frozen=True)
class Node:
    """A Ray node, or a bundle of the placement group that we run inside."""

    id: str
    address: str
    cpus: float
    gpus: int = 0
    aliases: tuple[str, ...] = ()
    busy: bool = False
    """Something else holds what we would ask of it."""


@dataclass(frozen=True)
class Host:
    spec: NodeSpec
    """Its address is the host's name in strategies and results."""
    node: Node
    cpus: float
    """Those that are reserved."""
    takes_free_cores: bool = False
    """Whether it may compute on more than those."""

    @property
    def name(self) -> str:
        return self.spec.address

    @property
    def gpus(self) -> int:
        return len(self.spec.gpus)

    @property
    def replicas(self) -> int:
        return 0 if self.spec.owner_only else self.gpus or len(self.spec.cpus)


@dataclass(frozen=True)
class Replicas:
    """So many replicas, spread over whichever hosts have room."""

    count: int
    cpus_per_replica: float
    use_gpu: bool


# A tuple of hosts asks for the same shapes again, on the same nodes if they still exist.
Wanted = Union[ScalingConfig, ResourceSpec, Replicas]
Request = Union[ScalingConfig, ResourceSpec, Replicas, Tuple[Host, ...]]
_Fit = Callable[[Node], Optional[Host]]


def resources_of(hosts: Sequence[Host]) -> ResourceSpec:
    return from_nodes(host.spec for host in hosts)


def in_address_order(nodes: Sequence[Node]) -> list[Node]:
    return sorted(nodes, key=lambda n: (re.sub(r"\d+", lambda m: m[0].zfill(6), n.address), -n.cpus, n.id))


def shapes_wanted(request: Request) -> list[tuple[float, int]]:
    """The CPUs and GPUs of each host asked for, taking one host and one replica where it is left open."""
    if isinstance(request, ResourceSpec):
        return [(len(spec.gpus or spec.cpus), len(spec.gpus)) for spec in nodes_of(request)]
    if isinstance(request, Replicas):
        return [(request.cpus_per_replica, int(request.use_gpu))] * request.count
    if isinstance(request, ScalingConfig):
        counts = request.replicas_per_host or 1
        if isinstance(counts, int):
            counts = [counts] * (request.num_hosts or request.min_hosts or 1)
        return [(max(n, 1) * (request.cpus_per_replica or 1), n if request.use_gpu else 0) for n in counts]
    return [(host.cpus, host.gpus) for host in request]


def with_devices(config: ScalingConfig, nodes: Sequence[Node]) -> ScalingConfig:
    """`use_gpu=None` means GPUs if there are any, busy or not, unless the nodes can meet the request on CPUs alone."""
    if config.use_gpu is not None:
        return config
    on_gpus, on_cpus = (dataclasses.replace(config, use_gpu=use_gpu) for use_gpu in (True, False))
    can_meet = lambda each: any(host.replicas for host in _by_config(each, list(nodes))[0])
    return on_gpus if any(node.gpus for node in nodes) and (can_meet(on_gpus) or not can_meet(on_cpus)) else on_cpus


def layout_of(hosts: Sequence[Host]) -> str:
    """In one line."""
    names: dict[str, list[str]] = {}
    for host in hosts:
        kind = f"{host.replicas} {'GPU' if host.gpus else 'CPU'} replica{'s' * (host.replicas > 1)}"
        names.setdefault(kind if host.replicas else "no replica", []).append(host.name)
    return "; ".join(f"{kind} on {'each of ' * (len(own) > 1)}{checks.listed(own)}" for kind, own in names.items())


def choose_hosts(request: Request, nodes: Sequence[Node]) -> list[Host]:
    """Meet the request, preferring nodes that come earlier."""
    free = [node for node in nodes if not node.busy]
    if isinstance(request, ScalingConfig):
        hosts, asked = _by_config(with_devices(request, nodes), free)
    elif isinstance(request, Replicas):
        hosts, asked = _by_total(request, free)
    elif isinstance(request, ResourceSpec):
        hosts, asked = _by_address(request, free)
    else:
        hosts, asked = _as_before(request, free)
    if not any(host.replicas for host in hosts):
        table = "\n".join(
            f"  {n.address}: {n.cpus:g} CPUs, {n.gpus} GPUs" + (" (in use)" if n.busy else "") for n in nodes
        )
        raise PlacementError(
            f"Asked for {asked}. Available:\n{table}\n"
            "Lower num_hosts, replicas_per_host or cpus_per_replica, or add nodes."
        )
    return [dataclasses.replace(host, takes_free_cores=_leaves_threads_open(request)) for host in hosts]


def _leaves_threads_open(request: Request) -> bool:
    if isinstance(request, ScalingConfig):
        return request.cpus_per_replica is None
    return request[0].takes_free_cores if isinstance(request, tuple) else isinstance(request, ResourceSpec)


def _by_config(config: ScalingConfig, nodes: list[Node]) -> tuple[list[Host], str]:
    given = config.replicas_per_host
    if isinstance(given, int) or given is None:
        counts: list[int | None] = [given] * (config.num_hosts or len(nodes))
        needed = config.min_hosts or config.num_hosts or 1
    else:
        counts, needed = list(given), config.min_hosts or len(given)

    def fit(count: int | None) -> _Fit:
        return lambda node: _host(node, count, bool(config.use_gpu), config.cpus_per_replica or 1)

    hosts = [h for h in _assign([fit(n) for n in counts], [n or 0 for n in counts], nodes) if h]
    each = f"{config.cpus_per_replica or 1:g} CPUs" + (" and 1 GPU" if config.use_gpu else "")
    shown = list(given) if isinstance(given, tuple) else given or 1
    asked = f"{needed} hosts with {shown} replicas each, at {each} a replica; {len(hosts)} hosts have that free"
    return _named(hosts) if len(hosts) >= needed else [], asked


def _by_total(request: Replicas, nodes: list[Node]) -> tuple[list[Host], str]:
    counts = [0] * len(nodes)
    each = f"{request.cpus_per_replica:g} CPUs" + (" and 1 GPU" if request.use_gpu else "")
    asked = f"{request.count} replicas with {each} each"

    def host(index: int, count: int) -> Host | None:
        return _host(nodes[index], count, request.use_gpu, request.cpus_per_replica)

    for _ in range(request.count):
        roomy = [index for index, count in enumerate(counts) if host(index, count + 1)]
        if not roomy:
            return [], asked
        counts[min(roomy, key=counts.__getitem__)] += 1
    return _named([h for h in (host(i, count) for i, count in enumerate(counts) if count) if h]), asked


def _by_address(spec: ResourceSpec, nodes: list[Node]) -> tuple[list[Host], str]:
    def fit(wanted: NodeSpec) -> _Fit:
        address = wanted.address.partition("#")[0]
        exact = any(node.address == address for node in nodes)

        def on(node: Node) -> Host | None:
            named = node.address == address if exact else address in node.aliases
            return _placed(wanted, node, len(wanted.gpus or wanted.cpus)) if named else None

        return on

    specs = nodes_of(spec)
    hosts = _assign([fit(s) for s in specs], [len(s.gpus or s.cpus) for s in specs], nodes)
    lacking = [
        f"{s.address} with {len(s.gpus or s.cpus)} CPUs and {len(s.gpus)} GPUs"
        for s, host in zip(specs, hosts)
        if host is None
    ]
    return [] if lacking else [host for host in hosts if host], ", and ".join(lacking)


def _as_before(before: Sequence[Host], nodes: list[Node]) -> tuple[list[Host], str]:
    hosts: list[Host | None] = []
    for old in before:
        same = [node for node in nodes if node.id == old.node.id]
        hosts.append(_placed(old.spec, same[0], old.cpus) if same else None)
    spare = [node for node in nodes if node.id not in {host.node.id for host in hosts if host}]
    lost = [index for index, host in enumerate(hosts) if host is None]

    def fit(old: Host) -> _Fit:
        return lambda node: _placed(dataclasses.replace(old.spec, address=node.address), node, old.cpus)

    for index, host in zip(lost, _assign([fit(before[i]) for i in lost], [before[i].cpus for i in lost], spare)):
        hosts[index] = host
    asked = "hosts to replace " + ", ".join(
        f"{before[i].name} ({before[i].cpus:g} CPUs, {before[i].gpus} GPUs)" for i in lost
    )
    return _unique([host for host in hosts if host]) if all(hosts) else [], asked


def _host(node: Node, count: int | None, use_gpu: bool, cpus_per_replica: float) -> Host | None:
    if count == 0:
        return _placed(NodeSpec(node.address, owner_only=True), node, cpus_per_replica)
    if use_gpu:
        gpus = count or max(node.gpus, 1)
        cpus = gpus * cpus_per_replica
        # A GPU node with few CPUs still trains when nobody asked for more than the default.
        cpus = min(cpus, node.cpus) if cpus_per_replica == 1 else cpus
        return _placed(NodeSpec(node.address, gpus=tuple(range(gpus))), node, cpus)
    return _placed(NodeSpec(node.address, cpus=tuple(range(count or 1))), node, (count or 1) * cpus_per_replica)


def _placed(spec: NodeSpec, node: Node, cpus: float) -> Host | None:
    return Host(spec, node, cpus) if node.cpus + 1e-9 >= cpus and node.gpus >= len(spec.gpus) else None


def _assign(fits: Sequence[_Fit], sizes: Sequence[float], nodes: Sequence[Node]) -> list[Host | None]:
    """Give each wish its own node: in order if that serves all, else the largest wishes first."""

    def attempt(order: Sequence[int]) -> list[Host | None]:
        hosts: list[Host | None] = [None] * len(fits)
        left = list(nodes)
        for index in order:
            host = hosts[index] = next(filter(None, map(fits[index], left)), None)
            if host:
                left.remove(host.node)
        return hosts

    in_order = attempt(range(len(fits)))
    return in_order if all(in_order) else attempt(sorted(range(len(fits)), key=lambda i: -sizes[i]))


def _named(hosts: list[Host]) -> list[Host]:
    """Make the first host that trains the chief."""
    chief = next((host for host in hosts if host.replicas), None)
    return _unique([_with_spec(host, chief=host is chief) for host in hosts])


def _unique(hosts: list[Host]) -> list[Host]:
    """Nodes may share an address; the later ones are named `address#2` and so on."""
    seen: Counter[str] = Counter()
    result = []
    for host in hosts:
        base = host.name.partition("#")[0]
        seen[base] += 1
        result.append(_with_spec(host, address=base if seen[base] == 1 else f"{base}#{seen[base]}"))
    return result


def _with_spec(host: Host, **changes: object) -> Host:
    return dataclasses.replace(host, spec=dataclasses.replace(host.spec, **changes))  # type: ignore[arg-type]
