"""Decides where each gradient of each optimizer call goes. Pure: `sync/build.py` turns the result into objects."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from dataclasses import dataclass, field
from typing import Collection, Mapping

from autodist_ray.comm.schedule import segment
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.step_info import CallInfo, GradientForm, OptimizerInfo, StepInfo
from autodist_ray.runtime.sync.buckets import Bucket, GradientShard, Reply, Way, buckets_of
from autodist_ray.strategy.graph_item import VariableSpec
from autodist_ray.strategy.plan import Plan, Reduce, Serve, Shard

_OWN_CHANNEL_BYTES = 1 << 20
_LABELS_PER_CALL = 100_000


class ClipAt(enum.Enum):
    """Where a norm is taken."""

    HOLDER = enum.auto()
    """Each optimizer holds all that the norm spans."""
    POOL = enum.auto()
    """The holders add up their sums, and their finite checks, before anyone updates."""
    SENDER = enum.auto()
    """Each replica clips its own gradient, since stale holders cannot wait for each other."""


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
    """What the replicas update."""
    buckets: tuple[Bucket, ...]
    """The dense ones of `local`, in the order of the backward pass."""
    tables: tuple[Bucket, ...]
    """The sparse ones of `local` that stay on their device. The others go through the host."""
    channels: tuple[Channel, ...]
    is_whole: bool
    """The user's own optimizer updates whole variables on every replica."""
    clip_at: ClipAt
    summed_in: Mapping[int, str] = field(default_factory=dict)
    """As in `info`, if the replicas' gradients are terms of one sum."""
    keeps_repeats: frozenset[int] = frozenset()
    """The positions of the variables whose sparse gradient the optimizer gets as it does in one process."""
    sent_unsummed: frozenset[int] = frozenset()
    """The places in the call of the sparse gradients whose repeated rows must not be summed on the way."""

    @property
    def label(self) -> int:
        return self.number * _LABELS_PER_CALL


