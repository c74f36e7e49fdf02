"""The cost model: bytes, memory and time of a step under a strategy. docs/strategies.md explains it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from autodist_ray.comm.schedule import (
    EARLY_BYTES,
    goes_in_pairs,
    is_cheaper_to_move_rows,
    rounds_in_pairs,
    takes_one_round,
)
from autodist_ray.strategy.cost_inputs import ClusterCosts, StepCosts
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec
from autodist_ray.strategy.message import Strategy
from autodist_ray.strategy.plan import Plan, Reduce, Shard, compile_plan, hosts_in_order, in_rank_order
from autodist_ray.strategy.resource_spec import DeviceType, ResourceSpec

_ID_BYTES = 8
# These were fitted to the dense, sparse and mixed models of the benchmarks, under several strategies.
# Processor time, in seconds, for a step's own bookkeeping, a call from the graph, a message, and an owner's update.
_STEP_S, _CALL_S, _MESSAGE_S, _SERVE_S = 1.5e-4, 2.2e-4, 2e-4, 2.5e-4
# Likewise for a collective inside a step, fitted to the skeleton: its call, each of its rounds, and a queue's two ways.
_INSIDE_S, _ROUND_S, _QUEUE_S = 1.8e-4, 1.5e-4, 3e-5
# Times the cost of adding arrays, a byte: merging rows, an owner's taking a gradient, and joining a variable's parts.
_ROWS_FACTOR, _TAKE_FACTOR, _JOIN_FACTOR = 2, 1.5, 7
# Times the cost of updating a whole variable, a byte: updating scattered rows.
_ROW_UPDATE_FACTOR = 2.8
# Times the cost of adding arrays, a byte: halving a gradient and widening it again, and its way to a low rank and back.
_HALVING_FACTOR, _LOW_RANK_FACTOR = 12, 16
# Times the processor's time for sending the probe's one buffer, which stays in the cache: sending a step's fresh ones.
_FRESH_FACTOR = 1.4
# The part of the computing during which gradients are made, and so can travel.
_BACKWARD = 0.6

# A load is a matrix with these rows and a column for each host. Loads add up.
(UP_OUT, UP_IN, DOWN_OUT, DOWN_IN, PULL_OUT, PULL_IN, IDS_OUT) = range(7)
(OWNER_S, REPLICA_S, MEMORY, ON_GPUS, OWNED, PULLED, TABLES, EARLY, DIRECT, SCATTERED, PAIRED, GATHERED) = range(7, 19)
# Of `MEMORY`, the optimizers' state. Beside it, the gradients; and the sharded weights' bytes, and their squares.
(STATE, GRADIENTS, SHARDED, SHARDED_SQUARES) = range(19, 23)
# A sharded step holds so many whole weights or gradients at once: one in use, one on its way, and their copies.
_WHOLE_AT_ONCE = 4


class Memory(NamedTuple):
    """Bytes by kind, each for every host. `working` is for the whole weights and gradients of a sharded step."""

    weights: np.ndarray
    state: np.ndarray
    gradients: np.ndarray
    activations: np.ndarray
    working: np.ndarray


class Estimate(NamedTuple):
    """Seconds a step; and by host, the bytes sent in a step and the bytes of variables and optimizer state."""

    step_s: float
    bytes_sent: dict[str, float]
    memory: dict[str, float]


class CostModel:
    def __init__(
        self, resources: ResourceSpec, replicas: Sequence[str], cluster: ClusterCosts, step: StepCosts
    ) -> None:
        self.hosts = hosts_in_order(resources)
        self.cluster, self.step = cluster, step
        devices = in_rank_order(replicas, resources)
        homes = [device.host_address for device in devices]
        self.local = np.array([homes.count(host) for host in self.hosts], float)
        self.size = len(homes)
        with_gpus = [device.host_address for device in devices if device.device_type is DeviceType.GPU]
        self.uses_nccl = len(with_gpus) == self.size and len(set(homes)) == 1
        self._has_gpus = np.isin(self.hosts, with_gpus)
        self._update_s = np.where(self._has_gpus, cluster.gpus.update_s_per_byte, step.update_s_per_byte)
        """A byte, for each host's replicas."""
        self._copy_s = self._has_gpus / cluster.gpus.host_bandwidth
        """A byte, between those and the host's memory."""
        self._away, self._trains = self.size - self.local, self.local > 0
        self._peers = self._trains * (self._trains.sum() - 1)
        """For each host with replicas, the number of other such hosts."""
        self._has_leaders = (step.is_global or self._trains.sum() > 1) and self._trains.sum() < self.size
        self._speakers = int(self._trains.sum()) if self._has_leaders else self.size
        self._round_messages = self._speakers - 1 + (self._has_leaders and not step.is_global) * (self.local.max() - 1)
        self._small_rounds = (
            rounds_in_pairs(self._speakers) if goes_in_pairs(0, self._speakers) else int(self._speakers > 1)
        )
        self._small_messages = self._small_rounds if goes_in_pairs(0, self._speakers) else self._speakers - 1
        """That a host sends for a small collective."""
        limit = cluster.memory
        self.limits = np.array([limit.get(h, math.inf) if isinstance(limit, Mapping) else limit for h in self.hosts])

    def empty(self) -> np.ndarray:
        return np.zeros((SHARDED_SQUARES + 1, len(self.hosts)))

    def excess(self, load: np.ndarray) -> np.ndarray:
        """The bytes that do not fit: a row for the hosts' own memory, and one for that of their GPUs."""
        room = np.where(self._has_gpus, np.maximum(self.local, 1) * self.cluster.gpus.memory, 0)
        return np.maximum(self.needed(load) - [self.limits, room], 0)

    def needed(self, load: np.ndarray) -> np.ndarray:
        """Bytes, with the same two rows."""
        for_steps = 0 if self.step.activation_bytes is None else sum(self.memory(load)[2:])
        on_gpus = load[ON_GPUS] + self._has_gpus * for_steps
        return np.array([load[MEMORY] + for_steps - on_gpus, on_gpus])

    def memory(self, load: np.ndarray) -> Memory:
        # Loads must add up, so the mean size of a sharded byte's weight stands in for the largest weight.
        working = self.local * _WHOLE_AT_ONCE * load[SHARDED_SQUARES] / np.maximum(load[SHARDED], 1)
        activations = self.local * (self.step.activation_bytes or 0)
        return Memory(load[MEMORY] - load[STATE], load[STATE], load[GRADIENTS], activations, working)

    def rows_of(self, variable: VariableSpec) -> tuple[float, float, float]:
        """The rows touched by one replica and by all, and the bytes of a row."""
        own, union = self.step.rows.get(variable.name, (0.0, 0.0))
        return own, union, variable.nbytes / max(variable.shape[0], 1)

    def traffic_of(self, variable: VariableSpec, runs: Sequence[tuple[float, float]]) -> float:
        """The fraction of a table's touched rows that lie in these ranges."""
        counts = self.step.lookups.get(variable.name, ())
        before = np.cumsum([0, *counts]) / sum(counts) if any(counts) else np.arange(2)
        edges = np.interp(runs, np.linspace(0, variable.shape[0], len(before)), before)
        return float(np.sum(edges[:, 1] - edges[:, 0]))

    def _rows_by_host(self, variable: VariableSpec) -> np.ndarray:
        """The distinct rows of each host's replicas, taken to grow as a power of their number."""
        own, union, _ = self.rows_of(variable)
        power = math.log(max(union / own, 1), self.size) if own and self.size > 1 else 1
        return self._trains * own * self.local ** min(power, 1)

    def _summing_s(self, nbytes: float) -> np.ndarray:
        """For each host's leader to take the mean of its replicas'."""
        byte_s = self.local * self.cluster.add_s_per_byte
        if self.step.is_global:
            byte_s = np.where(self._has_gpus, 2 / self.cluster.gpus.peer_bandwidth, byte_s)
        return self._has_leaders * (self.local > 1) * nbytes * byte_s

    def _alone_s(self, nbytes: float, rounds: int) -> float:
        """A large gradient has a call and messages of its own. `seconds` counts those that the small ones share."""
        return (self.size > 1 and nbytes > EARLY_BYTES) * (_CALL_S + rounds * self._round_messages * _MESSAGE_S)

    def reduced(self, variable: VariableSpec, fraction: float = 1.0, wire: float = 1.0, fused: float = 0) -> np.ndarray:
        """An all-reduce of part of a variable, `wire` times its size, in a bucket of `fused` bytes."""
        load, nbytes, add = self._held(variable, fraction), variable.nbytes * fraction, self.cluster.add_s_per_byte
        if variable.name in self.step.constant:
            return load
        if self.uses_nccl and (fraction == 1 or not variable.sparse):
            return load + self._by_nccl(variable, fraction)
        if variable.sparse:
            sent = self._rows_by_host(variable) * fraction * (self.rows_of(variable)[2] * wire + _ID_BYTES)
            load[UP_OUT], load[UP_IN] = self._peers * sent, self._trains * (sent.sum() - sent)
            load[GATHERED] = 1
            own, _, width = self.rows_of(variable)
            work = (
                self._table_update_s(variable, self._update_s) + (self.size + 1) * own * width * self._copy_s
            ) * fraction
        elif wire == 1 and goes_in_pairs(max(fused, nbytes), self._speakers):
            load[UP_OUT] = load[UP_IN] = self._trains * self._small_rounds * nbytes
            load[PAIRED] = 1
            work = nbytes * (self._update_s + add * self._small_rounds + 2 * self._copy_s)
        elif takes_one_round(max(fused, nbytes) * wire, self._speakers):
            load[UP_OUT] = load[UP_IN] = self._peers * nbytes * wire
            load[DIRECT] = 1
            work = nbytes * (self._update_s + (add * self._speakers + 2 * self._copy_s) * (self.size > 1))
            work += self._alone_s(nbytes, 1)
        else:
            load[UP_OUT : DOWN_IN + 1] = self._peers * nbytes * wire / self._speakers
            load[SCATTERED] = 1
            work = nbytes * (self._update_s + 2 * add + 2 * self._copy_s) + self._alone_s(nbytes, 2)
        is_dense = not variable.sparse
        load[REPLICA_S] = (self.local > 0) * (work + (wire < 1) * _HALVING_FACTOR * add * nbytes * is_dense)
        load[REPLICA_S] += self._summing_s(nbytes * is_dense)
        load[EARLY] = load[UP_OUT] * (is_dense and max(fused, nbytes) * wire > EARLY_BYTES)
        return load

    def _by_nccl(self, variable: VariableSpec, fraction: float) -> np.ndarray:
        """At full width, and with no work for the processor. Of a table, the rows that any replica touched."""
        load, nbytes = self.empty(), variable.nbytes * fraction
        updated = nbytes
        if variable.sparse:
            _, union, width = self.rows_of(variable)
            nbytes = union * width
            updated = updated if variable.name in self.step.updated_whole else nbytes * _ROW_UPDATE_FACTOR
        within = 2 * nbytes * (1 - 1 / np.maximum(self.local, 1)) / self.cluster.gpus.peer_bandwidth
        load[REPLICA_S] = self._trains * (updated * self._update_s + within)
        return load

    def factored(self, variable: VariableSpec) -> np.ndarray:
        """Every replica gets the factors of all, and multiplies them."""
        load, (height, width), rows = self._held(variable), variable.shape, self.step.factor_rows[variable.name]
        nbytes = rows * (height + width) * np.dtype(variable.dtype).itemsize
        load[UP_OUT] = load[EARLY] = self.local * self._peers * nbytes
        load[UP_IN] = self._trains * self._away * nbytes
        load[DIRECT] = 1
        more = (self.size - 1) * rows * height * width * self.cluster.multiply_s
        joining = 2 * self.size * nbytes * self.cluster.add_s_per_byte
        sending = _CALL_S + ((self._speakers if self.step.is_global else self.size) - 1) * _MESSAGE_S
        load[REPLICA_S] = (self.local > 0) * (variable.nbytes * self._update_s + more + joining + sending)
        load[REPLICA_S] += (self.size + 1) * nbytes * self._copy_s
        return load

    def low_rank(self, variable: VariableSpec, matrix: tuple[int, int], rank: int, fraction: float = 1.0) -> np.ndarray:
        """Two small all-reduces in place of a part of a variable, which folds into `matrix`."""
        load, nbytes = self._held(variable, fraction), variable.nbytes * fraction
        sent = rank * sum(matrix) * np.dtype(variable.dtype).itemsize
        load[UP_OUT : DOWN_IN + 1] = self._peers * sent / max(self._speakers, 2)
        load[SCATTERED], load[MEMORY] = 1, load[MEMORY] + self.local * nbytes
        load[ON_GPUS] = self._has_gpus * load[MEMORY]
        per_byte = self._update_s + _LOW_RANK_FACTOR * self.cluster.add_s_per_byte
        load[REPLICA_S] = (self.local > 0) * nbytes * per_byte
        return load

    def sliced(self, variable: VariableSpec) -> np.ndarray:
        """Each replica updates one slice, and holds the optimizer's state for that alone."""
        load, share = self.empty(), variable.nbytes / self.size
        load[STATE] = self.local * share * self.step.slots.get(variable.name, 0)
        load[MEMORY] = self.local * (variable.nbytes + share) + load[STATE]
        load[GRADIENTS] = self._gradient_bytes(variable)
        load[ON_GPUS] = self._has_gpus * load[MEMORY]
        load[UP_OUT] = load[DOWN_IN] = self._trains * self._away * share
        load[UP_IN] = load[DOWN_OUT] = self.local * self._peers * share
        load[SCATTERED], load[EARLY] = 1, load[UP_OUT] * (variable.nbytes > EARLY_BYTES)
        work = share * self._update_s + 2 * variable.nbytes * (self.cluster.add_s_per_byte + self._copy_s)
        work += self._alone_s(variable.nbytes, 2)
        load[REPLICA_S] = (self.local > 0) * work + self._summing_s(variable.nbytes)
        return load

    def frozen(self, variable: VariableSpec) -> np.ndarray:
        """Every replica holds it, and it has no gradient."""
        load = self._held(variable)
        load[GRADIENTS] = 0
        return load

    def sharded(self, variable: VariableSpec, moves_rows: bool | None = None) -> np.ndarray:
        """Each replica stores one slice. `moves_rows` is None for the cheaper way."""
        name, share, add = variable.name, variable.nbytes / self.size, self.cluster.add_s_per_byte
        trains, load = name not in self.step.constant, self.reduced(variable) if variable.sparse else self.empty()
        load[STATE] = self.local * share * self.step.slots.get(name, 0)
        load[MEMORY], load[GRADIENTS] = self.local * share + load[STATE], self.local * share * trains
        load[ON_GPUS] = self._has_gpus * load[MEMORY]
        load[SHARDED], load[SHARDED_SQUARES] = variable.nbytes, float(variable.nbytes) ** 2
        rows = self.step.factor_rows.get(name, 0) * self.step.is_global
        in_slices, whole = (rows * width * variable.itemsize for width in (variable.shape[0], variable.shape[-1]))
        # A step of one's own moves only weights, so it gathers all of a table to look up a few rows.
        if variable.sparse and self.step.is_global and moves_rows is not False:
            own, _, width = self.rows_of(variable)
            rounds, to_each = 2, own * (width + _ID_BYTES) / self.size
        elif rows and (
            is_cheaper_to_move_rows(in_slices, whole, variable.nbytes, self.size) if moves_rows is None else moves_rows
        ):
            rounds, to_each = 4, 2 * (in_slices / self.size + whole)
        else:
            rounds, to_each = 2 * (2 + trains), (2 + trains) * share
        # An optimizer that needs the whole variable gathers it, with its gradient and state, and updates all of it.
        is_gathered = trains and name in self.step.unsplittable
        to_each += is_gathered * (2 + self.step.slots.get(name, 0)) * share
        updated = (variable.nbytes if is_gathered else share) * (trains and not variable.sparse)
        load[UP_OUT] += self.local * self._away * to_each
        load[UP_IN] += self.local * self._away * to_each
        round_s = _CALL_S + _INSIDE_S + (self._speakers - 1) * _MESSAGE_S + self.cluster.latency_s / 2
        handling_s = self.size * to_each * (_JOIN_FACTOR * add + 2 * self._copy_s)
        load[REPLICA_S] += self._trains * (rounds * round_s + handling_s + updated * self._update_s)
        return load

    def _gradient_bytes(self, variable: VariableSpec, fraction: float = 1.0) -> np.ndarray:
        """A replica's own, and the mean."""
        is_dense = not variable.sparse and variable.name not in self.step.constant
        return self.local * 2 * variable.nbytes * fraction * is_dense

    def _held(self, variable: VariableSpec, fraction: float = 1.0) -> np.ndarray:
        """By every replica, with the optimizer's state."""
        load = self.empty()
        load[STATE] = self.local * variable.nbytes * fraction * self.step.slots.get(variable.name, 0)
        load[MEMORY] = self.local * variable.nbytes * fraction + load[STATE]
        load[GRADIENTS] = self._gradient_bytes(variable, fraction)
        load[ON_GPUS] = self._has_gpus * load[MEMORY]
        return load

    def served(
        self,
        variable: VariableSpec,
        held: np.ndarray,
        shares: np.ndarray,
        has_copies: bool = False,
        in_step: bool = True,
    ) -> np.ndarray:
        """A variable of which each host owns the fraction `held`, which gets `shares` of the traffic.

        `in_step`, one push and one reply travel for each host.
        """
        load, add, name = self.empty(), self.cluster.add_s_per_byte, variable.name
        if name in self.step.constant:
            return self.reduced(variable, held.sum())
        is_remote = variable.sparse and not has_copies and name not in self.step.read_whole
        # For each byte that every replica exchanges with the owners: a host's replicas' side, and its owner's.
        as_replica, as_owner = self.local * (shares.sum() - shares), self._away * shares
        pushes, down = self._trains * 1.0 if in_step else self.local, float(variable.nbytes)
        up, copied = pushes * down, 2 * down
        work: float | np.ndarray = down * (self.step.update_s_per_byte + add * self.size * _TAKE_FACTOR)
        if variable.sparse:
            own, union, width = self.rows_of(variable)
            up = (self._rows_by_host(variable) if in_step else self.local * own) * (width + _ID_BYTES)
            work = self._table_update_s(variable, self.step.update_s_per_byte)
            down = 0 if is_remote else down if name in self.step.updated_whole else union * (width + _ID_BYTES)
            copied = own * width * (1 + is_remote) + down
            if is_remote:
                load[PULL_OUT], load[PULL_IN] = as_owner * own * width, as_replica * own * width
                load[IDS_OUT], load[PULLED], load[TABLES] = as_replica * own * _ID_BYTES, shares > 0, 1
        load[UP_OUT], load[UP_IN] = (shares.sum() - shares) * up, shares * (up.sum() - up)
        load[DOWN_OUT], load[DOWN_IN] = shares * (pushes.sum() - pushes) * down, (shares.sum() - shares) * pushes * down
        load[OWNER_S], load[OWNED] = shares * work, held > 0
        load[REPLICA_S] = (
            (self.local > 0) * shares.sum() * down * add * (_JOIN_FACTOR if np.count_nonzero(shares) > 1 else 1)
        )
        load[REPLICA_S] += shares.sum() * copied * self._copy_s
        copies = 0 if is_remote else self.local * held.sum()
        load[ON_GPUS] = variable.nbytes * self._has_gpus * copies
        load[STATE] = variable.nbytes * held * self.step.slots.get(name, 0)
        load[MEMORY] = variable.nbytes * (held + copies) + load[STATE]
        load[GRADIENTS] = self._gradient_bytes(variable, held.sum())
        return load

    def _table_update_s(self, variable: VariableSpec, per_byte: float | np.ndarray) -> float | np.ndarray:
        own, union, width = self.rows_of(variable)
        merging = self.size * own * width * self.cluster.add_s_per_byte * _ROWS_FACTOR
        if variable.name in self.step.updated_whole:
            return merging + variable.nbytes * per_byte
        return merging + union * width * per_byte * _ROW_UPDATE_FACTOR

    def seconds(self, load: np.ndarray) -> float:
        """Phases follow one another, and each lasts as long as its busiest host needs."""
        cluster, most, size = self.cluster, load.max(axis=1), self.size
        up, down, pull = (max(most[row], most[row + 1]) for row in (UP_OUT, DOWN_OUT, PULL_OUT))
        owners, tables, pulled = np.count_nonzero(load[OWNED]), int(most[TABLES] > 0), load[PULLED] > 0
        pulls = pulled.sum()
        rounds = (most[GATHERED] > 0) + (2 if most[SCATTERED] else most[DIRECT] > 0) if size > 1 else 0
        calls = (
            tables
            + (2 if owners else 0)
            + (size > 1) * ((most[GATHERED] > 0) + (most[DIRECT] + most[SCATTERED] + most[PAIRED] > 0))
        )
        in_pairs = self._small_rounds * (most[PAIRED] > 0)
        messages = rounds * self._round_messages + in_pairs + owners + pulls
        replica_s = _STEP_S + most[REPLICA_S] + calls * _CALL_S + messages * _MESSAGE_S
        owner_s = (
            load[OWNER_S]
            + (load[OWNED] > 0) * (_SERVE_S + size * _MESSAGE_S)
            + (pulled + load[PULLED]) * size * _MESSAGE_S
        )
        # Where hosts share cores, what counts is the sum of their work.
        working = max(owner_s.max(), owner_s.mean() * cluster.crowding) + replica_s * cluster.crowding
        hops = rounds + in_pairs + 2 * (owners > 0) + 2 * tables
        link_s, busy_s = 1 / cluster.bandwidth, cluster.send_s_per_byte * cluster.crowding
        hidden = min(most[EARLY] * max(link_s - busy_s, 0), _BACKWARD * self.step.compute_s)
        byte_s = max(link_s, _FRESH_FACTOR * busy_s)
        travelling = (up + down + pull) * byte_s - hidden + hops * cluster.latency_s / 2
        return float(self.step.compute_s + working + travelling + self._inside_s())

    def _inside_bytes(self) -> np.ndarray:
        """What each host sends in the exchanges inside a step, taking them for sums, as most are."""
        return self._trains * self._small_messages * sum(self.step.exchanges) * (self._trains.sum() > 1)

    def _inside_s(self) -> float:
        cluster, count = self.cluster, len(self.step.exchanges) * (self.size > 1)
        working_s = (
            (self.local.max() - 1) * _QUEUE_S + (self._speakers > 1) * _INSIDE_S + self._small_messages * _ROUND_S
        )
        each_s = working_s * cluster.crowding + self._small_rounds * cluster.latency_s / 2
        return count * each_s + self._inside_bytes().max() / cluster.bandwidth if count else 0.0

    def summary(self, load: np.ndarray) -> Estimate:
        sent = load[[UP_OUT, DOWN_OUT, PULL_OUT, IDS_OUT]].sum(axis=0) + self._inside_bytes()
        by_host = lambda values: dict(zip(self.hosts, map(float, values)))
        return Estimate(self.seconds(load), by_host(sent), by_host(load[MEMORY]))


