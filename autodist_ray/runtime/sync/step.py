"""Handles each optimizer call of a step: normalises the gradients, exchanges them, and updates.

Everything here runs while tracing. `build.py` has already chosen the objects, so nothing asks for the strategy.
"""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Mapping, Sequence

import tensorflow as tf

from autodist_ray.compat.keras_internals import AnyVariable, rate_variable, raw
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.sharding.ops import Stored
from autodist_ray.compiler.trace.tracer import ApplyCall
from autodist_ray.compiler.xla import names
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.step_info import GradientForm
from autodist_ray.runtime.profiling import Marks, Timeline
from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.sync import bridge
from autodist_ray.runtime.sync.buckets import GradientShard
from autodist_ray.runtime.sync.exchange import ByShard, Exchange
from autodist_ray.runtime.sync.gradients import Gradient, Gradients, Rows
from autodist_ray.runtime.sync.lookups import Tables
from autodist_ray.runtime.sync.peers import Peers
from autodist_ray.runtime.sync.plan import CallPlan
from autodist_ray.runtime.sync.ps.ops import ServerExchange
from autodist_ray.runtime.sync.slices import Slices
from autodist_ray.runtime.update import apply, controls
from autodist_ray.runtime.update.controls import Controls
from autodist_ray.runtime.update.gathered import GatheredUpdate


@dataclass(frozen=True)
class WholeCall:
    """The user's own optimizer gets the means."""

    plan: CallPlan
    exchanges: Sequence[Exchange]

    def run(self, call: ApplyCall, gradients: Gradients, marks: Marks) -> None:
        by_shard = _finished(self.exchanges, [exchange.start(gradients) for exchange in self.exchanges])
        means = list(gradients)
        for part, mean in zip(by_shard, marks.after(list(by_shard.values()), Timeline.compute)):
            means[part.index] = apply.as_alone(self.plan, part, mean)
        info = self.plan.optimizer
        positions = {id(raw(variable)): at for at, variable in zip(self.plan.info.positions, call.variables)}
        lazy = {key for key, position in positions.items() if position in info.lazy}
        keeps_repeats = {key for key, position in positions.items() if position in self.plan.keeps_repeats}
        with _after(means):
            apply.with_means(call.optimizer, info, means, call.variables, call.proceed, lazy, keeps_repeats)


@dataclass(frozen=True)
class ShardedCall:
    """Copies of the optimizer update the shards where they live, and the user's own only steers them."""

    plan: CallPlan
    exchanges: Sequence[Exchange]
    servers: ServerExchange
    slices: Slices
    parts: Sequence[GradientShard]
    """Those of the plan's `local` parts that `update` takes."""
    update: apply.ShardUpdate
    gathered: Sequence[GatheredUpdate]
    variables: ReplicaVariables

    def run(self, call: ApplyCall, gradients: Gradients, marks: Marks) -> None:
        steering = controls.read(call.optimizer)
        gradients = self.update.clipping.before_sending(gradients, steering)
        started = [exchange.start(gradients) for exchange in self.exchanges]
        replies = self.servers.start(gradients, steering)
        by_shard = _finished(self.exchanges, started)
        means = [by_shard[part] for part in self.plan.local]
        own = {part: self.slices.own_part(part, mean) for part, mean in by_shard.items()}
        totals = self.update.clipping.pool(lambda: self._statistics(own, steering), self.servers.add_totals)
        # Not all the gradients: those that travel as factors are never computed.
        with _after([[gradients[part.index] for each in self.plan.channels for part in each.parts], means]):
            self.update.apply([own[part] for part in self.parts], steering, totals)
            freed: list[tf.Operation] = []
            for update in self.gathered:
                with tf.control_dependencies(freed):  # One whole variable at a time.
                    freed = update.apply([by_shard[part] for part in update.parts], steering, totals)
        shared = self.slices.start_sharing()
        marks.after([], Timeline.await_owners)
        bridge.wait_together([shared, replies])
        marks.after([], Timeline.compute)
        self.slices.finish_sharing(shared)
        self.variables.take(self.plan, self.servers.finish(replies))
        with _after([means, replies.outputs]):
            controls.advance(call.optimizer, self.update.clipping.is_finite(totals))

    def _statistics(self, own: ByShard, steering: Controls) -> tf.Tensor:
        """Of all that the replicas update. Each has its own slices, and all have the rest."""
        sliced, means = set(self.slices.positions), [own[part] for part in self.parts]
        of_slices = self.update.statistics(means, steering, lambda part: part.position in sliced)
        for update in self.gathered:
            of_slices += update.on_slices.statistics([own[part] for part in update.parts], steering)
        return self.slices.total(of_slices) + self.update.statistics(
            means, steering, lambda part: part.position not in sliced
        )


