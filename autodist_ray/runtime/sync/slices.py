"""Split updates: each replica gets the mean gradient of one slice of a variable, updates it, and sends it to all."""

import functools
from typing import Sequence

import tensorflow as tf

from autodist_ray.comm.schedule import segment
from autodist_ray.comm.work import ready
from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import Bucket, GradientShard
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradients, values_of
from autodist_ray.runtime.sync.plan import CallPlan, SyncPlan
from autodist_ray.runtime.sync.reach import Reach, Tensors, added, stacked


class SliceMeans(Exchange):
    """The `Exchange` of a bucket of such variables. `own` are this replica's slices of its parts."""

    def __init__(self, bucket: Bucket, own: Sequence[GradientShard], reach: Reach) -> None:
        self._bucket, self._own, self._reach = bucket, own, reach

    def start(self, gradients: Gradients) -> Pending:
        reach, whole = self._reach, [values_of(gradients[part.index]) for part in self._own]
        of_host = [_rows_of(each.shape[0], reach.local, reach.size) for each in whole]
        specs = [
            tf.TensorSpec([rows.stop - rows.start, *each.shape[1:]], each.dtype) for rows, each in zip(of_host, whole)
        ]

        def between(terms: Tensors) -> Pending:
            send = functools.partial(reach.peers.slice_means, self._bucket.label)
            return bridge.sent_early_if_large(Pending(send, terms, specs), reach.cpu)

        def own_rows(means: Tensors) -> Tensors:
            own = [_rows_of(each.shape[0], [reach.rank], reach.size) for each in whole]
            return [
                mean[rows.start - host.start : rows.stop - host.start] for mean, rows, host in zip(means, own, of_host)
            ]

        pending = reach.through_leader(whole, list(map(tf.TensorSpec.from_tensor, whole)), added, between, specs)
        return pending.followed_by(own_rows) if reach.siblings else pending

    def finish(self, pending: Pending) -> ByShard:
        return dict(zip(self._bucket.parts, pending.outputs))


class Slices:
    """What one call does with its slices after their means have come. It traces nothing for a call that has none."""

    def __init__(self, plan: SyncPlan, call: CallPlan, variables: ReplicaVariables, reach: Reach) -> None:
        self._plan, self._label, self._variables, self._reach = plan, call.label, variables, reach
        # Averages can overwrite a variable that has no gradient.
        moved = call.optimizer.positions if call.optimizer.keeps_averages else [part.position for part in call.local]
        self.positions = sorted(plan.split.intersection(moved))

    def total(self, own: tf.Tensor) -> tf.Tensor:
        """Of all replicas' statistics of their slices."""
        if not self.positions:
            return own
        reach, specs = self._reach, [tf.TensorSpec.from_tensor(own)]

        def between(terms: Tensors) -> Pending:
            return Pending(lambda sums: ready([reach.peers.total_of_all(self._label, sums)]), terms, specs)

        pending = reach.through_leader([own], specs, added, between, specs)
        bridge.wait_together([pending])
        return pending.outputs[0]

    def start_sharing(self) -> Pending:
        if not self.positions:
            return Pending()
        slices = [self._variables.slices[position].value() for position in self.positions]
        specs = [tf.TensorSpec(whole.shape, whole.dtype) for whole in map(self._variables.at, self.positions)]
        reach, of_any_rank = self._reach, [tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) for spec in specs]

        def between(own: Tensors) -> Pending:
            # Slices differ in size, so the choice between sending early and late could differ too.
            send = functools.partial(reach.peers.joined_slices, self._label)
            return bridge.sent_early(Pending(send, own, specs), reach.cpu, None)

        return reach.through_leader(slices, of_any_rank, stacked, between, specs)

    def finish_sharing(self, pending: Pending) -> None:
        for position, values in zip(self.positions, pending.outputs):
            self._variables.at(position).assign(values, read_value=False)


def _rows_of(length: int, ranks: Sequence[int], size: int) -> slice:
    return slice(segment(length, ranks[0], size).start, segment(length, ranks[-1], size).stop)