def estimate(
    strategy: Strategy,
    graph_item: GraphItem,
    resource_spec: ResourceSpec,
    cluster: ClusterCosts | None = None,
    step: StepCosts | None = None,
) -> Estimate:
    """Predict a step under any strategy. Stale and asynchronous variables count as if the step waited for them."""
    model, load = load_of(strategy, graph_item, resource_spec, cluster, step)
    return model.summary(load)


def load_of(
    strategy: Strategy,
    graph_item: GraphItem,
    resource_spec: ResourceSpec,
    cluster: ClusterCosts | None = None,
    step: StepCosts | None = None,
) -> tuple[CostModel, np.ndarray]:
    plan = compile_plan(strategy, graph_item, resource_spec)
    step = with_xla(step or StepCosts()) if plan.xla else step or StepCosts()
    model = CostModel(resource_spec, strategy.graph_config.replicas, cluster or ClusterCosts(), step)
    fused: dict[int, float] = {}
    for shard in plan.all_shards:
        if isinstance(shard.rule, Reduce) and not shard.variable.sparse:
            fused[shard.group] = fused.get(shard.group, 0) + shard.variable.nbytes * shard.fraction
    load = model.empty()
    for shards in plan.shards.values():
        variable, (held, shares), has_copies = shards[0].variable, np.zeros((2, len(model.hosts))), False
        for shard in shards:
            if isinstance(shard.rule, Reduce):
                load += _among_replicas(model, plan, shard, fused.get(shard.group, 0))
            else:
                owner, is_by_rows = model.hosts.index(shard.rule.owner), shard.runs and not shard.axis
                held[owner] += shard.fraction
                shares[owner] += model.traffic_of(variable, shard.runs) if is_by_rows else shard.fraction
            has_copies |= isinstance(shard.rule, Reduce) or shard.rule.proxy
        if held.any():
            load += model.served(variable, held, shares, has_copies, all(shard.rule.exact for shard in shards))
    for variable in graph_item.frozen:
        load += 0 if variable.name in plan.shards else model.frozen(variable)
    return model, load


