"""Reserves hosts in one placement group, or finds room in the group that we already run in."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import socket
import time
from dataclasses import dataclass
from typing import Any, Sequence

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autodist_ray.cluster.hosts import Host, Node, Request, choose_hosts, in_address_order, shapes_wanted
from autodist_ray.errors import PlacementError
from autodist_ray.strategy.resource_spec import ResourceSpec

logger = logging.getLogger("autodist_ray")

# Ray's view of free resources lags a little, so a refusal must stand this long to count.
_REFUSAL_S = 0.7
_ANSWER_S = 10.0


@dataclass
class Placement:
    hosts: list[Host]
    group: PlacementGroup
    bundles: list[int]
    is_ours: bool

    def actor_options(self, index: int) -> dict[str, Any]:
        host = self.hosts[index]
        return {
            "num_cpus": host.cpus,
            "num_gpus": host.gpus,
            "resources": {_address_resource(host): 0.001} if self.is_ours else {},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundles[index]),
        }

    def release(self) -> None:
        if self.is_ours:
            _remove([self.group])


def reserve(request: Request, wait_s: float, prefer: Sequence[str] = ()) -> Placement:
    """Reserve hosts, waiting up to `wait_s` for nodes to come free or to join."""
    enclosing = enclosing_group()
    if enclosing is not None:
        hosts = choose_hosts(request, _bundle_nodes(enclosing))
        return Placement(hosts, enclosing, [int(host.node.id) for host in hosts], is_ours=False)
    deadline = time.monotonic() + wait_s
    warned = False
    while True:
        try:
            return _reserve_now(request, prefer)
        except PlacementError as error:
            if time.monotonic() >= deadline:
                free = ray.available_resources()
                raise PlacementError(
                    f"{error}\nFree in the whole cluster: {free.get('CPU', 0):g} CPUs and "
                    f"{free.get('GPU', 0):g} GPUs, after waiting {wait_s:g} s."
                ) from None
            if not warned:
                logger.warning("Waiting up to %g s for hosts. %s", wait_s, error)
                warned = True
        _wait_for_change(request, min(deadline, time.monotonic() + 15))


def _wait_for_change(request: Request, deadline: float) -> None:
    """Wait until a node joins or leaves, or resources come free."""
    known = _alive_ids()
    # A pending group is what makes an autoscaler add nodes.
    demand = ray.util.placement_group(bundles_wanted(request), "STRICT_SPREAD")
    try:
        time.sleep(0.2)
        while time.monotonic() < deadline and _alive_ids() == known and _state(demand) != "CREATED":
            time.sleep(0.2)
    finally:
        _remove([demand])


def bundles_wanted(request: Request) -> list[dict[str, float]]:
    return [_bundle(cpus, gpus) for cpus, gpus in shapes_wanted(request)]


def preview(request: Request) -> list[Host]:
    """The hosts that a run would get now."""
    placement = reserve(request, 0)
    placement.release()
    return placement.hosts


def has_room_beside(request: Request, hosts: Sequence[Host]) -> bool:
    """Whether the request would get more hosts now than the ones that it holds."""
    if enclosing_group() is not None:
        return False
    held = {host.node.id for host in hosts}
    try:
        wider = choose_hosts(request, list_nodes([host.node.address for host in hosts]))
    except PlacementError:
        return False
    return len(wider) > len(hosts) and any(_are_free([h for h in wider if h.node.id not in held]))


def enclosing_group() -> PlacementGroup:
    return ray.util.get_current_placement_group()


def list_nodes(prefer: Sequence[str] = ()) -> list[Node]:
    """The live nodes: those in `prefer` first, then the driver's, then by address."""
    alive = [entry for entry in ray.nodes() if entry["Alive"]]
    own = None if ray.util.client.ray.is_connected() else ray.get_runtime_context().get_node_id()
    own_address = next((entry["NodeManagerAddress"] for entry in alive if entry["NodeID"] == own), None)
    nodes = []
    for entry in alive:
        address, resources = entry["NodeManagerAddress"], entry["Resources"]
        aliases = [entry["NodeManagerHostname"].lower()]
        if address == own_address or len(alive) == 1:
            aliases += ["localhost", "127.0.0.1"]
        cpus, gpus = resources.get("CPU", 0), int(resources.get("GPU", 0))
        nodes.append(Node(entry["NodeID"], address, cpus, gpus, tuple(aliases)))
    first = [*prefer, own_address]
    return sorted(in_address_order(nodes), key=lambda n: [*first, n.address].index(n.address))