class SyncPlan:
    """Raises `UnsupportedError` if the strategy cannot run the step.

    `between_hosts` are those of TensorFlow's ways for which its servers may be started.
    """

    def __init__(self, strategy: Plan, step: StepInfo, between_hosts: Collection[Way] = (Way.RING,)) -> None:
        self.strategy, self.step, self._between_hosts = strategy, step, between_hosts
        self.size = len(strategy.replicas)
        self.ranks: dict[str, list[int]] = {}
        """Of each host that has replicas."""
        for rank, device in enumerate(strategy.replicas):
            self.ranks.setdefault(device.host_address, []).append(rank)
        self.shards = [self._shards_of(position) for position in range(len(step.variables))]
        """By position."""
        self.remote = frozenset(position for position in step.forms if self._is_remote(position))
        """Tables that live only on their owners."""
        self.served = [(p, shard) for p, shards in enumerate(self.shards) for shard in shards if shard.owner]
        self.sharded = frozenset(filter(self._is_sharded, range(len(step.variables))))
        """Variables of which each replica stores only a slice."""
        self.split = self.sharded.union(filter(self._is_split, step.forms))
        """Variables of which each replica updates one slice."""
        if self.sharded and not all(shard.rule.exact for _, shard in self.served):
            raise UnsupportedError(
                f"The strategy shards {step.variables[min(self.sharded)].name}, for which every step waits for all "
                "replicas. That cannot go with staleness or sync=False."
            )
        self.is_global = step.is_global and all(shard.rule.exact for _, shard in self.served)
        """Whether the replicas compute what one process would on their joined batch. Gradients are then summed."""
        self.own_state = step.own_state if self.is_global else step.moving
        """The variables of which each replica has a value of its own."""
        self._slices: dict[tuple[int, int], Shard] = {}
        self._channel_numbers = itertools.count()
        self.calls = [self._call(number, info) for number, info in enumerate(step.calls)]
        self._check_assigned()
        waits = any(call.local or any(c.rule.exact for c in call.channels) for call in self.calls)
        self.is_lockstep = waits or self.is_global or step.crosses_replicas or bool(step.assigned or self.sharded)
        """Whether every step waits for all replicas."""
        buckets = [bucket for call in self.calls for bucket in (*call.buckets, *call.tables)]
        self.uses_tf_collectives = any(bucket.way.is_tensorflows for bucket in buckets)
        ways = {bucket.way for bucket in buckets}
        self.device_way = Way.NCCL if Way.NCCL in ways or not self.uses_tf_collectives else Way.RING
        """For the sums inside a step that TensorFlow's collectives carry."""
        local = [part for call in self.calls for part in call.local]
        self.gradients_meet_in_graph = self.is_global and not any(map(_needs_numpy, local))
        """Whether a host's replicas add up their gradients there, before the host speaks for them."""
        multiplied = {p.position for b in buckets if b.way in (Way.FACTORS, Way.LOW_RANK) for p in b.parts}
        repeated = {p.position for call in self.calls for p in call.local if p.position in call.keeps_repeats}
        added = repeated if strategy.is_on_gpus else set()
        self.rounded_apart = sorted((multiplied | added) - self.sharded)
        """Variables whose gradient each replica multiplies out for itself, or whose rows its GPU adds in any order."""

    def sums_on_gpus(self, host: str) -> bool:
        """Whether NCCL sums among that host's replicas alone."""
        has_several = len(self.ranks.get(host, ())) > 1
        return self.is_global and self.strategy.is_on_gpus and has_several and not self.uses_tf_collectives

    def owner_number(self, host: str) -> int:
        """Endpoints are numbered by rank, and owners come after."""
        return self.size + self.strategy.hosts.index(host)

    def pushers(self, channel: Channel) -> dict[int, list[int]]:
        """The ranks that push, and those that each speaks for. In step, one push crosses the network for a host."""
        pools = lambda host: channel.rule.exact and host != channel.rule.owner
        groups = ([ranks] if pools(host) else [[rank] for rank in ranks] for host, ranks in self.ranks.items())
        return {ranks[0]: ranks for own in groups for ranks in own}

    def owned_by(self, host: str) -> list[tuple[int, Shard]]:
        return [(position, shard) for position, shard in self.served if shard.owner == host]

    def lagging(self, host: str) -> list[tuple[int, Shard]]:
        """An owner's shards whose copies on the replicas may be behind."""
        return [(p, shard) for p, shard in self.owned_by(host) if not shard.rule.exact and p not in self.remote]

    def held(self, optimizer: int, holder: Serve | int) -> list[tuple[int, Shard]]:
        """The shards that an optimizer updates behind one channel, or on the replica of a rank."""
        info = self.step.optimizers[optimizer]
        every = [(position, shard) for position in info.positions for shard in self.shards[position]]
        if isinstance(holder, Serve):
            return [(position, shard) for position, shard in every if _holder(shard, info) == holder]
        own = [(p, shard) for p, shard in every if not shard.owner and p not in self.gathered_for(optimizer)]
        return [(p, self.slice_of(p, holder) if p in self.split else shard) for p, shard in own]

    def gathered_for(self, optimizer: int) -> frozenset[int]:
        """The sharded variables that it needs whole."""
        needs_whole = self.step.optimizers[optimizer].needs_whole
        return self.sharded.intersection(needs_whole) if needs_whole else frozenset()

    def slice_of(self, position: int, rank: int) -> Shard:
        """Of a variable in `split`."""
        (whole,) = self.shards[position]
        rows = segment(whole.shape[whole.axis], rank, self.size)
        return self._slices.setdefault((position, rank), dataclasses.replace(whole, runs=((rows.start, rows.stop),)))

    def as_updated(self, part: GradientShard, rank: int) -> GradientShard:
        """What a replica updates of one of a call's `local` parts."""
        return part._replace(shard=self.slice_of(part.position, rank)) if part.position in self.split else part

    def _is_sharded(self, position: int) -> bool:
        shard = self.shards[position][0]
        # The rows of a sparse gradient can go only to slices that are made of whole rows.
        fits_gradient = not shard.axis or GradientForm.ROWS not in self.step.forms.get(position, ())
        return self.strategy.stores_slices(shard) and fits_gradient and position not in self.step.unshardable

    def _is_split(self, position: int) -> bool:
        step = self.step
        if not self.strategy.splits_update(self.shards[position][0]) or step.forms[position] != {GradientForm.DENSE}:
            return False
        optimizers = [each for each in step.optimizers if position in each.positions]
        needs_whole = any(
            each.stays_home or each.step_reads_state or position in each.needs_whole for each in optimizers
        )
        return not needs_whole and position not in step.assigned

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
        named = self.strategy.shards.get(entry.name)
        if named and (position in self.step.forms or named[0].sharding):
            return named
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
        keeps_repeats = self._keeps_repeats(info)
        places = [index for index, position in enumerate(info.positions) if position in keeps_repeats]
        # Terms with keys can be summed on the way, since the keys keep the lookups apart.
        sent_unsummed = frozenset(places).difference(info.keys_a_row)
        for index, (position, form) in enumerate(zip(info.positions, info.forms)):
            if form is GradientForm.NONE:
                continue
            reply = self._reply(position, form, optimizer)
            for shard in self.shards[position]:
                is_rows = form is GradientForm.ROWS
                travels_apart = is_rows and index in sent_unsummed
                keys_a_row = info.keys_a_row.get(index, 1)
                part = GradientShard(index, position, shard, is_rows, reply, travels_apart, keys_a_row)
                parts[_holder(shard, optimizer)].append(part)
        channels = tuple(Channel(next(self._channel_numbers), rule, tuple(own)) for rule, own in parts.items() if rule)
        has_slices = not self.split.isdisjoint(optimizer.positions)
        is_split = has_slices or any(shard.runs for _, shard in shards)
        is_exact = all(channel.rule.exact for channel in channels)
        is_whole = not channels and not is_split
        clip_at = ClipAt.HOLDER
        if not is_whole:
            _check(optimizer, shards, is_exact)
            is_spread = has_slices or sum(map(bool, parts.values())) > 1
            spans_holders = (optimizer.clipnorm and is_split) or (optimizer.global_clipnorm and is_spread)
            if spans_holders or optimizer.scales_dynamically:
                clip_at = ClipAt.POOL if is_exact else ClipAt.SENDER
        # The step itself has made the slice of a sharded variable's dense gradient.
        travelling = [part for part in parts[None] if part.position not in self.sharded]
        buckets = buckets_of(travelling, functools.partial(self._way, info), info.depths, number * _LABELS_PER_CALL)
        whole_tables = [part for part in travelling if part.is_rows and not part.shard.runs]
        by_table = [Bucket((part,), self._way(info, part), 0) for part in whole_tables]
        tables = tuple(bucket for bucket in by_table if bucket.way.is_tensorflows)
        local, summed_in = tuple(parts[None]), info.summed_in if self.is_global else {}
        return CallPlan(
            number,
            info,
            optimizer,
            local,
            buckets,
            tables,
            channels,
            is_whole,
            clip_at,
            summed_in,
            keeps_repeats,
            sent_unsummed,
        )

    def _keeps_repeats(self, call: CallInfo) -> frozenset[int]:
        """Left out are means of the replicas' own gradients, and gradients that come to one sum for each row."""
        if not self.is_global or self.step.optimizers[call.optimizer].sees_only_sums:
            return frozenset()
        sparse = {position for position, form in zip(call.positions, call.forms) if form is GradientForm.ROWS}
        summed = {call.positions[index] for index, keys in call.keys_a_row.items() if keys == 1}
        return frozenset(sparse - summed)

    def _way(self, call: CallInfo, part: GradientShard) -> Way:
        shard, rule = part.shard, part.shard.rule
        if self.size == 1 or not isinstance(rule, Reduce):
            return Way.ALL_REDUCE
        if part.position in self.split:
            return Way.SLICES
        if not part.is_rows and rule.factors and call.factor_rows[part.index] and not shard.runs:
            return Way.FACTORS
        if not part.is_rows and shard.compression.matrix(shard.shape, shard.variable.dtype):
            return Way.LOW_RANK
        if rule.spec == "RING" and len({device.device_type for device in self.strategy.replicas}) == 1:
            way = Way.RING
        else:
            way = Way.NCCL if self.strategy.is_on_gpus else Way.ALL_REDUCE
        return way if len(self.ranks) == 1 or way in self._between_hosts else Way.ALL_REDUCE

    def _reply(self, position: int, form: GradientForm, optimizer: OptimizerInfo) -> Reply:
        if position in self.remote:
            return Reply.NOTHING
        is_simple = all(shard.owner and shard.rule.exact and not shard.axis for shard in self.shards[position])
        is_by_rows = form is GradientForm.ROWS and optimizer.leaves_other_rows(position)
        return Reply.TOUCHED_ROWS if is_by_rows and is_simple else Reply.VALUES


@dataclass(frozen=True)
class _OwnChannel(Serve):
    """The rule of one large stale variable, whose update then overlaps the transfer of the others."""

    variable: str = ""


def _needs_numpy(part: GradientShard) -> bool:
    """A compressor carries each replica's own error along, and the rows of a partitioned table are cut in Python."""
    rule = part.shard.rule
    return (isinstance(rule, Reduce) and rule.compressor != "NoneCompressor") or (
        part.is_rows and bool(part.shard.runs)
    )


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
