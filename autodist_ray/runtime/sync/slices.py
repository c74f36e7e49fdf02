"""Each replica gets the mean gradient of one slice of a variable, and updates that slice.

Under a *split update* it then sends the slice to all. A *sharded* variable is stored only in its slices, and the step
itself has made the slice of its dense gradient.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.comm.work import ready
from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.sync import bridge, slice_collectives
from autodist_ray.runtime.sync.bridge import Pending
from autodist_ray.runtime.sync.buckets import Bucket, GradientShard
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradient, Gradients, Rows, values_of
from autodist_ray.runtime.sync.plan import CallPlan, SyncPlan
from autodist_ray.runtime.sync.reach import Reach, Tensors, added


class SliceMeans(Exchange):
    """The `Exchange` of a bucket of split updates. `own` are this replica's slices of its parts."""

    def __init__(self, bucket: Bucket, own: Sequence[GradientShard], reach: Reach) -> None:
        self._bucket, self._own, self._reach = bucket, own, reach

    def start(self, gradients: Gradients) -> Pending:
        whole = [values_of(gradients[part.index]) for part in self._own]
        return slice_collectives.start_means(self._reach, self._bucket.label, whole)

    def finish(self, pending: Pending) -> ByShard:
        return dict(zip(self._bucket.parts, pending.outputs))


class Slices:
    """What one call does with its slices after their means have come. It traces nothing for a call that has none."""

    def __init__(self, plan: SyncPlan, call: CallPlan, variables: ReplicaVariables, reach: Reach) -> None:
        self._plan, self._label, self._variables, self._reach = plan, call.label, variables, reach
        # Averages can overwrite a variable that has no gradient.
        moved = call.optimizer.positions if call.optimizer.keeps_averages else [part.position for part in call.local]
        self.positions = sorted(plan.split.intersection(moved))
        self._shared = [position for position in self.positions if position not in plan.sharded]

    def own_part(self, part: GradientShard, mean: Gradient) -> Gradient:
        """Every replica has got all the rows of a sparse gradient."""
        if not (isinstance(mean, Rows) and part.position in self._plan.sharded):
            return mean
        (rows,) = self._plan.slice_of(part.position, self._reach.rank).runs
        start, stop = (row * part.keys_a_row for row in rows)
        is_own = (mean.ids >= start) & (mean.ids < stop)
        return Rows(tf.boolean_mask(mean.ids, is_own) - start, tf.boolean_mask(mean.values, is_own))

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
        if not self._shared:
            return Pending()
        slices = [self._variables.slices[position].value() for position in self._shared]
        specs = [tf.TensorSpec(whole.shape, whole.dtype) for whole in map(self._variables.at, self._shared)]
        return slice_collectives.start_joining(self._reach, self._label, slices, specs)

    def finish_sharing(self, pending: Pending) -> None:
        for position, values in zip(self._shared, pending.outputs):
            self._variables.at(position).assign(values, read_value=False)