def with_xla(step: StepCosts) -> StepCosts:
    return step if step.compiled_s == math.inf else replace(step, compute_s=step.compiled_s)


def is_sliced(plan: Plan, shard: Shard, step: StepCosts) -> bool:
    name = shard.variable.name
    return plan.splits_update(shard) and not (
        name in step.unsplittable or name in step.unservable or name in step.constant
    )


def is_sharded(plan: Plan, shard: Shard, step: StepCosts) -> bool:
    is_by_rows = not (shard.axis and shard.variable.sparse)
    return plan.stores_slices(shard) and is_by_rows and shard.variable.name not in step.unshardable


def _among_replicas(model: CostModel, plan: Plan, shard: Shard, fused: float) -> np.ndarray:
    variable, step, compression = shard.variable, model.step, shard.compression
    if is_sharded(plan, shard, step):
        return model.sharded(variable, shard.moves_rows)
    if model.size > 1 and not variable.sparse and variable.name not in step.constant:
        matrix = compression.matrix(shard.shape, variable.dtype)
        if is_sliced(plan, shard, step):
            return model.sliced(variable)
        if (
            isinstance(shard.rule, Reduce)
            and shard.rule.factors
            and variable.name in step.factor_rows
            and not shard.runs
        ):
            return model.factored(variable)
        if matrix:
            return model.low_rank(variable, matrix, compression.rank, shard.fraction)
    return model.reduced(variable, shard.fraction, compression.wire_fraction(variable.dtype, variable.sparse), fused)
