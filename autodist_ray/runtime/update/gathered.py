"""Updates a sharded variable whose optimizer needs it whole, as Lamb, Adafactor, Muon and constraints do.

Each such variable has a copy of the optimizer to itself, built on *scratch* variables that are empty between updates.
An update gathers the variable, its gradient and its state into those, runs on every replica, and keeps only the slices.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.compiler.sharding.ops import Stored
from autodist_ray.model import introspect, tables
from autodist_ray.runtime.sync.buckets import GradientShard
from autodist_ray.runtime.sync.gradients import Gradient, Rows
from autodist_ray.runtime.sync.plan import CallPlan, SyncPlan
from autodist_ray.runtime.sync.slice_collectives import SliceCollectives
from autodist_ray.runtime.update.apply import ShardUpdate
from autodist_ray.runtime.update.controls import Controls
from autodist_ray.runtime.update.shard_optimizer import ShardOptimizer
from autodist_ray.strategy.plan import Shard


class GatheredOptimizer(ShardOptimizer):
    """All replicas make it together. State of another shape than the variable's, such as Adafactor's, stays whole."""

    def __init__(self, plan: SyncPlan, index: int, position: int, stored: Stored, collectives: Collectives) -> None:
        (whole,), self.own = plan.shards[position], plan.slice_of(position, collectives.rank)
        self.position, self.cut = position, stored.cut
        scratch = tables.unallocated_variable(whole.shape, whole.variable.dtype, "scratch", True)
        # Some optimizers start their state from the variable's values.
        sent = collectives.all_gather([stored.variable.numpy()]).wait()
        scratch.assign(np.concatenate([values for (values,) in sent], self.own.axis))
        super().__init__(plan, index, [(position, whole)], {whole: scratch})
        slots = [slot for _, variable, slot in introspect.slot_state(self.optimizer) if variable is scratch]
        self.scratch = [scratch, *(slot for slot in slots if slot.shape == scratch.shape)]
        self.slices = {id(slot): tf.Variable(self.own.cut(slot.numpy()).copy()) for slot in self.scratch[1:]}
        """By the `id` of the scratch variable."""
        self.slices[id(scratch)] = stored.variable
        # With no shape that TensorFlow could check against a variable's.
        self.nothing = tf.Variable(tf.zeros([0], scratch.dtype), False, shape=tf.TensorShape(None))
        for variable in self.scratch:
            tables.release(variable)

    def accumulator(self, shard: Shard) -> tf.Variable:
        """This replica's slice of it."""
        (whole,) = self.variables
        return self.slices[id(super().accumulator(whole))]


class GatheredUpdate:
    """Traces one optimizer call on one such variable. It may have no gradient, as averages move all the same."""

    def __init__(self, call: CallPlan, copy: GatheredOptimizer, collectives: SliceCollectives) -> None:
        self.parts: list[GradientShard] = [part for part in call.local if part.position == copy.position]
        self.on_slices = ShardUpdate(call, [part._replace(shard=copy.own) for part in self.parts], copy)
        """For its statistics."""
        self._update, self._copy, self._collectives = ShardUpdate(call, self.parts, copy), copy, collectives

    def apply(self, means: Sequence[Gradient], controls: Controls, totals: tf.Tensor | None) -> list[tf.Operation]:
        """`means` are slices, or all the rows of a sparse gradient. Returns the ops that free the scratch variables."""
        copy, freed = self._copy, []
        for scratch in copy.scratch:
            _hold(scratch, self._gathered(copy.slices[id(scratch)].value()))
        self._update.apply(
            [each if isinstance(each, Rows) else self._gathered(each) for each in means], controls, totals
        )
        for scratch in copy.scratch:
            # A copy: a slice would share the memory of the whole, and so keep it.
            own = tf.gather(scratch.value(), tf.range(*copy.own.runs[0]), axis=copy.own.axis)
            copy.slices[id(scratch)].assign(own, read_value=False)
            with tf.control_dependencies([own]):
                freed.append(_hold(scratch, copy.nothing.value()))
        return freed

    def _gathered(self, own: tf.Tensor) -> tf.Tensor:
        return self._collectives.begin_gather(own, self._copy.cut)()


def _hold(scratch: tf.Variable, values: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.AssignVariableOp(resource=scratch.handle, value=values, validate_shape=False)
