"""Collects what `Auto` wants to know from the hosts."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Sequence

import numpy as np

from autodist_ray.cluster.hosts import Host
from autodist_ray.cluster.team import Team
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.job import Job
from autodist_ray.protocol.messages import Description, HostMemory, Measurements
from autodist_ray.protocol.step_info import Exchanged
from autodist_ray.strategy.cost_inputs import ClusterCosts, GpuCosts, StepCosts

# A shorter step would seldom win back the seconds that compiling takes.
_COMPILED_FROM_S = 0.02
_COMPILING_S = 600.0
_RANGES = 256


@dataclass
class Remembered:
    """The hardware, which is measured once for all the models of a `distribute()` block."""

    hosts: Sequence[Host] = ()
    cluster: ClusterCosts = field(default_factory=ClusterCosts)
    update_s: dict[tuple[tuple[str, int], ...], float] = field(default_factory=dict)
    """A byte, by the optimizers' names and slots."""
    vain_gain: float = 1.0
    """The largest speed-up that was predicted for more hosts, and that measuring on them did not bear out."""

    def covers(self, hosts: Sequence[Host]) -> bool:
        return [host.node.id for host in hosts] == [host.node.id for host in self.hosts[: len(hosts)]]

    def of_first(self, count: int) -> ClusterCosts:
        """Hosts that share cores crowd each other only once they outnumber them."""
        crowding = max(self.cluster.crowding * count / len(self.hosts), 1.0) if count > 1 else 1.0
        return dataclasses.replace(self.cluster, crowding=crowding)


def known_of_step(description: Description) -> StepCosts:
    """What the trace alone tells."""
    step = description.step
    names, optimizers = [entry.name for entry in step.variables], step.optimizers
    slots: dict[str, int] = {}
    for optimizer in optimizers:
        for position in optimizer.positions:
            slots[names[position]] = slots.get(names[position], 0) + optimizer.slots
    at_home = [at for each in optimizers if each.stays_home for at in each.positions]
    whole = [at for each in optimizers for at in (each.positions if each.step_reads_state else each.needs_whole)]
    calls_of = Counter(at for call in step.calls for at in call.positions)
    products = [(at, rows) for call in step.calls for at, rows in zip(call.positions, call.factor_rows) if rows]
    return StepCosts(
        slots=slots,
        factor_rows={names[at]: rows for at, rows in products if calls_of[at] == 1},
        unsplittable={names[at] for at in whole},
        unservable={names[at] for at in (*step.assigned, *at_home)},
        updated_whole={names[at] for each in optimizers for at in each.positions if not each.leaves_other_rows(at)},
        read_whole={names[at] for at in step.read_whole},
        sharded={names[at] for at in step.sharded},
        unshardable={names[at] for at in step.unshardable},
        activation_bytes=step.activation_bytes,
        is_global=step.is_global,
        exchanges=_exchanges(step.exchanges),
        constant={name for at, name in enumerate(names) if at not in step.forms},
    )


def _exchanges(exchanges: Sequence[Exchanged]) -> list[float]:
    by_message: Counter[int] = Counter()
    for each in exchanges:
        by_message[each.message] += each.nbytes or 0
    return list(by_message.values())


def fits_whole(team: Team, description: Description) -> bool:
    """Whether every replica has room to time the step: for all of the weights, their gradients, and its activations."""
    step, memory = description.step, team.everywhere(FullEngine.measure_memory)
    weights = sum(entry.nbytes for at, entry in enumerate(step.variables) if at not in step.first_rows)
    needed = weights + _gradient_bytes(description) + step.activation_bytes
    return all(
        needed < own.gpu_bytes if host.gpus else needed * len(ranks) < free
        for host, ranks, own, free in zip(team.hosts, team.ranks, memory, _free_bytes(memory))
    )


def _gradient_bytes(description: Description) -> int:
    step = description.step
    return sum(step.variables[at].nbytes for at in step.forms if not step.is_table(at))


def _free_bytes(memory: Sequence[HostMemory]) -> list[float]:
    """That a plan may use on each host."""
    sharers = Counter(own.machine for own in memory)
    return [min(own.free_bytes, own.machine_bytes / sharers[own.machine]) + own.taken_bytes for own in memory]


