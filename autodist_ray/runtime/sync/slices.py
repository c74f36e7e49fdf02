"""Split updates: each replica gets the mean gradient of one slice of a variable, updates it, and sends it to all."""

import functools
from typing import Sequence

import tensorflow as tf

from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import Bucket, GradientShard
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradients
from autodist_ray.runtime.sync.peers import Peers
from autodist_ray.runtime.sync.plan import CallPlan, SyncPlan


class SliceMeans(Exchange):
    """The `Exchange` of a bucket of such variables. `own` are this replica's slices of its parts."""

    def __init__(self, bucket: Bucket, own: Sequence[GradientShard], peers: Peers, cpu: str) -> None:
        self._bucket, self._own, self._peers, self._cpu = bucket, own, peers, cpu

    def start(self, gradients: Gradients) -> Pending:
        specs = [tf.TensorSpec(part.shard.shape, part.shard.variable.dtype) for part in self._own]
        send = functools.partial(self._peers.slice_means, self._bucket.label)
        return bridge.sent_early_if_large(
            Pending(send, [gradients[part.index] for part in self._own], specs), self._cpu
        )

    def finish(self, pending: Pending) -> ByShard:
        return dict(zip(self._bucket.parts, pending.outputs))


class Slices:
    """What one call does with its slices after their means have come. It traces nothing for a call that has none."""

    def __init__(self, plan: SyncPlan, call: CallPlan, variables: ReplicaVariables, peers: Peers, cpu: str) -> None:
        self._plan, self._label, self._variables, self._peers, self._cpu = plan, call.label, variables, peers, cpu
        # Averages can overwrite a variable that has no gradient.
        moved = call.optimizer.positions if call.optimizer.keeps_averages else [part.position for part in call.local]
        self.positions = sorted(plan.split.intersection(moved))

    def total(self, own: tf.Tensor) -> tf.Tensor:
        """Of all replicas' statistics of their slices."""
        if not self.positions:
            return own
        add = lambda sums: [self._peers.total_of_all(self._label, sums)]
        return bridge.call(add, [own], [tf.TensorSpec.from_tensor(own)])[0]

    def start_sharing(self) -> Pending:
        if not self.positions:
            return Pending()
        slices = [self._variables.slices[position].value() for position in self.positions]
        specs = [tf.TensorSpec(whole.shape, whole.dtype) for whole in map(self._variables.at, self.positions)]
        # Slices differ in size, so the choice between sending early and late could differ too.
        return bridge.sent_early(
            Pending(functools.partial(self._peers.joined_slices, self._label), slices, specs), self._cpu, None
        )

    def finish_sharing(self, pending: Pending) -> None:
        for position, values in zip(self.positions, pending.outputs):
            self._variables.at(position).assign(values, read_value=False)
