"""Decides where each gradient of each optimizer call goes. Pure: `sync/build.py` turns the result into objects."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from dataclasses import dataclass
from typing import NamedTuple, Sequence

from autodist_ray.engine.builtin.trace.step_info import CallInfo, Form, OptimizerInfo, StepInfo
from autodist_ray.errors import UnsupportedError
from autodist_ray.strategy.graph_item import VariableSpec
from autodist_ray.strategy.plan import Plan, Reduce, Serve, Shard
from autodist_ray.strategy.resource_spec import DeviceType

# Fusing a larger gradient would copy it twice, and make it wait for the others.
_FUSED_BYTES = 256 << 10
_OWN_CHANNEL_BYTES = 1 << 20
_LABELS_PER_CALL = 100_000


class Reply(enum.Enum):
    """What an owner sends back for a shard after updating it."""

    NOTHING = enum.auto()
    TOUCHED_ROWS = enum.auto()
    VALUES = enum.auto()


class ClipAt(enum.Enum):
    """Where a norm is taken."""

    HOLDER = enum.auto()
    """Each optimizer holds all that the norm spans."""
    POOL = enum.auto()
    """The holders add up their sums, and their finite checks, before anyone updates."""
    SENDER = enum.auto()
    """Each replica clips its own gradient, since stale holders cannot wait for each other."""


class Transport(enum.Enum):
    ZEROMQ = enum.auto()
    RING = enum.auto()
    NCCL = enum.auto()


class GradientShard(NamedTuple):
    """A shard's share of one gradient."""

    index: int  # type: ignore[assignment]
    """The gradient's place in the call."""
    position: int
    shard: Shard
    is_rows: bool
    reply: Reply = Reply.NOTHING


class Bucket(NamedTuple):
    """Dense gradients that are all-reduced as one array."""

    parts: tuple[GradientShard, ...]
    transport: Transport
    label: int
    """The same on every replica and in every trace."""


@dataclass(frozen=True, eq=False)
class Channel:
    """The traffic between the replicas and one owner, for one call."""

    number: int
    rule: Serve
    parts: tuple[GradientShard, ...]


@dataclass(frozen=True, eq=False)
class CallPlan:
    number: int
    info: CallInfo
    optimizer: OptimizerInfo
    local: tuple[GradientShard, ...]
    """What every replica updates for itself."""
    buckets: tuple[Bucket, ...]
    """The dense ones of `local`, in the order of the backward pass."""
    channels: tuple[Channel, ...]
    is_whole: bool
    """The user's own optimizer updates whole variables on every replica."""
    clip_at: ClipAt

    @property
    def label(self) -> int:
        return self.number * _LABELS_PER_CALL


