"""Turns a plan into the objects that one replica's step runs."""

from __future__ import annotations

from autodist_ray.comm.by_host import ByHost
from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.runtime.profiling import Marks
from autodist_ray.runtime.state.replica_state import ReplicaOptimizers, ReplicaVariables
from autodist_ray.runtime.sync.allreduce import AllReduce, Alone, RowGather, ZeroMQCarrier
from autodist_ray.runtime.sync.buckets import Bucket, Way
from autodist_ray.runtime.sync.exchange import Exchange
from autodist_ray.runtime.sync.factors import Factors
from autodist_ray.runtime.sync.lookups import Tables
from autodist_ray.runtime.sync.low_rank import LowRank
from autodist_ray.runtime.sync.peers import Peers
from autodist_ray.runtime.sync.plan import CallPlan, SyncPlan
from autodist_ray.runtime.sync.ps.client import Client
from autodist_ray.runtime.sync.ps.ops import ServerExchange
from autodist_ray.runtime.sync.reach import Reach, by_hosts
from autodist_ray.runtime.sync.siblings import Siblings
from autodist_ray.runtime.sync.slice_collectives import SliceCollectives
from autodist_ray.runtime.sync.slices import SliceMeans, Slices
from autodist_ray.runtime.sync.step import ShardedCall, SharedRateCall, SyncedStep, WholeCall
from autodist_ray.runtime.sync.tf_collectives import RowsOnDevice, TensorFlowCarrier
from autodist_ray.runtime.sync.weights import StepWeights
from autodist_ray.runtime.update.apply import ShardUpdate
from autodist_ray.runtime.update.gathered import GatheredUpdate


class Links:
    """One replica's ways to the others and to the owners. Make it under the replica's device scope."""

    def __init__(self, plan: SyncPlan, endpoint: Endpoint, cpu: str, group_key: int, siblings: Siblings | None) -> None:
        """There are `siblings` if the plan is global, and the host has several replicas."""
        rank, hosts = endpoint.number, list(plan.ranks.values())
        self.cpu, self.endpoint, self.siblings = cpu, endpoint, siblings
        self.weights = StepWeights(rank, plan.size)
        self.collectives = Collectives(endpoint, plan.size)
        by_host = ByHost(self.collectives, hosts)
        self.peers = Peers(self.collectives, self.weights, by_host)
        self.client = Client(endpoint, plan, self.weights)
        self.tensorflow = _carrier(plan, rank, self.weights, group_key)
        self.direct = Reach(rank, plan.size, cpu, self.collectives, self.peers)
        self.in_graph = by_hosts(self.collectives, by_host, hosts, cpu, siblings, self.tensorflow)
        """For a global step that trains."""
        self.for_gradients = self.in_graph if plan.gradients_meet_in_graph else self.direct

    @property
    def waited_s(self) -> float:
        """For other hosts. Replicas that meet in the graph wait as long as their leader does."""
        return (self.siblings.leader if self.siblings else self.endpoint).waited_s

    def waiting_for(self) -> str | None:
        """Called from another thread."""
        if self.tensorflow and self.tensorflow.is_waiting:
            return "a TensorFlow collective"
        of_host = self.siblings.waiting_for(self.endpoint.number) if self.siblings else None
        return self.endpoint.waiting_for or of_host


def _carrier(plan: SyncPlan, rank: int, weights: StepWeights, group_key: int) -> TensorFlowCarrier | None:
    host = plan.strategy.replicas[rank].host_address
    if plan.uses_tf_collectives:
        return TensorFlowCarrier(plan.size, None if plan.is_global else weights, group_key, plan.device_way)
    return (
        TensorFlowCarrier(len(plan.ranks[host]), None, group_key, plan.device_way) if plan.sums_on_gpus(host) else None
    )


def build_step(plan: SyncPlan, variables: ReplicaVariables, optimizers: ReplicaOptimizers, links: Links) -> SyncedStep:
    calls: list[WholeCall | ShardedCall | SharedRateCall] = []
    for call in plan.calls:
        exchanges = _among_replicas(plan, call, links)
        built: WholeCall | ShardedCall = WholeCall(call, exchanges)
        if not call.is_whole:
            index, collectives = call.info.optimizer, SliceCollectives(links.for_gradients, True, plan.is_global)
            parts = [part for part in call.local if part.position not in plan.gathered_for(index)]
            own = [plan.as_updated(part, links.collectives.rank) for part in parts]
            update = ShardUpdate(call, own, optimizers.copies[index])
            gathered = [GatheredUpdate(call, copy, collectives) for copy in optimizers.gathered[index]]
            servers = ServerExchange(call, links.client, variables, links.cpu)
            slices = Slices(plan, call, variables, links.for_gradients)
            built = ShardedCall(call, exchanges, servers, slices, parts, update, gathered, variables)
        shares_rate = call.optimizer.step_sets_rate and plan.size > 1 and plan.is_lockstep and not plan.is_global
        calls.append(SharedRateCall(call, exchanges, built, links.peers) if shares_rate else built)
    return SyncedStep(calls, Tables(plan, variables, links.client), Marks(), variables.stored)


def _among_replicas(plan: SyncPlan, call: CallPlan, links: Links) -> list[Exchange]:
    if links.peers.size == 1 and call.is_whole:
        return [Alone(call.local)]
    on_device = {part for bucket in call.tables for part in bucket.parts}
    sparse = [part for part in call.local if part.is_rows and part not in on_device]
    exchanges: list[Exchange] = [RowGather(call, sparse, links.for_gradients)] if sparse else []
    if links.peers.size == 1:
        return [*exchanges, Alone([part for part in call.local if not part.is_rows])]
    if sliced := [part for part in call.local if part.position in plan.sharded and not part.is_rows]:
        exchanges.append(Alone(sliced))
    return [*(_for_bucket(plan, call, bucket, links) for bucket in (*call.buckets, *call.tables)), *exchanges]


def _for_bucket(plan: SyncPlan, call: CallPlan, bucket: Bucket, links: Links) -> Exchange:
    if bucket.way is Way.FACTORS:
        return Factors(bucket, links.for_gradients)
    if bucket.way is Way.LOW_RANK:
        return LowRank(call, bucket, links.peers, links.weights)
    if bucket.way is Way.SLICES:
        own = [plan.as_updated(part, links.collectives.rank) for part in bucket.parts]
        return SliceMeans(bucket, own, links.for_gradients)
    if links.tensorflow and bucket.way.is_tensorflows:
        if bucket.parts[0].is_rows:
            return RowsOnDevice(bucket, links.tensorflow, links.collectives.rank)
        return AllReduce(call, bucket, links.tensorflow)
    return AllReduce(call, bucket, ZeroMQCarrier(links.for_gradients))
