"""AutoDist's eight builders, each of which gives the message that AutoDist's own does, and `FullySharded`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from autodist_ray.common import checks
from autodist_ray.errors import ConfigError
from autodist_ray.strategy import strategy_pb2 as pb
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec
from autodist_ray.strategy.message import Strategy, StrategyBuilder
from autodist_ray.strategy.resource_spec import ResourceSpec

_SHARDINGS = {"auto": "MOVE_EITHER", "weights": "MOVE_WEIGHTS", "rows": "MOVE_ROWS"}


def smallest_divisor(n: int) -> int:
    return next((k for k in range(2, math.isqrt(n) + 1) if n % k == 0), max(n, 1))


def smallest_non_divisor(n: int) -> int:
    return next((k for k in range(2, n) if n % k), max(n, 1))


def new_strategy(resource_spec: ResourceSpec) -> Strategy:
    strategy = Strategy()
    strategy.graph_config.replicas.extend(resource_spec.replicas)
    return strategy


def add_parts(strategy: Strategy, variable: VariableSpec, parts: int = 1, axis: int = 0) -> list[pb.Node]:
    """Add a variable's node, and return the nodes that still need a synchronizer."""
    node = strategy.node_config.add(var_name=variable.name)
    if parts == 1:
        return [node]
    node.partitioner = ",".join(str(parts if i == axis else 1) for i in range(len(variable.shape)))
    stem = variable.name[:-2] if variable.name.endswith(":0") else variable.name
    return [node.part_config.add(var_name=f"{stem}/part_{i}:0") for i in range(parts)]


def all_reduce(
    node: pb.Node, group: int, spec: str = "AUTO", compressor: str = "NoneCompressor", factors: bool = False
) -> None:
    settings = pb.AllReduceSynchronizer(spec=spec, compressor=compressor, group=group, factors=factors)
    node.AllReduceSynchronizer.CopyFrom(settings)


def serve(node: pb.Node, owner: str, proxy: bool = False, sync: bool = True, staleness: int = 0) -> None:
    settings = node.PSSynchronizer
    settings.reduction_destination = owner
    settings.local_replication, settings.sync, settings.staleness = proxy, sync, staleness


class _Owners:
    """Deals parts over the CPUs, least loaded first."""

    def __init__(self, resource_spec: ResourceSpec) -> None:
        self._loads = {name: 0.0 for name, _ in resource_spec.cpu_devices}

    def deal(self, variable: VariableSpec, parts: int = 1) -> list[str]:
        order = sorted(self._loads, key=self._loads.__getitem__)
        owners = [order[i % len(order)] for i in range(parts)]
        share = variable.nbytes / parts
        for owner in owners:
            self._loads[owner] += share
        return owners


class _PSBuilder(StrategyBuilder):
    def __init__(self, local_proxy_variable: bool = False, sync: bool = True, staleness: int = 0) -> None:
        self._proxy = checks.flag("local_proxy_variable", local_proxy_variable)
        self._sync = checks.flag("sync", sync)
        self._staleness = checks.whole_number("staleness", staleness, 0, 2**31 - 1)
        if staleness and not sync:
            raise ConfigError("staleness bounds a synchronous run, so it cannot go with sync=False.")


class PS(_PSBuilder):
    """The first listed host owns every variable."""

    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        strategy = new_strategy(resource_spec)
        owner, _ = next(iter(resource_spec.cpu_devices))
        for variable in graph_item:
            serve(add_parts(strategy, variable)[0], owner, self._proxy, self._sync, self._staleness)
        return strategy


class PSLoadBalancing(_PSBuilder):
    """Each variable, in order, goes to the CPU that holds the fewest bytes."""

    def _parts(self, rows: int) -> int:
        return 1

    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        strategy, owners = new_strategy(resource_spec), _Owners(resource_spec)
        for variable in graph_item:
            parts = self._parts(variable.shape[0]) if variable.shape else 1
            for node, owner in zip(add_parts(strategy, variable, parts), owners.deal(variable, parts)):
                serve(node, owner, self._proxy, self._sync, self._staleness)
        return strategy


class PartitionedPS(PSLoadBalancing):
    """Axis 0 is cut into as many parts as its smallest divisor, dealt over the CPUs by load."""

    def _parts(self, rows: int) -> int:
        return smallest_divisor(rows)


class UnevenPartitionedPS(PSLoadBalancing):
    """Axis 0 is cut into as many parts as its smallest non-divisor, dealt over the CPUs by load."""

    def _parts(self, rows: int) -> int:
        return smallest_non_divisor(rows)


