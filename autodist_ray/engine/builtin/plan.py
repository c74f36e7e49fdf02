"""Decides where each gradient of each optimizer call goes. Pure: the step only follows the result."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from autodist_ray.engine.builtin.trace.step_info import NONE, ROWS, CallInfo, OptimizerInfo, StepInfo
from autodist_ray.errors import UnsupportedError
from autodist_ray.strategy.graph_item import VariableSpec
from autodist_ray.strategy.plan import Plan, Reduce, Serve, Shard

# What an owner sends back for a part after updating it.
NOTHING, TOUCHED, VALUES = "nothing", "touched", "values"
# Who clips by norm: each optimizer on what it holds; all together; each replica before it sends.
NATIVE, SHARED, BEFORE = "native", "shared", "before"
_LANE_BYTES = 1 << 20


class GradientShard(NamedTuple):
    """A shard's share of one gradient."""

    slot: int
    """The gradient's index in the call."""
    position: int
    shard: Shard
    is_rows: bool
    reply: str = NOTHING


@dataclass(frozen=True, eq=False)
class Channel:
    """The traffic between the replicas and one owner, for one call."""

    number: int
    rule: Serve
    parts: tuple[GradientShard, ...]


@dataclass(frozen=True, eq=False)
class CallPlan:
    index: int
    site: CallInfo
    recipe: OptimizerInfo
    local: tuple[GradientShard, ...]
    channels: tuple[Channel, ...]
    is_direct: bool
    """The user's own optimizer updates whole variables on every replica."""
    clipping: str

    @property
    def needs_agreement(self) -> bool:
        """Whether owners must pool their norms, or their finite checks, before anyone updates."""
        return self.clipping == SHARED and not self.is_direct


class SyncPlan:
    def __init__(self, plan: Plan, step_info: StepInfo) -> None:
        self.plan, self.step_info = plan, step_info
        self.size = len(plan.replicas)
        self.shards = {
            position: plan.shards[entry.name]
            if position in step_info.kinds
            # With no gradient there is nothing to keep in step.
            else (Shard(VariableSpec(entry.name, entry.shape, entry.dtype), Reduce()),)
            for position, entry in enumerate(step_info.variables)
        }
        self.remote = frozenset(position for position in step_info.kinds if self._is_remote(position))
        """Tables that live only on their owners."""
        self.served = [(p, s) for p, shards in self.shards.items() for s in shards if isinstance(s.rule, Serve)]
        self._channels = 0
        self.routes = [self._route(index, site) for index, site in enumerate(step_info.sites)]
        self.is_lockstep = any(r.local or any(c.rule.exact for c in r.channels) for r in self.routes)

    def owner_number(self, host: str) -> int:
        """Endpoints are numbered by rank, and owners come after."""
        return self.size + self.plan.hosts.index(host)

    def held(self, optimizer: int, holder: Serve | None) -> list[tuple[int, Shard]]:
        """The shards that an optimizer updates on one owner or, for None, on every replica."""
        recipe = self.step_info.recipes[optimizer]
        return [(p, shard) for p in recipe.positions for shard in self.shards[p] if _holder(shard, recipe) == holder]

    def drifting(self, host: str) -> list[tuple[int, Shard]]:
        """An owner's shards whose copies on the replicas may lag."""
        return [
            (position, shard)
            for position, shard in self.served
            if isinstance(shard.rule, Serve) and shard.rule.owner == host and not shard.rule.exact
            if position not in self.remote
        ]

    def _is_remote(self, position: int) -> bool:
        on_owners = all(isinstance(s.rule, Serve) and not s.rule.proxy for s in self.shards[position])
        return on_owners and self.step_info.is_table(position) and position not in self.step_info.read_whole

    def _route(self, index: int, site: CallInfo) -> CallPlan:
        recipe = self.step_info.recipes[site.optimizer]
        shards = [(position, shard) for position in recipe.positions for shard in self.shards[position]]
        # Every holder hears of every call, since averages and counters move with or without a gradient.
        parts: dict[Serve | None, list[GradientShard]] = {
            None: [],
            **{_holder(shard, recipe): [] for _, shard in shards},
        }
        for slot, (position, kind) in enumerate(zip(site.positions, site.kinds)):
            for shard in self.shards[position] if kind != NONE else ():
                reply = self._reply(position, kind, recipe)
                parts[_holder(shard, recipe)].append(GradientShard(slot, position, shard, kind == ROWS, reply))
        channels = []
        for rule, served in parts.items():
            if rule is not None:
                channels.append(Channel(self._channels, rule, tuple(served)))
                self._channels += 1
        is_split = any(shard.runs for _, shard in shards)
        is_exact = all(channel.rule.exact for channel in channels)
        is_direct = not channels and not is_split
        if not is_direct:
            _check(recipe, shards, is_exact)
        is_spread = sum(map(bool, parts.values())) > 1
        if recipe.scales_dynamically or (recipe.clipnorm and is_split) or (recipe.global_clipnorm and is_spread):
            clipping = SHARED if is_exact else BEFORE
        else:
            clipping = NATIVE
        return CallPlan(index, site, recipe, tuple(parts[None]), tuple(channels), is_direct, clipping)

    def _reply(self, position: int, kind: str, recipe: OptimizerInfo) -> str:
        if position in self.remote:
            return NOTHING
        simple = all(isinstance(s.rule, Serve) and s.rule.exact and not s.axis for s in self.shards[position])
        return TOUCHED if kind == ROWS and simple and recipe.touches_only_rows else VALUES


@dataclass(frozen=True)
class _Lane(Serve):
    """A channel of one large variable's own, so that its update overlaps the transfer of the others."""

    variable: str = ""


def _holder(shard: Shard, recipe: OptimizerInfo) -> Serve | None:
    if not isinstance(shard.rule, Serve):
        return None
    rule, variable = dataclasses.replace(shard.rule, proxy=False), shard.variable
    if rule.exact or recipe.global_clipnorm or variable.sparse or variable.nbytes * shard.fraction < _LANE_BYTES:
        return rule
    return _Lane(**dataclasses.asdict(rule), variable=variable.name)


def _check(recipe: OptimizerInfo, shards: list[tuple[int, Shard]], is_exact: bool) -> None:
    if recipe.stays_home:
        raise UnsupportedError(f"{recipe.name} cannot run on a parameter server: {recipe.stays_home}. Use AllReduce.")
    if recipe.scales_dynamically and not is_exact:
        raise UnsupportedError(
            "LossScaleOptimizer needs all replicas to agree on each step, so it cannot go with staleness or "
            "sync=False. Give the optimizer a fixed loss_scale_factor instead."
        )
    for position, shard in shards:
        if shard.runs and position in recipe.needs_whole:
            raise UnsupportedError(
                f"The strategy partitions {shard.variable.name}, but {recipe.needs_whole[position]} needs the "
                "whole variable. Use a strategy that keeps it in one place, such as PSLoadBalancing or AllReduce."
            )
