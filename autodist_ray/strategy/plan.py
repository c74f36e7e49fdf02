"""Checks a strategy against a model and its hosts, and compiles it into the plan that a step executes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Iterable, Sequence, Union

import numpy as np

from autodist_ray.common import checks
from autodist_ray.errors import StrategyError
from autodist_ray.strategy import strategy_pb2 as pb
from autodist_ray.strategy.compression import COMPRESSIONS, Compression
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec
from autodist_ray.strategy.message import Strategy, owner_settings
from autodist_ray.strategy.resource_file import NodeSpec
from autodist_ray.strategy.resource_spec import DeviceSpec, DeviceType, ResourceSpec, from_nodes


@dataclass(frozen=True)
class Reduce:
    """Every replica holds the values, or with `sharding` a slice of them, and gradients are all-reduced."""

    spec: str = "AUTO"
    compressor: str = "NoneCompressor"
    factors: bool = False
    sharding: str = ""

    @property
    def exact(self) -> bool:
        return True


@dataclass(frozen=True)
class Serve:
    """One host holds the values and updates them."""

    owner: str
    proxy: bool = False
    sync: bool = True
    staleness: int = 0

    @property
    def exact(self) -> bool:
        return self.sync and not self.staleness


Rule = Union[Reduce, Serve]


@dataclass(frozen=True, eq=False)
class Shard:
    """All the parts of one variable that follow one rule. Merging them makes their number free."""

    variable: VariableSpec
    rule: Rule
    group: int = 0
    axis: int = 0
    """Along which it is cut, or is sharded."""
    runs: tuple[tuple[int, int], ...] = ()
    """Rising [start, stop) ranges along `axis`; empty if the shard is the whole variable."""
    is_partitioned: bool = False

    @cached_property
    def indices(self) -> np.ndarray:
        starts, stops = np.array(self.runs, np.int64).T
        lengths = stops - starts
        return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.variable.shape)
        if self.runs:
            shape[self.axis] = sum(stop - start for start, stop in self.runs)
        return tuple(shape)

    @property
    def fraction(self) -> float:
        return self.shape[self.axis] / self.variable.shape[self.axis] if self.runs else 1.0

    @property
    def nbytes(self) -> float:
        return self.variable.nbytes * self.fraction

    @property
    def start(self) -> int:
        return self.runs[0][0] if self.runs else 0

    @property
    def owner(self) -> str:
        """Its host; empty if every replica holds it."""
        return self.rule.owner if isinstance(self.rule, Serve) else ""

    @property
    def sharding(self) -> str:
        return self.rule.sharding if isinstance(self.rule, Reduce) else ""

    @property
    def moves_rows(self) -> bool | None:
        """For a product with a sharded variable. None chooses the cheaper way."""
        return {"MOVE_ROWS": True, "MOVE_WEIGHTS": False}.get(self.sharding)

    @property
    def compression(self) -> Compression:
        return COMPRESSIONS[self.rule.compressor] if isinstance(self.rule, Reduce) else Compression()

    @property
    def place(self) -> tuple[slice | np.ndarray, ...]:
        """Its index in the whole variable, of which it must be a part."""
        along = slice(*self.runs[0]) if len(self.runs) == 1 else self.indices
        return (*[slice(None)] * self.axis, along)

    def cut(self, values: np.ndarray) -> np.ndarray:
        if len(self.runs) > 1:
            return values.take(self.indices, self.axis)
        return values[self.place] if self.runs else values

    def cut_rows(self, ids: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its piece of a sparse gradient, with its own row numbers."""
        held, own_ids = self.locate(ids)
        return own_ids, self.cut(values) if self.axis else values[held]

    def locate(self, rows: np.ndarray) -> tuple[slice | np.ndarray, np.ndarray]:
        """Which of the variable's `rows` the shard has a piece of, and their row numbers within it."""
        if not self.runs or self.axis:
            return slice(None), rows
        if len(self.runs) == 1:
            ((start, stop),) = self.runs
            held = np.flatnonzero((rows >= start) & (rows < stop))
            return held, rows[held] - start
        starts, stops, offsets = self._row_table
        run = np.searchsorted(starts, rows, side="right") - 1
        held = np.flatnonzero((run >= 0) & (rows < stops[run]))
        return held, rows[held] + offsets[run[held]]

    def variable_rows(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `locate`."""
        if not self.runs or self.axis:
            return rows
        _, stops, offsets = self._row_table
        return rows - offsets[np.searchsorted(stops + offsets, rows, side="right")]

    def rows_before(self, row: int) -> int:
        """How many of the variable's first rows it holds, if it is cut by rows."""
        starts, stops, _ = self._row_table
        return int((np.clip(row, starts, stops) - starts).sum())

    @cached_property
    def _row_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        starts, stops = np.array(self.runs, np.int64).T.copy()
        return starts, stops, np.cumsum(stops - starts) - stops


@dataclass(frozen=True)
class Plan:
    hosts: tuple[str, ...]
    """The chief first."""
    replicas: tuple[DeviceSpec, ...]
    """By rank."""
    shards: dict[str, tuple[Shard, ...]]
    """By variable name, in the model's order. The frozen variables that are sharded come last."""
    xla: bool = False

    @cached_property
    def all_shards(self) -> tuple[Shard, ...]:
        return tuple(shard for shards in self.shards.values() for shard in shards)

    @cached_property
    def is_on_gpus(self) -> bool:
        return all(device.device_type is DeviceType.GPU for device in self.replicas)

    def splits_update(self, shard: Shard) -> bool:
        """Whether each replica updates one slice of the variable, if its optimizer allows."""
        is_plain = shard.rule in (Reduce("AUTO"), Reduce("NCCL")) and not (shard.runs or shard.variable.sparse)
        uses_nccl = self.is_on_gpus and len({device.host_address for device in self.replicas}) == 1
        return is_plain and shard.is_partitioned and 1 < len(self.replicas) <= shard.shape[0] and not uses_nccl

    def stores_slices(self, shard: Shard) -> bool:
        """Whether each replica stores only a slice of the variable, if the step allows."""
        return bool(shard.sharding and shard.shape) and 1 < len(self.replicas) <= shard.shape[shard.axis]


def hosts_in_order(resource_spec: ResourceSpec) -> tuple[str, ...]:
    chief = resource_spec.chief
    return (chief, *(host for host in resource_spec.nodes if host != chief))


def in_rank_order(names: Sequence[str], resource_spec: ResourceSpec) -> tuple[DeviceSpec, ...]:
    """Check a list of replicas, and sort it: hosts, chief first, then devices."""
    known = dict(resource_spec.devices)
    devices = [_device(name, known, "The replica") for name in names]
    if not devices:
        raise StrategyError("The strategy lists no replica. Add devices to graph_config.replicas.")
    if len(set(devices)) < len(devices):
        raise StrategyError(f"The strategy lists a replica twice: {checks.brief(list(names))}.")
    order = {host: i for i, host in enumerate(hosts_in_order(resource_spec))}
    return tuple(sorted(devices, key=lambda d: (order[d.host_address], -d.device_type.value, d.device_index)))


def implied_resources(strategy: Strategy) -> ResourceSpec:
    """The smallest cluster that a ready strategy runs on."""
    replicas = [DeviceSpec.from_string(name) for name in strategy.graph_config.replicas]
    if not replicas:
        raise StrategyError("The strategy lists no replica. Add devices to graph_config.replicas.")
    owners = dict.fromkeys(settings.reduction_destination for settings in owner_settings(strategy))
    devices = replicas + [DeviceSpec.from_string(name) for name in owners]
    nodes: list[pb.Node] = []
    for host in dict.fromkeys(device.host_address for device in devices):
        cpus, gpus = (
            {d.device_index for d in devices if d.host_address == host and d.device_type is kind} for kind in DeviceType
        )
        idle = all(device.host_address != host for device in replicas)
        nodes.append(NodeSpec(host, not nodes, tuple(sorted({0} | cpus)), tuple(sorted(gpus)), idle))
    return from_nodes(nodes)


def check_names(strategy: Strategy, graph_item: GraphItem, required: Iterable[str]) -> None:
    known, seen = {variable.name: None for variable in (*graph_item, *graph_item.frozen)}, set()
    for name in (node.var_name for node in strategy.node_config):
        if name not in known:
            raise StrategyError(f"The strategy names the unknown variable {name!r}. {checks.suggestion(name, known)}")
        if name in seen:
            raise StrategyError(f"The strategy lists the variable {name!r} twice.")
        seen.add(name)
    missing = [name for name in required if name not in seen]
    if missing:
        raise StrategyError(f"The strategy misses these trainable variables: {', '.join(missing)}.")


def compile_plan(strategy: Strategy, graph_item: GraphItem, resource_spec: ResourceSpec) -> Plan:
    replicas = in_rank_order(strategy.graph_config.replicas, resource_spec)
    variables = {variable.name: variable for variable in graph_item}
    check_names(strategy, graph_item, variables)
    nodes = {node.var_name: node for node in strategy.node_config}
    rules = RuleReader(resource_spec)
    shards = {name: _shards(nodes[name], variable, rules) for name, variable in variables.items()}
    for variable in (variable for variable in graph_item.frozen if variable.name in nodes):
        shards[variable.name] = _shards(nodes[variable.name], variable, rules)
        if not shards[variable.name][0].sharding:
            raise StrategyError(f"{variable.name!r} is not trainable, so a strategy can name it only to shard it.")
    return Plan(hosts_in_order(resource_spec), replicas, shards, strategy.graph_config.xla)


class RuleReader:
    """Turns synchronizer messages into rules, checking each distinct one once."""

    def __init__(self, resource_spec: ResourceSpec) -> None:
        self._devices = dict(resource_spec.devices)
        self._chief = resource_spec.chief
        self._seen: dict[bytes, Serve] = {}

    def read(self, node: pb.Node, name: str) -> Rule:
        kind = node.WhichOneof("synchronizer")
        if kind is None:
            raise StrategyError(f"The strategy gives {name!r} no synchronizer.")
        if kind == "AllReduceSynchronizer":
            enums, settings = pb.AllReduceSynchronizer, node.AllReduceSynchronizer
            try:
                spec, compressor = enums.Spec.Name(settings.spec), enums.Compressor.Name(settings.compressor)
                sharding = enums.Sharding.Name(settings.sharding) if settings.sharding else ""
                rule = Reduce(spec, compressor, settings.factors, sharding)
            except ValueError as error:
                raise StrategyError(f"{name!r} has an unknown spec, compressor or sharding: {error}.") from None
            if rule.factors and settings.compressor:
                raise StrategyError(f"{name!r} has both factors and {rule.compressor}. Factors are never compressed.")
            if rule.sharding and (rule.factors or settings.compressor):
                raise StrategyError(f"{name!r} is sharded, which goes with neither factors nor a compressor.")
            return rule
        key = node.PSSynchronizer.SerializeToString()
        if key not in self._seen:
            self._seen[key] = self._serve(node.PSSynchronizer, name)
        return self._seen[key]

    def _serve(self, settings: pb.PSSynchronizer, name: str) -> Serve:
        if settings.staleness < 0 or (settings.staleness and not settings.sync):
            raise StrategyError(
                f"{name!r} has staleness {settings.staleness} with sync={settings.sync}. "
                "Staleness is 0 or more, and above 0 only with sync=True."
            )
        owner = self._chief
        if settings.reduction_destination:
            what = f"For {name!r}, the owner"
            owner = _device(settings.reduction_destination, self._devices, what).host_address
        return Serve(owner, settings.local_replication, settings.sync, settings.staleness)


def _device(name: str, known: dict[str, DeviceSpec], what: str) -> DeviceSpec:
    device = DeviceSpec.from_string(name)
    if device.name_string() not in known:
        raise StrategyError(f"{what} {name!r} is an unknown device. {checks.suggestion(name, known)}")
    return device


def _shards(node: pb.Node, variable: VariableSpec, rules: RuleReader) -> tuple[Shard, ...]:
    axis, count = _partition(node, variable)
    parts = node.part_config or [node] * count
    if len(parts) != count:
        raise StrategyError(
            f"{variable.name!r} has {len(parts)} part_config entries, "
            f"but its partitioner {node.partitioner!r} makes {count} parts."
        )
    size, longer = divmod(variable.shape[axis] if variable.shape else 1, count)
    merged: dict[Rule, tuple[int, list[tuple[int, int]]]] = {}
    start = 0
    for index, part in enumerate(parts):
        if part is not node and (part.partitioner or part.part_config):
            raise StrategyError(f"A part of {variable.name!r} is partitioned again; only one level is allowed.")
        rule = rules.read(part, variable.name)
        if rule not in merged:
            merged[rule] = (part.AllReduceSynchronizer.group, [])
        runs = merged[rule][1]
        stop = start + size + (index < longer)
        runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, stop))
        start = stop
    whole, is_sharded = len(merged) == 1, any(isinstance(rule, Reduce) and rule.sharding for rule in merged)
    if is_sharded and not whole:
        raise StrategyError(f"{variable.name!r} is sharded, so all of its parts need the same synchronizer.")
    return tuple(
        Shard(variable, rule, group, 0 if whole and not is_sharded else axis, () if whole else tuple(runs), count > 1)
        for rule, (group, runs) in merged.items()
    )


def _partition(node: pb.Node, variable: VariableSpec) -> tuple[int, int]:
    """The axis that is cut, and into how many parts."""
    if not node.partitioner:
        return 0, 1
    problem = f"{variable.name!r} of shape {list(variable.shape)} has the partitioner {node.partitioner!r}"
    words = node.partitioner.split(",")
    if len(words) != len(variable.shape) or not all(re.fullmatch(r"\s*[1-9][0-9]{0,17}\s*", w) for w in words):
        raise StrategyError(f"{problem}, but needs one number of at least 1 for each axis.")
    cut = [(axis, int(word)) for axis, word in enumerate(words) if int(word) > 1]
    if len(cut) > 1:
        raise StrategyError(f"{problem}, but only one axis may be cut, as in AutoDist.")
    if cut and cut[0][1] > variable.shape[cut[0][0]]:
        raise StrategyError(f"{problem}, which asks for more parts than the axis is long.")
    return cut[0] if cut else (0, 1)