@dataclass(frozen=True)
class SharedRateCall:
    """A rate that the step computes may differ between replicas; all use that of the first with data."""

    plan: CallPlan
    exchanges: Sequence[Exchange]
    inner: WholeCall | ShardedCall
    peers: Peers

    def run(self, call: ApplyCall, gradients: Gradients, marks: Marks) -> None:
        rate = raw(rate_variable(call.optimizer))
        rate.assign(bridge.call(self.peers.of_first_with_data, [rate.value()], [tf.TensorSpec((), rate.dtype)])[0])
        self.inner.run(call, gradients, marks)


@dataclass(frozen=True)
class SyncedStep:
    """One replica's answers to the tracer."""

    calls: Sequence[WholeCall | ShardedCall | SharedRateCall]
    tables: Tables
    marks: Marks
    stored: Mapping[int, Stored]
    """By the `id` of each sharded variable."""

    def apply(self, number: int, call: ApplyCall) -> None:
        self.tables.end_round()
        with tf.name_scope(names.SYNC):
            plan = self.calls[number].plan
            keeps_repeats = [index in plan.sent_unsummed for index in range(len(plan.info.positions))]
            held = [
                self.stored[id(raw(each))].variable if id(raw(each)) in self.stored else each for each in call.variables
            ]
            gradients = list(map(_normalised, call.gradients, held, keeps_repeats))
            self.calls[number].run(call, self.marks.after(gradients, Timeline.meet), self.marks)

    def lookup(self, variable: tf.Variable, ids: tf.Tensor) -> tf.Tensor | None:
        return self.tables.lookup(variable, ids, self.marks)

    def idle(self, calls: Sequence[ApplyCall]) -> None:
        """A step of a replica with no data: it adds nothing, but takes everyone's update."""
        for number, call in enumerate(calls):
            if call.is_nested:
                raise UnsupportedError(
                    "This replica has run out of data before the others, and cannot follow them, because the step "
                    "calls its optimizer inside a conditional or a loop. Give all replicas the same number of batches."
                )
            zeros = [_zeros(form, variable) for form, variable in zip(call.forms, call.variables)]
            self.apply(number, dataclasses.replace(call, gradients=zeros))

    def state(self) -> Mapping[str, tf.Variable]:
        return {key: value for call in self.calls for each in call.exchanges for key, value in each.state().items()}


def _after(tensors: Nest) -> contextlib.AbstractContextManager[None]:
    """Counting a step and weight decay need no gradient, so they would run even in a step that then fails."""
    return tf.control_dependencies([tf.group([tensor for tensor in tf.nest.flatten(tensors) if tensor is not None])])


def _finished(exchanges: Sequence[Exchange], started: Sequence[bridge.Pending]) -> ByShard:
    bridge.wait_together(started)
    return {part: mean for each, pending in zip(exchanges, started) for part, mean in each.finish(pending).items()}


def _normalised(
    gradient: tf.Tensor | tf.IndexedSlices | None, variable: AnyVariable, keeps_repeats: bool
) -> Gradient | None:
    """A gradient in the variable's dtype, with its static shape. A sparse one has each row once, if it may.

    Of a sharded variable, `variable` is the slice.
    """
    dtype = raw(variable).dtype
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.reshape(tf.cast(gradient.values, dtype), [-1, *variable.shape[1:]])
        rows = Rows(tf.reshape(tf.cast(gradient.indices, tf.int64), [-1]), values)
        return rows if keeps_repeats else rows.merged()
    dense = tf.cast(tf.convert_to_tensor(gradient, dtype_hint=dtype), dtype)
    return dense if dense.shape == variable.shape else tf.broadcast_to(dense, variable.shape)


def _zeros(form: GradientForm, variable: AnyVariable) -> tf.Tensor | tf.IndexedSlices | None:
    dtype = raw(variable).dtype
    if form is GradientForm.ROWS:
        return tf.IndexedSlices(tf.zeros([0, *variable.shape[1:]], dtype), tf.zeros([0], tf.int64))
    return tf.zeros(variable.shape, dtype) if form is GradientForm.DENSE else None