class SyncPlan:
    """Raises `UnsupportedError` if the strategy cannot run the step."""

    def __init__(self, strategy: Plan, step: StepInfo) -> None:
        self.strategy, self.step = strategy, step
        self.size = len(strategy.replicas)
        self.shards = [self._shards_of(position) for position in range(len(step.variables))]
        """By position."""
        self.remote = frozenset(position for position in step.forms if self._is_remote(position))
        """Tables that live only on their owners."""
        self.served = [(p, shard) for p, shards in enumerate(self.shards) for shard in shards if shard.owner]
        self._channel_numbers = itertools.count()
        self.calls = [self._call(number, info) for number, info in enumerate(step.calls)]
        self._check_assigned()
        waits = any(call.local or any(c.rule.exact for c in call.channels) for call in self.calls)
        self.is_lockstep = waits or step.crosses_replicas or bool(step.assigned)
        """Whether every step waits for all replicas."""
        self.uses_tf_collectives = any(b.transport is not Transport.ZEROMQ for call in self.calls for b in call.buckets)

    def owner_number(self, host: str) -> int:
        """Endpoints are numbered by rank, and owners come after."""
        return self.size + self.strategy.hosts.index(host)

    def owned_by(self, host: str) -> list[tuple[int, Shard]]:
        return [(position, shard) for position, shard in self.served if shard.owner == host]

    def lagging(self, host: str) -> list[tuple[int, Shard]]:
        """An owner's shards whose copies on the replicas may be behind."""
        return [(p, shard) for p, shard in self.owned_by(host) if not shard.rule.exact and p not in self.remote]

    def held(self, optimizer: int, holder: Serve | None) -> list[tuple[int, Shard]]:
        """The shards that an optimizer updates behind one channel or, for None, on every replica."""
        info = self.step.optimizers[optimizer]
        return [(p, shard) for p in info.positions for shard in self.shards[p] if _holder(shard, info) == holder]

    def _check_assigned(self) -> None:
        for position in sorted(self.step.assigned):
            name, shards = self.step.variables[position].name, self.shards[position]
            if any(shard.owner or shard.runs for shard in shards):
                raise UnsupportedError(
                    f"The step assigns to {name}, which needs every replica to hold and update all of it, but the "
                    "strategy gives it to a parameter server or splits it. Use AllReduce or Auto."
                )
            if any(not shard.rule.exact for _, shard in self.served):
                raise UnsupportedError(
                    f"The step assigns to {name}, from variables that staleness or sync=False lets differ between "
                    "replicas. Use a synchronous strategy."
                )

    def _shards_of(self, position: int) -> tuple[Shard, ...]:
        entry = self.step.variables[position]
        if position in self.step.forms:
            return self.strategy.shards[entry.name]
        # With no gradient there is nothing to keep in step.
        return (Shard(VariableSpec(entry.name, entry.shape, entry.dtype), Reduce()),)

    def _is_remote(self, position: int) -> bool:
        on_owners = all(isinstance(s.rule, Serve) and not s.rule.proxy for s in self.shards[position])
        return on_owners and self.step.is_table(position) and position not in self.step.read_whole

    def _call(self, number: int, info: CallInfo) -> CallPlan:
        optimizer = self.step.optimizers[info.optimizer]
        shards = [(position, shard) for position in optimizer.positions for shard in self.shards[position]]
        # Every holder hears of every call, since averages and counters move with or without a gradient.
        parts: dict[Serve | None, list[GradientShard]] = {None: [], **{_holder(s, optimizer): [] for _, s in shards}}
        for index, (position, form) in enumerate(zip(info.positions, info.forms)):
            if form is Form.NONE:
                continue
            reply = self._reply(position, form, optimizer)
            for shard in self.shards[position]:
                parts[_holder(shard, optimizer)].append(GradientShard(index, position, shard, form is Form.ROWS, reply))
        channels = tuple(Channel(next(self._channel_numbers), rule, tuple(own)) for rule, own in parts.items() if rule)
        is_split = any(shard.runs for _, shard in shards)
        is_exact = all(channel.rule.exact for channel in channels)
        is_whole = not channels and not is_split
        clip_at = ClipAt.HOLDER
        if not is_whole:
            _check(optimizer, shards, is_exact)
            is_spread = sum(map(bool, parts.values())) > 1
            spans_holders = (optimizer.clipnorm and is_split) or (optimizer.global_clipnorm and is_spread)
            if spans_holders or optimizer.scales_dynamically:
                clip_at = ClipAt.POOL if is_exact else ClipAt.SENDER
        buckets = self._buckets(parts[None], number * _LABELS_PER_CALL)
        return CallPlan(number, info, optimizer, tuple(parts[None]), buckets, channels, is_whole, clip_at)

    def _buckets(self, parts: Sequence[GradientShard], label: int) -> tuple[Bucket, ...]:
        fused: dict[object, list[GradientShard]] = {}
        for part in reversed(parts):
            shard = part.shard
            if not part.is_rows:
                key = part if shard.nbytes > _FUSED_BYTES else (shard.rule, shard.group, shard.variable.dtype)
                fused.setdefault(key, []).append(part)
        numbered = enumerate(fused.values(), label + 1)
        return tuple(Bucket(tuple(own), self._transport(own[0].shard), number) for number, own in numbered)

    def _transport(self, shard: Shard) -> Transport:
        kinds = {device.device_type for device in self.strategy.replicas}
        if self.size == 1 or len(kinds) > 1 or not isinstance(shard.rule, Reduce):
            return Transport.ZEROMQ
        if shard.rule.spec == "RING":
            return Transport.RING
        return Transport.NCCL if kinds == {DeviceType.GPU} else Transport.ZEROMQ

    def _reply(self, position: int, form: Form, optimizer: OptimizerInfo) -> Reply:
        if position in self.remote:
            return Reply.NOTHING
        is_simple = all(shard.owner and shard.rule.exact and not shard.axis for shard in self.shards[position])
        return Reply.TOUCHED_ROWS if form is Form.ROWS and is_simple and optimizer.touches_only_rows else Reply.VALUES


@dataclass(frozen=True)
class _OwnChannel(Serve):
    """The rule of one large stale variable, whose update then overlaps the transfer of the others."""

    variable: str = ""


def _holder(shard: Shard, optimizer: OptimizerInfo) -> Serve | None:
    if not isinstance(shard.rule, Serve):
        return None
    rule = dataclasses.replace(shard.rule, proxy=False)
    if rule.exact or optimizer.global_clipnorm or shard.variable.sparse or shard.nbytes < _OWN_CHANNEL_BYTES:
        return rule
    return _OwnChannel(**dataclasses.asdict(rule), variable=shard.variable.name)


def _check(optimizer: OptimizerInfo, shards: list[tuple[int, Shard]], is_exact: bool) -> None:
    if optimizer.stays_home:
        raise UnsupportedError(
            f"{optimizer.name} cannot run on a parameter server: {optimizer.stays_home}. Use AllReduce."
        )
    if optimizer.scales_dynamically and not is_exact:
        raise UnsupportedError(
            "LossScaleOptimizer needs all replicas to agree on each step, so it cannot go with staleness or "
            "sync=False. Give the optimizer a fixed loss_scale_factor instead."
        )
    for position, shard in shards:
        if shard.runs and position in optimizer.needs_whole:
            raise UnsupportedError(
                f"The strategy partitions {shard.variable.name}, but {optimizer.needs_whole[position]} needs the "
                "whole variable. Use a strategy that keeps it in one place, such as PSLoadBalancing or AllReduce."
            )