def _reserve_now(request: Request, prefer: Sequence[str]) -> Placement:
    """Ray does not say what is free on which node, so ask, and learn from each refusal."""
    nodes = _with_resolved_names(request, list_nodes(prefer))
    for _ in range(100):
        hosts = choose_hosts(request, nodes)
        group = _ask(hosts)
        try:
            granted = _granted([group])[0]
        except BaseException:
            _remove([group])
            raise
        if granted:
            return Placement(hosts, group, list(range(len(hosts))), is_ours=True)
        _remove([group])
        for host, free in zip(hosts, _are_free(hosts)):
            if not free:
                less: dict[str, Any] = {"gpus": host.gpus - 1} if host.gpus else {"busy": True}
                nodes[nodes.index(host.node)] = dataclasses.replace(host.node, **less)
    raise PlacementError("Ray granted each host alone but never all together; other jobs keep taking them.")


def _with_resolved_names(request: Request, nodes: list[Node]) -> list[Node]:
    """Let a resource file call a node by any name that resolves to its address."""
    known = {name for node in nodes for name in (node.address, *node.aliases)}
    for name in request.nodes if isinstance(request, ResourceSpec) else ():
        if name.partition("#")[0] not in known:
            try:
                address = socket.gethostbyname(name)
            except (OSError, UnicodeError):
                continue
            nodes = [dataclasses.replace(n, aliases=(*n.aliases, name)) if n.address == address else n for n in nodes]
    return nodes


def _are_free(hosts: Sequence[Host]) -> list[bool]:
    groups = [_ask([host]) for host in hosts]
    try:
        return _granted(groups)
    finally:
        _remove(groups)


def _ask(hosts: Sequence[Host]) -> PlacementGroup:
    bundles = [{**_bundle(host.cpus, host.gpus), _address_resource(host): 0.001} for host in hosts]
    options = {}
    if "bundle_label_selector" in inspect.signature(ray.util.placement_group).parameters:
        # An address alone is not enough where nodes share one. Ray 2.10 has no way to say this.
        options["bundle_label_selector"] = [{"ray.io/node-id": host.node.id} for host in hosts]
    return ray.util.placement_group(bundles, "STRICT_SPREAD", **options)


def _granted(groups: Sequence[PlacementGroup]) -> list[bool]:
    start = time.monotonic()
    while True:
        states = [_state(group) for group in groups]
        waited = time.monotonic() - start
        answers = {"CREATED", "NO_RESOURCES", "INFEASIBLE"} if waited > _REFUSAL_S else {"CREATED"}
        if answers.issuperset(states) or waited > _ANSWER_S:
            return [state == "CREATED" for state in states]
        time.sleep(0.01)


def _state(group: PlacementGroup) -> str:
    table = ray.util.placement_group_table(group)
    return "CREATED" if table["state"] == "CREATED" else table["stats"]["scheduling_state"]


def _remove(groups: Sequence[PlacementGroup]) -> None:
    """Remove groups, and wait until the cluster shows their resources as free again."""
    for group in groups:
        ray.util.remove_placement_group(group)
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        names = " ".join([*ray.cluster_resources(), *ray.available_resources()])
        if not any(group.id.hex() in names for group in groups):
            return
        time.sleep(0.02)


def _alive_ids() -> set[str]:
    return {entry["NodeID"] for entry in ray.nodes() if entry["Alive"]}


def _bundle(cpus: float, gpus: int) -> dict[str, float]:
    return {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}


def _address_resource(host: Host) -> str:
    return f"node:{host.node.address}"


def _bundle_nodes(group: PlacementGroup) -> list[Node]:
    """The group's bundles as nodes, less what the caller itself holds of the first."""
    ray.get(group.ready())
    by_id = {node.id: node for node in list_nodes()}
    homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    held = {name.split("_group_")[0]: n for name, n in ray.get_runtime_context().get_assigned_resources().items()}
    nodes = []
    for index, bundle in enumerate(group.bundle_specs):
        cpus, gpus = (bundle.get(name, 0) - (0 if index else held.get(name, 0)) for name in ("CPU", "GPU"))
        nodes.append(dataclasses.replace(by_id[homes[index]], id=str(index), cpus=cpus, gpus=int(gpus)))
    return nodes
