"""What AutoDist is known to get wrong, hang on or crash on. Each rule has a test on the real package."""

from __future__ import annotations

from collections import Counter
from typing import Collection

from autodist_ray.errors import UnsupportedError
from autodist_ray.strategy import strategy_pb2 as pb
from autodist_ray.strategy.graph_item import GraphItem
from autodist_ray.strategy.message import Strategy
from autodist_ray.strategy.resource_spec import DeviceSpec, DeviceType

_WAY_OUT = "The built-in engine, with a builder from autodist_ray.strategy, trains this exactly."


def review(
    strategy: Strategy, graph_item: GraphItem, normalized: Collection[str], fixed_lookups: Collection[str]
) -> str | None:
    """Refuse what cannot run, and return a warning if the arithmetic will be wrong.

    `normalized` names the variables of batch normalization, and `fixed_lookups` the tables of which a statically
    known number of rows is looked up.
    """
    per_host = Counter(DeviceSpec.from_string(name).host_address for name in strategy.graph_config.replicas)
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
    causes = "; ".join(f"for {', '.join(names)}, {cause}" for cause, names in wrong.items())
    return f"AutoDist will not apply the mean of the replicas' gradients: {causes}. {_WAY_OUT}" if wrong else None


def runnable(strategy: Strategy) -> Strategy:
    """NCCL, AutoDist's default, cannot reduce between CPUs."""
    result = strategy.copy()
    if any(DeviceSpec.from_string(name).device_type is DeviceType.CPU for name in result.graph_config.replicas):
        for node in (part for each in result.node_config for part in (each, *each.part_config)):
            if node.HasField("AllReduceSynchronizer"):
                node.AllReduceSynchronizer.spec = pb.AllReduceSynchronizer.Spec.Value("RING")
    return result
