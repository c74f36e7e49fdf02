"""Reserves hosts in one placement group, or finds room in the group that we already run in."""

from __future__ import annotations

import dataclasses
import inspect
import socket
import time
from dataclasses import dataclass
from typing import Any, Collection, Iterable, NamedTuple, Sequence

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autodist_ray.cluster import connection, growth
from autodist_ray.cluster.drains import draining_ids
from autodist_ray.cluster.hosts import Host, Node, Request, choose_hosts, in_address_order, shapes_wanted
from autodist_ray.common.log import logger
from autodist_ray.errors import PlacementError
from autodist_ray.strategy.resource_spec import ResourceSpec

# Ray's view of free resources lags a little, so a refusal must stand this long to count.
_REFUSAL_S = 0.7
_ANSWER_S = 10.0


class Patience(NamedTuple):
    """How long to wait for hosts."""

    seconds: float
    gives_up_early: bool = False
    """On what the cluster's nodes cannot give even when they are free, unless it has an autoscaler."""


class Seat(NamedTuple):
    group: PlacementGroup
    bundle: int
    is_lent: bool = False
    """Whether our own process holds its CPUs. That one only waits for the runner, which then reserves none."""


@dataclass
class Placement:
    """Seats share a group unless they were reserved apart. Hosts that replace lost ones are in another."""

    hosts: list[Host]
    seats: list[Seat]
    is_ours: bool

    def actor_options(self, index: int) -> dict[str, Any]:
        host, seat = self.hosts[index], self.seats[index]
        return {
            "num_cpus": 0 if seat.is_lent else host.cpus,
            "num_gpus": host.gpus,
            "resources": {_address_resource(host): 0.001} if self.is_ours else {},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(seat.group, seat.bundle),
        }

    def first(self, count: int) -> Placement:
        return Placement(self.hosts[:count], self.seats[:count], self.is_ours)

    def release(self, but_for: Placement | None = None) -> None:
        kept = {seat.group.id for seat in (but_for.seats if but_for else ())}
        if self.is_ours:
            _remove(list({seat.group.id: seat.group for seat in self.seats if seat.group.id not in kept}.values()))


class Held:
    """An earlier placement, whose seats the next may take over. The hosts at `answered` are known to be alive."""

    def __init__(self, placement: Placement | None = None, answered: Collection[int] = ()) -> None:
        self._placement = placement = placement or Placement([], [], is_ours=False)
        self._by_node = {host.node.id: (host, seat) for host, seat in zip(placement.hosts, placement.seats)}
        self._answers = {placement.hosts[index].node.id: True for index in answered}

    def hosts_among(self, nodes: Iterable[Node]) -> list[Host]:
        return [self._by_node[node.id][0] for node in nodes if node.id in self._by_node]

    def seat_of(self, host: Host) -> Seat | None:
        before, seat = self._by_node.get(host.node.id, (host, None))
        return seat if (before.cpus, before.gpus) == (host.cpus, host.gpus) else None

    def without_the_silent(self, nodes: list[Node]) -> list[Node]:
        """Ray lists a dead node for a while, but grants nothing on it."""
        doubted = [host for host in self.hosts_among(nodes) if host.node.id not in self._answers]
        # Nothing is asked for that could still be coming free, so a refusal counts sooner.
        answers = _are_free(list(map(_for_nothing, doubted)), _REFUSAL_S / 5)
        self._answers.update(zip((host.node.id for host in doubted), answers))
        return [node for node in nodes if self._answers.get(node.id, True)]

    def doubt_again(self) -> None:
        """A silent node may only have been slow."""
        self._answers = {node: True for node, has_answered in self._answers.items() if has_answered}

    def release(self, but_for: Placement | None = None) -> None:
        placement, self._placement, self._by_node = self._placement, Placement([], [], is_ours=False), {}
        placement.release(but_for)


def reserve(
    request: Request, patience: Patience, prefer: Sequence[str] = (), held: Held | None = None, apart: bool = False
) -> Placement:
    """Reserve hosts, waiting for nodes to come free or to join. Those reserved `apart` can be freed singly."""
    enclosing, held = enclosing_group(), held or Held()
    if enclosing is not None:
        return _within(enclosing, request)
    start, warned = time.monotonic(), False
    while True:
        try:
            return _reserve_now(request, prefer, held, apart)
        except PlacementError as error:
            wait_s = patience.seconds
            if patience.gives_up_early or connection.is_ours():
                wait_s = min(wait_s, growth.worth_waiting_s(request, _with_resolved_names(request, list_nodes())))
            deadline = start + wait_s
            if time.monotonic() >= deadline:
                free = ray.available_resources()
                raise PlacementError(
                    f"{error}\nFree in the whole cluster: {free.get('CPU', 0):g} CPUs and "
                    f"{free.get('GPU', 0):g} GPUs, after waiting {wait_s:g} s."
                ) from None
            if not warned:
                logger.warning("Waiting up to %g s for hosts. %s", wait_s, error)
                warned = True
        _wait_for_change(request, held, min(deadline, time.monotonic() + 15))
        held.doubt_again()


