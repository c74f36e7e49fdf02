"""What AutoDist is known to get wrong, hang on or crash on. Each rule has a test on the real package."""

from __future__ import annotations

from collections import Counter
from typing import Collection, NamedTuple

from autodist_ray.errors import UnsupportedError
from autodist_ray.strategy import strategy_pb2 as pb
from autodist_ray.strategy.graph_item import GraphItem
from autodist_ray.strategy.message import Strategy, additions
from autodist_ray.strategy.resource_spec import DeviceSpec, DeviceType

_RING = pb.AllReduceSynchronizer.Spec.Value("RING")
_WAY_OUT = "The built-in engine, with a builder from autodist_ray.strategy, trains this exactly."


class Traits(NamedTuple):
    """The names of the variables that set off a fault."""

    normalized: Collection[str]
    """Those of batch normalization."""
    fixed_lookups: Collection[str]
    """Tables of which a statically known number of rows is looked up."""
    counted: Collection[str]
    """Those whose update reads a step counter, for a schedule or a bias correction."""


def review(strategy: Strategy, graph_item: GraphItem, traits: Traits) -> str | None:
    """Refuse what cannot run, and return a warning if the run will not be what the strategy says."""
    normalized, fixed_lookups, counted = traits
    refuse_additions(strategy)
    moved = sorted({node.var_name for node in _racing(strategy)})
    strategy = runnable(strategy)
    per_host = Counter(device.host_address for device in _replicas(strategy))
    spans_hosts, is_replicated = len(per_host) > 1, sum(per_host.values()) > 1
    sparse = {variable.name for variable in graph_item if variable.sparse}
    wrong: dict[str, list[str]] = {}
    for node in strategy.node_config:
        name, is_split = node.var_name, len(node.part_config) > 1
        is_served = (node.part_config[0] if node.part_config else node).HasField("PSSynchronizer")
        if name in sparse and not is_served and (spans_hosts if is_split else is_replicated and name in fixed_lookups):
            why = "its parts get different numbers of rows" if is_split else "the number of rows looked up is static"
            raise UnsupportedError(
                f"AutoDist crashes when it all-reduces the sparse variable {name}: {why}. {_WAY_OUT}"
            )
        if name in normalized and is_served and spans_hosts:
            raise UnsupportedError(
                f"AutoDist hangs on BatchNormalization under a parameter server, as for {name}. "
                f"Use AllReduce. {_WAY_OUT}"
            )
        if name in sparse and is_split:
            wrong.setdefault("partitioning sends rows to the wrong parts", []).append(name)
        elif name in sparse and is_served and spans_hosts:
            wrong.setdefault("a row is divided only by the hosts that touched it", []).append(name)
        elif name in sparse and not is_served and is_replicated:
            wrong.setdefault("all-reduce sums rows instead of averaging them", []).append(name)
        elif is_served and len(set(per_host.values())) > 1:
            wrong.setdefault("each host counts the same, however many replicas it has", []).append(name)
        if name in counted and is_served and spans_hosts:
            wrong.setdefault("the optimizer counts each step once for every host", []).append(name)
    warnings = []
    if moved:
        warnings.append(
            "Across hosts, AutoDist crashes when a ring all-reduce and a parameter server share a step, "
            f"so the parameter server also takes {', '.join(moved)}."
        )
    if wrong:
        causes = "; ".join(f"for {', '.join(names)}, {cause}" for cause, names in wrong.items())
        warnings.append(f"AutoDist will not train as one process would: {causes}.")
    return " ".join([*warnings, _WAY_OUT]) if warnings else None


def refuse_additions(strategy: Strategy) -> None:
    if additions(strategy):
        raise UnsupportedError(
            f"The strategy uses {' and '.join(additions(strategy))}, which AutoDist does not have. "
            "Use the built-in engine, or a strategy without that."
        )


def runnable(strategy: Strategy) -> Strategy:
    """The nearest strategy that AutoDist can run."""
    result = strategy.copy()
    for node in _racing(result):
        node.PSSynchronizer.CopyFrom(_nodes_with(result, "PSSynchronizer")[0].PSSynchronizer)
    if uses_ring(result):
        for node in _nodes_with(result, "AllReduceSynchronizer"):
            node.AllReduceSynchronizer.spec = _RING
    return result


def uses_ring(strategy: Strategy) -> bool:
    """NCCL, AutoDist's default, cannot reduce between CPUs."""
    on_cpus = any(device.device_type is DeviceType.CPU for device in _replicas(strategy))
    reduced = _nodes_with(strategy, "AllReduceSynchronizer")
    return any(on_cpus or node.AllReduceSynchronizer.spec == _RING for node in reduced)


def _racing(strategy: Strategy) -> list[pb.Node]:
    """A ring needs all hosts to use one step id. Under one id, the first host to end a step clears away what the
    others still have running on its parameter server."""
    spans_hosts = len({device.host_address for device in _replicas(strategy)}) > 1
    is_racing = spans_hosts and uses_ring(strategy) and _nodes_with(strategy, "PSSynchronizer")
    return _nodes_with(strategy, "AllReduceSynchronizer") if is_racing else []


def _replicas(strategy: Strategy) -> list[DeviceSpec]:
    return [DeviceSpec.from_string(name) for name in strategy.graph_config.replicas]


def _nodes_with(strategy: Strategy, field: str) -> list[pb.Node]:
    return [part for node in strategy.node_config for part in (node, *node.part_config) if part.HasField(field)]
