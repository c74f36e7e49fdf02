"""What the cost model is told of a cluster and of a step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Collection, Mapping, Sequence

from autodist_ray.common import checks
from autodist_ray.errors import ConfigError


@dataclass(frozen=True)
class GpuCosts:
    """Each GPU. The defaults are round figures for a card on PCIe.

    Attributes:
        memory: Bytes left for variables and optimizer state, and for the step if `StepCosts` has `activation_bytes`.
        update_s_per_byte: For the optimizer to update a variable there.
        host_bandwidth: Bytes a second to or from the host's memory.
        peer_bandwidth: Bytes a second to another GPU of the host.
    """

    memory: float = math.inf
    update_s_per_byte: float = 1e-11
    host_bandwidth: float = 1e10
    peer_bandwidth: float = 1e10

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value != math.inf:
                checks.positive_number(name, value)


@dataclass(frozen=True)
class ClusterCosts:
    """The hosts and their links. The defaults describe 10 Gbit Ethernet.

    Attributes:
        latency_s: For a small message to reach another host.
        bandwidth: Bytes a second that a host can send while it receives as many.
        memory: Bytes free on each host, or on the hosts named.
        add_s_per_byte: For adding a received array to a sum.
        crowding: How many times slower a host computes when all do; above 1 where hosts share cores.
        send_s_per_byte: The processor's time for sending a byte and receiving one, which computing cannot hide.
        multiply_s: For each multiplication in a product of matrices.
        gpus: For the replicas that are on one.
    """

    latency_s: float = 1e-4
    bandwidth: float = 1.2e9
    memory: float | Mapping[str, float] = math.inf
    add_s_per_byte: float = 1e-10
    crowding: float = 1.0
    send_s_per_byte: float = 4e-10
    multiply_s: float = 2e-11
    gpus: GpuCosts = field(default_factory=GpuCosts)

    def __post_init__(self) -> None:
        if not isinstance(self.gpus, GpuCosts):
            raise ConfigError(f"gpus must be a GpuCosts, not {checks.brief(self.gpus)}.")
        for name in ("bandwidth", "add_s_per_byte", "crowding", "multiply_s"):
            if getattr(self, name) != math.inf:
                checks.positive_number(name, getattr(self, name))
        for name in ("latency_s", "send_s_per_byte"):
            if getattr(self, name) != 0:
                checks.positive_number(name, getattr(self, name))


@dataclass(frozen=True)
class StepCosts:
    """The step and its optimizer. Variables appear by name.

    Attributes:
        compute_s: For one replica to compute its gradients, with all replicas at work.
        update_s_per_byte: For the optimizer to update a variable on a CPU.
        rows: For each table, the distinct rows that one replica touches in a step, and that all do together.
        slots: How many tensors of its own size the optimizer keeps for each variable.
        updated_whole: Tables whose untouched rows the optimizer changes too, as Adam does.
        read_whole: Tables that the step also reads whole, so that each replica needs a copy.
        unsplittable: Variables that the optimizer needs in one piece.
        unservable: Variables whose optimizer cannot run on a parameter server.
        constant: Variables that get no gradient.
        factor_rows: For each matrix whose gradient is a product of two, as a Dense kernel's is, the rows of those.
        compiled_s: As `compute_s`, with XLA. Infinite if that is unknown.
        sharded: Tables that `Auto` keeps on owners even where copies would be faster: those of `ShardedEmbedding`s.
        lookups: For each table, how many of the touched rows lie in each of some equal ranges. Default: as many in all.
        exchanges: For each exchange inside the step, apart from the gradients', the bytes that a replica sends.
        is_global: Whether it is a compiled model's or a script's, whose replicas meet in the graph inside a host.
        unshardable: Variables that every replica must hold whole.
        activation_bytes: The most that a replica's step holds at once, beside weights and gradients. With None, the
            hosts' memory is taken to leave room for those, and for the gradients.
    """

    compute_s: float = 0.0
    update_s_per_byte: float = 3e-10
    rows: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    slots: Mapping[str, int] = field(default_factory=dict)
    updated_whole: Collection[str] = ()
    read_whole: Collection[str] = ()
    unsplittable: Collection[str] = ()
    unservable: Collection[str] = ()
    constant: Collection[str] = ()
    factor_rows: Mapping[str, int] = field(default_factory=dict)
    compiled_s: float = math.inf
    sharded: Collection[str] = ()
    lookups: Mapping[str, Sequence[float]] = field(default_factory=dict)
    exchanges: Sequence[float] = ()
    is_global: bool = False
    unshardable: Collection[str] = ()
    activation_bytes: float | None = None

    def __post_init__(self) -> None:
        for name, rows in self.rows.items():
            if not isinstance(rows, (tuple, list)) or len(rows) != 2:
                raise ConfigError(f"rows[{name!r}] must be two numbers: the rows of one replica, and those of all.")