def _within(group: PlacementGroup, request: Request) -> Placement:
    try:
        hosts = choose_hosts(request, _bundle_nodes(group))
    except PlacementError as error:
        raise PlacementError(
            f"{error}\nThis runs in a placement group, as a Tune trial does, and can use only its bundles. "
            "Give it a bundle for each host, after the one for its own Python."
        ) from None
    is_lent = _lends_its_cpus(group)
    return Placement(hosts, [Seat(group, int(host.node.id), is_lent) for host in hosts], is_ours=False)


def _wait_for_change(request: Request, held: Held, deadline: float) -> None:
    """Wait until a node joins or leaves, or resources come free."""
    known, bundles = _alive_ids(), bundles_wanted(request)
    for host in held.hosts_among(list_nodes()):
        if _bundle(host.cpus, host.gpus) in bundles:
            bundles[bundles.index(_bundle(host.cpus, host.gpus))] = {_address_resource(host): 0.001}
    # A pending group is what makes an autoscaler add nodes.
    demand = ray.util.placement_group(bundles, "STRICT_SPREAD")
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
    placement = reserve(request, Patience(0))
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


def nodes_in_reach() -> list[Node]:
    group = enclosing_group()
    return list_nodes() if group is None else _bundle_nodes(group)


def list_nodes(prefer: Sequence[str] = ()) -> list[Node]:
    """The live nodes that are not being drained: those in `prefer` first, then the driver's, then by address."""
    leaving = draining_ids()
    alive = [entry for entry in ray.nodes() if entry["Alive"] and entry["NodeID"] not in leaving]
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


def _reserve_now(request: Request, prefer: Sequence[str], held: Held, apart: bool) -> Placement:
    """Ray does not say what is free on which node, so ask, and learn from each refusal."""
    nodes = _with_resolved_names(request, held.without_the_silent(list_nodes(prefer)))
    for _ in range(100):
        hosts = choose_hosts(request, nodes)
        new = [host for host in hosts if not held.seat_of(host)]
        groups = [_ask([host]) for host in new] if apart or not new else [_ask(new)]
        try:
            granted = all(_granted(groups))
        except BaseException:
            _remove(groups)
            raise
        if granted:
            seats = [Seat(groups[at], 0) if apart else Seat(groups[0], at) for at in range(len(new))]
            return Placement(hosts, [held.seat_of(host) or seats[new.index(host)] for host in hosts], is_ours=True)
        _remove(groups)
        refused = [host for host, free in zip(new, _are_free(new)) if not free]
        if held.hosts_among(host.node for host in refused if not host.gpus):
            # What is in the way may be our own seat, of another size.
            held.release()
            continue
        for host in refused:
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


def _for_nothing(host: Host) -> Host:
    return Host(dataclasses.replace(host.spec, gpus=()), host.node, 0)


def _are_free(hosts: Sequence[Host], refusal_s: float = _REFUSAL_S) -> list[bool]:
    groups = [_ask([host]) for host in hosts]
    try:
        return _granted(groups, refusal_s)
    finally:
        _remove(groups)


def _ask(hosts: Sequence[Host]) -> PlacementGroup:
    bundles = [{**_bundle(host.cpus, host.gpus), _address_resource(host): 0.001} for host in hosts]
    options = {}
    if "bundle_label_selector" in inspect.signature(ray.util.placement_group).parameters:
        # An address alone is not enough where nodes share one. Ray 2.10 has no way to say this.
        options["bundle_label_selector"] = [{"ray.io/node-id": host.node.id} for host in hosts]
    return ray.util.placement_group(bundles, "STRICT_SPREAD", **options)


def _granted(groups: Sequence[PlacementGroup], refusal_s: float = _REFUSAL_S) -> list[bool]:
    start = time.monotonic()
    while True:
        states = [_state(group) for group in groups]
        waited = time.monotonic() - start
        answers = {"CREATED", "NO_RESOURCES", "INFEASIBLE"} if waited > refusal_s else {"CREATED"}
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
    while groups and time.monotonic() < deadline:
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
    """The group's bundles as nodes, less what the caller keeps of the first."""
    ray.get(group.ready())
    by_id = {node.id: node for node in list_nodes()}
    homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    held = {} if _lends_its_cpus(group) else _held_by_the_caller()
    nodes = []
    for index, bundle in enumerate(group.bundle_specs):
        cpus, gpus = (bundle.get(name, 0) - (0 if index else held.get(name, 0)) for name in ("CPU", "GPU"))
        nodes.append(dataclasses.replace(by_id[homes[index]], id=str(index), cpus=cpus, gpus=int(gpus)))
    return nodes


def _held_by_the_caller() -> dict[str, float]:
    return {name.split("_group_")[0]: n for name, n in ray.get_runtime_context().get_assigned_resources().items()}


def _lends_its_cpus(group: PlacementGroup) -> bool:
    """Whether the caller holds the whole group, as a Tune trial does by default. A GPU cannot be lent."""
    first, *others = group.bundle_specs
    return not others and not first.get("GPU") and _held_by_the_caller().get("CPU", 0) >= first.get("CPU", 0)
