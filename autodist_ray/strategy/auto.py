"""The builder that chooses for itself, by the cost model."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple, Sequence

import numpy as np

from autodist_ray.common import checks
from autodist_ray.errors import ConfigError, StrategyError
from autodist_ray.strategy import builders
from autodist_ray.strategy.compression import COMPRESSIONS
from autodist_ray.strategy.cost_inputs import ClusterCosts, StepCosts
from autodist_ray.strategy.costs import MEMORY, ON_GPUS, OWNER_S, CostModel, with_xla
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec
from autodist_ray.strategy.message import Strategy, StrategyBuilder
from autodist_ray.strategy.resource_spec import ResourceSpec

REDUCE, COMPRESS, OWN, SPLIT = (
    "all-reduce",
    "compressed all-reduce",
    "one parameter server",
    "split over parameter servers",
)
FACTORS, SLICES, LOW_RANK, SHARD = "factors", "split update", "low rank", "sharded"
_COMPRESSORS = {COMPRESS: "HorovodCompressorEF", LOW_RANK: "PowerSGDCompressor"}
_POWER_SGD = COMPRESSIONS["PowerSGDCompressor"]
# Smaller variables are moved together: alone, none outweighs the fixed cost of a message.
_SMALL_BYTES = 256 << 10
_GROUP_BYTES = 4 << 20
# All-reduce is the simplest, so anything else must be predicted to win by this much; by less if it has no owners.
_MARGIN, _MARGIN_AMONG_REPLICAS = 0.95, 0.98
# A larger `ShardedEmbedding` is split, so that a host's memory goes with its share.
_ONE_OWNER_BYTES = 64 << 20
# Unmeasured, a table is taken to have this many rows looked up by each replica.
_ASSUMED_ROWS = 1000


class _Choice(NamedTuple):
    way: str
    owners: Sequence[int]
    load: np.ndarray


class Auto(StrategyBuilder):
    """Chooses each variable's synchronizer, parts, owner, fusion group and sharding, and whether to use XLA.

    Args:
        lossy: Also consider compression, which changes the weights slightly.
        cluster, step: What to plan for. A trainer measures whichever is left out.
    """

    def __init__(self, lossy: bool = False, cluster: ClusterCosts | None = None, step: StepCosts | None = None) -> None:
        for name, value, kind in (("cluster", cluster, ClusterCosts), ("step", step, StepCosts)):
            if value is not None and not isinstance(value, kind):
                raise ConfigError(f"{name} must be a {kind.__name__}, not {checks.brief(value)}.")
        self._lossy, self._cluster, self._step = checks.flag("lossy", lossy), cluster, step

    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        return choose(self, graph_item, resource_spec, None)[0]


def is_measured(auto: Auto) -> bool:
    """Whether the user has left all that it plans for to be measured."""
    return auto._cluster is None and auto._step is None


def predicted_s(
    auto: Auto, graph_item: GraphItem, resources: ResourceSpec, cluster: ClusterCosts, step: StepCosts
) -> float:
    """A step under the best strategy for those hosts. Infinite if none fits in their memory."""
    model = CostModel(resources, resources.replicas, cluster, step)
    try:
        choices = _Search(model, graph_item, auto._lossy).best()
    except StrategyError:
        return math.inf
    return model.seconds(sum((choice.load for choice in choices), model.empty()))


def choose(
    auto: Auto, graph_item: GraphItem, resources: ResourceSpec, measured: tuple[ClusterCosts, StepCosts] | None
) -> tuple[Strategy, list[str]]:
    """The strategy, and the reasons for it."""
    cluster, step = measured or (ClusterCosts(), StepCosts())
    if auto._step:
        # Whatever the costs, the strategy must be able to run the step.
        step = dataclasses.replace(
            auto._step,
            unservable={*auto._step.unservable, *step.unservable},
            unsplittable={*auto._step.unsplittable, *step.unsplittable},
            sharded={*auto._step.sharded, *step.sharded},
            unshardable={*auto._step.unshardable, *step.unshardable},
            is_global=auto._step.is_global or step.is_global,
        )
    cluster = auto._cluster or cluster
    size = len(resources.replicas)
    assumed = {
        v.name: (min(_ASSUMED_ROWS, v.shape[0]), min(_ASSUMED_ROWS * size, v.shape[0])) for v in graph_item if v.sparse
    }
    constant = {*step.constant, *(variable.name for variable in graph_item.frozen)}
    step = dataclasses.replace(step, rows={**assumed, **step.rows}, constant=constant)
    compiles = step.compiled_s < _MARGIN * step.compute_s
    model = CostModel(resources, resources.replicas, cluster, with_xla(step) if compiles else step)
    search = _Search(model, graph_item, auto._lossy)
    choices = search.best()
    strategy, reasons = _message(search, choices, graph_item, resources), search.reasons(choices)
    strategy.graph_config.xla = compiles
    if step.compiled_s < math.inf:
        times = f"{step.compiled_s * 1e3:.2f} ms with it, and {step.compute_s * 1e3:.2f} ms without"
        reasons.insert(1, f"XLA: {'on' if compiles else 'off'}; computing takes {times}.")
    return strategy, reasons


class _Search:
    """Improves one group of variables at a time, from each of a few uniform starts."""

    def __init__(self, model: CostModel, graph_item: GraphItem, lossy: bool) -> None:
        self.model, self._lossy = model, lossy
        step = model.step
        small = [v for v in graph_item if v.nbytes < _SMALL_BYTES and not v.sparse and v.name not in step.constant]
        lumped = {v.name for v in small}
        self.groups = [[v] for v in graph_item if v.name not in lumped] + ([small] if small else [])
        self.groups += [[v] for v in graph_item.frozen if v.nbytes >= _SMALL_BYTES]
        self._frozen = {v.name for v in graph_item.frozen}
        self.groups.sort(key=lambda group: -sum(variable.nbytes for variable in group))
        self._fused = sum(variable.nbytes for variable in small)
        self._known: dict[tuple[int, str, int], _Choice] = {}

    def best(self) -> list[_Choice]:
        plain = self._uniform(REDUCE, REDUCE)
        uniform = (REDUCE, SPLIT), (SPLIT, SPLIT), (OWN, OWN), (SLICES, REDUCE), (SHARD, SHARD)
        starts = [self._uniform(*ways) for ways in uniform]
        ranked = sorted(starts, key=lambda choices: self._cost(self._total(choices)))
        best = min(map(self._improved, [plain, ranked[0]]), key=lambda choices: self._cost(self._total(choices)))
        total = self._total(best)
        self._check_fits(total)
        margin = _MARGIN if any(choice.owners or choice.way == SHARD for choice in best) else _MARGIN_AMONG_REPLICAS
        return best if self._cost(total) < margin * self._cost(self._total(plain)) else plain

    def reasons(self, choices: Sequence[_Choice]) -> list[str]:
        model, total = self.model, self._total(choices)
        cluster, seconds = model.cluster, model.seconds(total)
        link = f"{cluster.bandwidth * 8e-6:,.0f} Mbit/s and {cluster.latency_s * 1e3:.2f} ms a message"
        lines = [
            f"Planned for {link if len(model.hosts) > 1 else 'one host'}, with {model.step.compute_s * 1e3:.2f} ms of "
            f"computing a step. Predicted step: {seconds * 1e3:.2f} ms."
        ]
        for index, (group, choice) in list(enumerate(zip(self.groups, choices)))[:10]:
            rest, others = total - choice.load, []
            for way in (way for way in self._ways(group) if way != choice.way):
                load = rest + self._choice(index, way, rest).load
                fits = not model.excess(load).any()
                others.append(
                    f"{way} " + (f"{(model.seconds(load) - seconds) * 1e3:+.2f} ms" if fits else "would not fit")
                )
            name = group[0].name if len(group) == 1 else f"{len(group)} small variables"
            touched = f" ({model.rows_of(group[0])[0]:,.0f} rows a step)" if group[0].sparse else ""
            lines.append(f"{name}{touched}: {choice.way}; " + (", ".join(others) or "it has no other way") + ".")
        return lines

    def _check_fits(self, total: np.ndarray) -> None:
        model, excess = self.model, self.model.excess(total)
        if excess.any():
            on_gpus, host = np.unravel_index(np.argmax(excess), excess.shape)
            where, held, free = model.hosts[host], model.needed(total)[on_gpus, host], model.limits[host]
            if on_gpus:
                where, held, free = f"each GPU of {where}", held / model.local[host], model.cluster.gpus.memory
            activations = (model.step.activation_bytes or 0) * (1 if on_gpus else model.local[host])
            advice = "Add hosts or memory, or use an optimizer with less state."
            if activations > held - free:
                advice = (
                    f"Activations take {activations / 2**20:,.0f} MiB there, so a smaller batch would fit too. {advice}"
                )
            raise StrategyError(
                f"Auto found no strategy that fits in memory: at best, {where} would hold {held / 2**20:,.0f} MiB, "
                f"and has {free / 2**20:,.0f} MiB free. All hosts together need {total[MEMORY].sum() / 2**20:,.0f} MiB "
                f"for the variables and the optimizers' state. {advice}"
            )

    def _ways(self, group: Sequence[VariableSpec]) -> list[str]:
        step, names = self.model.step, [variable.name for variable in group]
        first, length = group[0], min(group[0].shape[:1], default=0)
        ways = [REDUCE] + [COMPRESS] * (self._lossy and not first.sparse and first.name not in self._frozen)
        can_shard = builders.shard_axis(first, self.model.size) is not None and first.name not in step.unshardable
        ways += [SHARD] * (can_shard and first.nbytes >= _SMALL_BYTES)
        is_large = (
            self.model.size > 1 and first.nbytes >= _SMALL_BYTES and not (first.sparse or first.name in step.constant)
        )
        # These pass through the host's memory, which NCCL does not.
        is_large &= not self.model.uses_nccl
        ways += [FACTORS] * (is_large and first.name in step.factor_rows)
        ways += [LOW_RANK] * bool(is_large and self._lossy and _POWER_SGD.matrix(first.shape, first.dtype))
        if any(name in step.unservable or name in step.constant or name in self._frozen for name in names):
            return ways
        splits = len(group) == 1 and first.name not in step.unsplittable and length > 1
        ways += [SLICES] * (is_large and splits and length >= self.model.size)
        served = [OWN] + [SPLIT] * (splits and len(self.model.hosts) > 1)
        if first.sparse and first.name in step.sharded and first.name not in step.read_whole:
            return served[-1:] if first.nbytes > _ONE_OWNER_BYTES else served
        return ways + served

    def _choice(self, index: int, way: str, rest: np.ndarray) -> _Choice:
        model, group = self.model, self.groups[index]
        first, count, owner = group[0], len(model.hosts), 0
        is_skewed = way == SPLIT and first.name in model.step.lookups
        if way == OWN or is_skewed:
            crowded = (rest[MEMORY] - rest[ON_GPUS] + 2 * first.nbytes > model.limits) & (way == OWN)
            owner = int(np.argmin(rest[OWNER_S] + 1e6 * crowded))
        if (index, way, owner) not in self._known:
            if way in (OWN, SPLIT):
                owners, held, shares = self._spread(first, min(count, first.shape[0]) if way == SPLIT else 1, owner)
                loads = [model.served(variable, held, shares) for variable in group]
            else:
                owners, fused = [], self._fused if len(group) > 1 else 0
                loads = [self._among_replicas(variable, way, fused) for variable in group]
            self._known[index, way, owner] = _Choice(way, owners, sum(loads[1:], loads[0]))
        return self._known[index, way, owner]

    def _spread(self, variable: VariableSpec, parts: int, idlest: int) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Each part's owner, and each host's fraction of the rows and of the traffic."""
        model, traffic = self.model, np.full(parts, 1 / parts)
        if parts > 1 and variable.name in model.step.lookups:
            edges = np.linspace(0, variable.shape[0], parts + 1)
            traffic = np.array([model.traffic_of(variable, [run]) for run in zip(edges, edges[1:])])
        # The part with the most lookups goes to the owner that has the least to do.
        owners = (idlest + np.arange(parts) - traffic.argmax()) % len(model.hosts)
        held, shares = np.zeros((2, len(model.hosts)))
        held[owners], shares[owners] = 1 / parts, traffic
        return owners.tolist(), held, shares

    def _among_replicas(self, variable: VariableSpec, way: str, fused: float) -> np.ndarray:
        model, matrix = self.model, _POWER_SGD.matrix(variable.shape, variable.dtype) if way == LOW_RANK else None
        if matrix:
            return model.low_rank(variable, matrix, _POWER_SGD.rank)
        if way == SHARD:
            return model.sharded(variable)
        if variable.name in self._frozen:
            return model.frozen(variable)
        if way in (FACTORS, SLICES):
            return model.factored(variable) if way == FACTORS else model.sliced(variable)
        return model.reduced(variable, 1, 0.5 if way == COMPRESS else 1, fused)

    def _uniform(self, dense: str, sparse: str) -> list[_Choice]:
        choices, total = [], self.model.empty()
        for index, group in enumerate(self.groups):
            wanted, ways = sparse if group[0].sparse else dense, self._ways(group)
            nearest = ways[-1] if REDUCE not in ways or (OWN in ways and wanted not in (SLICES, SHARD)) else REDUCE
            choices.append(self._choice(index, wanted if wanted in ways else nearest, total))
            total += choices[-1].load
        return choices

    def _improved(self, start: Sequence[_Choice]) -> list[_Choice]:
        choices, total = list(start), self._total(start)
        cost = self._cost(total)
        for _ in range(3 if len(choices) < 200 else 1):
            for index, group in enumerate(self.groups):
                rest = total - choices[index].load
                for way in self._ways(group):
                    choice = self._choice(index, way, rest)
                    if choice is not choices[index] and (new := self._cost(rest + choice.load)) < cost * (1 - 1e-9):
                        choices[index], total, cost = choice, rest + choice.load, new
        return choices

    def _total(self, choices: Sequence[_Choice]) -> np.ndarray:
        return sum((choice.load for choice in choices), self.model.empty())

    def _cost(self, load: np.ndarray) -> float:
        """Seconds, and a second more for every byte that does not fit."""
        return self.model.seconds(load) + float(self.model.excess(load).sum())


def _message(search: _Search, choices: Sequence[_Choice], graph_item: GraphItem, resources: ResourceSpec) -> Strategy:
    chosen = {variable.name: choice for group, choice in zip(search.groups, choices) for variable in group}
    strategy, cpus, reduced_bytes = builders.new_strategy(resources), resources.node_cpu_devices, 0
    for variable in graph_item:
        way, owners, _ = chosen[variable.name]
        if way == SHARD:
            builders.add_sharded(strategy, variable)
            continue
        nodes = builders.add_parts(strategy, variable, search.model.size if way == SLICES else max(len(owners), 1))
        for node, owner in zip(nodes, owners):
            builders.serve(node, cpus[search.model.hosts[owner]][0])
        if not owners:
            compressor = _COMPRESSORS.get(way, "NoneCompressor")
            for node in nodes:
                builders.all_reduce(node, reduced_bytes // _GROUP_BYTES, compressor=compressor, factors=way == FACTORS)
            reduced_bytes += variable.nbytes if variable.nbytes < _SMALL_BYTES else 0
    for variable in graph_item.frozen:
        if variable.name in chosen and chosen[variable.name].way == SHARD:
            builders.add_sharded(strategy, variable)
    return strategy