class AllReduce(StrategyBuilder):
    """Every variable is all-reduced, fused in groups of `chunk_size`.

    The default spec is NCCL, as in AutoDist. Between hosts, where it needs TensorFlow's servers, it must be named.
    """

    def __init__(
        self, chunk_size: int = 128, all_reduce_spec: str | None = None, compressor: str = "NoneCompressor"
    ) -> None:
        self.chunk_size = checks.whole_number("chunk_size", chunk_size, 1)
        self._names_nccl, spec = all_reduce_spec == "NCCL", "NCCL" if all_reduce_spec is None else all_reduce_spec
        self.all_reduce_spec = _choice("all_reduce_spec", spec, pb.AllReduceSynchronizer.Spec)
        self.compressor = _choice("compressor", compressor, pb.AllReduceSynchronizer.Compressor)

    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        strategy = new_strategy(resource_spec)
        for index, variable in enumerate(graph_item):
            (node,) = add_parts(strategy, variable)
            all_reduce(node, index // self.chunk_size, self.all_reduce_spec, self.compressor)
        return strategy


class PartitionedAR(StrategyBuilder):
    """Axis 0 is cut as by `PartitionedPS`, in groups of `chunk_size` parts. Each replica updates its own slice."""

    def __init__(self, chunk_size: int = 128) -> None:
        self.chunk_size = checks.whole_number("chunk_size", chunk_size, 1)

    def _axis(self, variable: VariableSpec) -> int:
        return 0

    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        strategy, count = new_strategy(resource_spec), 0
        for variable in graph_item:
            axis = self._axis(variable)
            parts = smallest_divisor(variable.shape[axis]) if variable.shape else 1
            for node in add_parts(strategy, variable, parts, axis):
                all_reduce(node, count // self.chunk_size)
                count += 1
        return strategy


class RandomAxisPartitionAR(PartitionedAR):
    """`PartitionedAR` on an axis drawn from NumPy's global generator; axis 0 for a sparse variable."""

    def _axis(self, variable: VariableSpec) -> int:
        axes = [axis for axis, size in enumerate(variable.shape) if size > 1]
        return axes[np.random.randint(0, len(axes))] if axes and not variable.sparse else 0


class Parallax(_PSBuilder):
    """Dense variables are all-reduced; sparse ones are sharded over load-balanced owners."""

    def __init__(
        self, chunk_size: int = 128, local_proxy_variable: bool = False, sync: bool = True, staleness: int = 0
    ) -> None:
        super().__init__(local_proxy_variable, sync, staleness)
        self.chunk_size = checks.whole_number("chunk_size", chunk_size, 1)

    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        strategy, owners = new_strategy(resource_spec), _Owners(resource_spec)
        for index, variable in enumerate(graph_item):
            (node,) = add_parts(strategy, variable)
            if variable.sparse:  # As in AutoDist, Parallax never gives a table a proxy.
                serve(node, owners.deal(variable)[0], False, self._sync, self._staleness)
            else:
                all_reduce(node, index // self.chunk_size, "NCCL")
        return strategy


class FullySharded(StrategyBuilder):
    """Each replica stores only a slice of every large variable, of its gradient, and of its optimizer's state.

        with autodist_ray.distribute(FullySharded()):
            model = keras.saving.load_model("large.keras")
            model.fit(x, y)

    Frozen variables are sharded too, and small ones are all-reduced. docs/large-models.md has the rest.

    Args:
        move: What travels for a product with a sharded weight: "weights", "rows", or "auto" for the cheaper.
        min_bytes: A smaller variable stays whole.
    """

    def __init__(self, move: str = "auto", min_bytes: int = 64 << 10) -> None:
        if not isinstance(move, str) or move not in _SHARDINGS:
            raise ConfigError(f"Unknown move {checks.brief(move)}. {checks.suggestion(str(move), _SHARDINGS)}")
        self.move, self.min_bytes = move, checks.whole_number("min_bytes", min_bytes, 0)

    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        strategy, size = new_strategy(resource_spec), len(resource_spec.replicas)
        for variable in (*graph_item, *graph_item.frozen):
            if variable.nbytes >= self.min_bytes and shard_axis(variable, size) is not None:
                add_sharded(strategy, variable, self.move)
            elif len(strategy.node_config) < len(graph_item):
                all_reduce(add_parts(strategy, variable)[0], 0)
        return strategy


def shard_axis(variable: VariableSpec, replicas: int) -> int | None:
    """The first axis that gives nearly equal slices, or else the longest. None if no axis is long enough."""
    lengths = variable.shape[:1] if variable.sparse else variable.shape
    if replicas < 2 or max(lengths, default=0) < replicas or not variable.nbytes:
        return None
    even = (axis for axis, length in enumerate(lengths) if not length % replicas or length >= 8 * replicas)
    return next(even, lengths.index(max(lengths)))


def add_sharded(strategy: Strategy, variable: VariableSpec, move: str = "auto") -> None:
    """For a variable that has a `shard_axis`."""
    replicas = len(strategy.graph_config.replicas)
    node, axis = strategy.node_config.add(var_name=variable.name), shard_axis(variable, replicas)
    node.partitioner = ",".join(str(replicas if each == axis else 1) for each in range(len(variable.shape)))
    node.AllReduceSynchronizer.CopyFrom(pb.AllReduceSynchronizer(sharding=_SHARDINGS[move]))


def names_nccl(builder: StrategyBuilder | Strategy | None) -> bool:
    return getattr(builder, "_names_nccl", False)


def _choice(name: str, value: str, enum: Any) -> str:
    names = enum.keys()
    if value not in names:
        raise ConfigError(f"Unknown {name} {value!r}. {checks.suggestion(str(value), names)}")
    return value