def measure(team: Team, description: Description, job: Job, remembered: Remembered, fits: bool) -> Measurements:
    """All but XLA's effect. Under op determinism, the cost model's defaults stand in for every time.

    The step is run only if it `fits`, as `fits_whole` tells.
    """
    rows = [tables for host in (team.everywhere(FullEngine.measure_rows) if fits else ()) for tables in host] or [{}]
    step = dataclasses.replace(
        known_of_step(description),
        rows={name: _rows([tables[name] for tables in rows]) for name in rows[0]},
        lookups={
            table.name: _counts([ids for tables in rows for ids in tables[table.name]], table.shape[0])
            for table in description.graph_item
            if table.sparse and table.name in rows[0]
        },
    )
    timed = [[0.0]] if job.settings.is_deterministic or not fits else team.everywhere(FullEngine.measure_step)
    memory = team.everywhere(FullEngine.measure_memory)
    free = {host.name: nbytes for host, nbytes in zip(team.hosts, _free_bytes(memory))}
    # A run shows what the graph's shapes do not: sizes that the data decides, and the kernels' own scratch memory.
    seen = max(own.step_bytes for own in memory) - _gradient_bytes(description)
    step = dataclasses.replace(step, activation_bytes=max(description.step.activation_bytes, seen))
    if job.settings.is_deterministic:
        gpus = GpuCosts(min(own.gpu_bytes for own in memory))
        return Measurements(ClusterCosts(memory=free, gpus=gpus), step, fits)
    cluster, update_s = _hardware(team, description, remembered)
    step = dataclasses.replace(step, compute_s=max(map(max, filter(None, timed))), update_s_per_byte=update_s)
    return Measurements(dataclasses.replace(cluster, memory=free), step, fits)


def with_xla_trial(team: Team, measured: Measurements, timeout_s: float) -> Measurements:
    compute_s = measured.step.compute_s
    compiled_s = compute_s * _compiled_fraction(team, timeout_s) if compute_s >= _COMPILED_FROM_S else math.inf
    return measured._replace(step=dataclasses.replace(measured.step, compiled_s=compiled_s))


def _hardware(team: Team, description: Description, remembered: Remembered) -> tuple[ClusterCosts, float]:
    """Also the optimizer's seconds for a byte."""
    optimizers = tuple((each.name, each.slots) for each in description.step.optimizers)
    if remembered.covers(team.hosts):
        if optimizers not in remembered.update_s:
            remembered.update_s[optimizers] = team.on(0, FullEngine.measure_update, description)
        cluster = remembered.of_first(len(team.hosts))
        if any(host.gpus for host in team.hosts):
            gpus = _weakest(list(filter(None, team.everywhere(FullEngine.measure_gpus, description))))
            cluster = dataclasses.replace(cluster, gpus=gpus)
        return cluster, remembered.update_s[optimizers]
    contacts = team.gather([team.submit(index, FullEngine.open_probe, index) for index in range(len(team.hosts))])
    hosts = team.everywhere(FullEngine.measure_host, dict(enumerate(contacts)), description)
    remembered.hosts, remembered.update_s = team.hosts, {optimizers: hosts[0].update_s_per_byte}
    remembered.cluster = ClusterCosts(
        latency_s=statistics.median(host.latency_s for host in hosts),
        bandwidth=min(host.bandwidth for host in hosts),
        add_s_per_byte=hosts[0].add_s_per_byte,
        send_s_per_byte=statistics.median(host.send_s_per_byte for host in hosts),
        multiply_s=hosts[0].multiply_s,
        crowding=max(statistics.median(host.crowded_s for host in hosts) / hosts[0].alone_s, 1.0),
        gpus=_weakest([host.gpus for host in hosts if host.gpus]),
    )
    return remembered.cluster, hosts[0].update_s_per_byte


def _compiled_fraction(team: Team, timeout_s: float) -> float:
    """Infinite if the first step, which compiles again, would come near its deadline."""
    before, team.patience_s = team.patience_s, max(team.patience_s, _COMPILING_S)
    compile_s = max(seconds for host in team.everywhere(FullEngine.compile_step) for seconds in host)
    fractions = team.everywhere(FullEngine.measure_compiled_step) if compile_s < timeout_s / 4 else [[math.inf]]
    team.patience_s = before
    return statistics.mean(fraction for host in fractions for fraction in host)


def _weakest(gpus: Sequence[GpuCosts]) -> GpuCosts:
    if not gpus:
        return GpuCosts()
    memory, update, to_host, to_peer = zip(*map(dataclasses.astuple, gpus))
    return GpuCosts(min(memory), max(update), min(to_host), min(to_peer))


def _counts(batches: Sequence[np.ndarray], length: int) -> list[float]:
    return np.histogram(np.concatenate(batches), _RANGES, (0, length))[0].tolist()


def _rows(by_replica: Sequence[Sequence[np.ndarray]]) -> tuple[float, float]:
    """The distinct rows in one replica's batch, and in all replicas' batches of one step."""
    own = statistics.mean(len(ids) for batches in by_replica for ids in batches)
    return own, statistics.mean(len(np.unique(np.concatenate(step))) for step in zip(*by_replica))
