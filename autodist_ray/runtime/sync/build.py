"""Turns a plan into the objects that one replica's step runs."""

from __future__ import annotations

from typing import Mapping

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.runtime.profiling import Marks
from autodist_ray.runtime.state.replica_state import ReplicaVariables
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
from autodist_ray.runtime.sync.slices import SliceMeans, Slices
from autodist_ray.runtime.sync.step import ShardedCall, SharedRateCall, SyncedStep, WholeCall
from autodist_ray.runtime.sync.tf_collectives import RowsOnDevice, TensorFlowCarrier
from autodist_ray.runtime.sync.weights import StepWeights
from autodist_ray.runtime.update.apply import ShardUpdate
from autodist_ray.runtime.update.shard_optimizer import ShardOptimizer


class Links:
    """One replica's ways to the others and to the owners. Make it under the replica's device scope."""

    def __init__(self, plan: SyncPlan, endpoint: Endpoint, cpu: str, group_key: int) -> None:
        self.cpu, self.endpoint = cpu, endpoint
        self.weights = StepWeights(endpoint.number, plan.size)
        self.collectives = Collectives(endpoint, plan.size)
        self.peers = Peers(self.collectives, self.weights, list(plan.ranks.values()))
        self.client = Client(endpoint, plan, self.weights)
        self.tensorflow = TensorFlowCarrier(plan.size, self.weights, group_key) if plan.uses_tf_collectives else None

    def waiting_for(self) -> str | None:
        """Called from another thread."""
        return (
            "a TensorFlow collective" if self.tensorflow and self.tensorflow.is_waiting else self.endpoint.waiting_for
        )


def build_step(
    plan: SyncPlan, variables: ReplicaVariables, copies: Mapping[int, ShardOptimizer], links: Links
) -> SyncedStep:
    """`copies` has a copy of each optimizer whose calls are not whole."""
    calls: list[WholeCall | ShardedCall | SharedRateCall] = []
    for call in plan.calls:
        exchanges = _among_replicas(plan, call, links)
        built: WholeCall | ShardedCall = WholeCall(call, exchanges)
        if not call.is_whole:
            own = [plan.as_updated(part, links.collectives.rank) for part in call.local]
            update = ShardUpdate(call, own, copies[call.info.optimizer])
            servers = ServerExchange(call, links.client, variables, links.cpu)
            slices = Slices(plan, call, variables, links.peers, links.cpu)
            built = ShardedCall(call, exchanges, servers, slices, update, variables)
        shares_rate = call.optimizer.step_sets_rate and plan.size > 1 and plan.is_lockstep and not plan.is_global
        calls.append(SharedRateCall(call, exchanges, built, links.peers) if shares_rate else built)
    return SyncedStep(calls, Tables(plan, variables, links.client), Marks())


def _among_replicas(plan: SyncPlan, call: CallPlan, links: Links) -> list[Exchange]:
    if links.peers.size == 1 and call.is_whole:
        return [Alone(call.local)]
    on_device = {part for bucket in call.tables for part in bucket.parts}
    sparse = [part for part in call.local if part.is_rows and part not in on_device]
    exchanges: list[Exchange] = [RowGather(call, sparse, links.peers)] if sparse else []
    if links.peers.size == 1:
        return [*exchanges, Alone([part for part in call.local if not part.is_rows])]
    return [*(_for_bucket(plan, call, bucket, links) for bucket in (*call.buckets, *call.tables)), *exchanges]


def _for_bucket(plan: SyncPlan, call: CallPlan, bucket: Bucket, links: Links) -> Exchange:
    if bucket.way is Way.FACTORS:
        return Factors(bucket, links.peers, links.cpu)
    if bucket.way is Way.LOW_RANK:
        return LowRank(call, bucket, links.peers, links.weights)
    if bucket.way is Way.SLICES:
        own = [plan.as_updated(part, links.collectives.rank) for part in bucket.parts]
        return SliceMeans(bucket, own, links.peers, links.cpu)
    if links.tensorflow and bucket.way.is_tensorflows:
        if bucket.parts[0].is_rows:
            return RowsOnDevice(bucket, links.tensorflow, links.collectives.rank)
        return AllReduce(call, bucket, links.tensorflow)
    return AllReduce(call, bucket, ZeroMQCarrier(links.peers, links.cpu))
