"""Puts the plan into one replica's step: what happens at each optimizer call and each table lookup."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.collectives import Collectives
from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.compat.keras_internals import inner, raw
from autodist_ray.engine.builtin.plan import BEFORE, TOUCHED, VALUES, CallPlan, Channel, SyncPlan
from autodist_ray.engine.builtin.profiling import COMMUNICATION, COMPUTE, WAITING, Timeline
from autodist_ray.engine.builtin.state.replica_state import ReplicaState
from autodist_ray.engine.builtin.sync import bridge
from autodist_ray.engine.builtin.sync import gradients as gradient_shards
from autodist_ray.engine.builtin.sync.allreduce import Reducer, row_specs
from autodist_ray.engine.builtin.sync.ps.client import Client
from autodist_ray.engine.builtin.trace.step_info import DENSE, NONE
from autodist_ray.engine.builtin.trace.tracer import Call
from autodist_ray.engine.builtin.update.introspect import Rows, apply_means
from autodist_ray.errors import UnsupportedError
from autodist_ray.strategy.plan import Shard


@dataclasses.dataclass
class Synchronizer:
    routes: SyncPlan
    holdings: ReplicaState
    group: Collectives
    reducer: Reducer
    client: Client
    cpu: str
    timeline: Timeline | None = None
    """Set only in the traces made for profiling."""

    def apply(self, index: int, call: Call) -> None:
        route = self.routes.routes[index]
        gradients = [_uniform(gradient, variable) for gradient, variable in zip(call.gradients, call.variables)]
        if self.timeline:
            gradients = self.timeline.after(gradients, self._meet)
        if route.recipe.step_sets_rate and self.group.size > 1 and self.routes.is_lockstep:
            self._share_rate(keras_internals.rate_variable(call.optimizer))
        if not route.is_direct:
            self._apply_in_pieces(route, call.optimizer, gradients)
            return
        means = self.reducer.means(route, gradients)
        if self.timeline:
            means = self.timeline.after(means, lambda: self._mark(COMPUTE))
        for part, mean in zip(route.local, means):
            gradients[part.slot] = mean
        apply_means(call.optimizer, route.recipe, gradients, call.variables, call.proceed)

    def idle(self, calls: Sequence[Call]) -> None:
        """A step of a replica with no data: it adds nothing, but takes everyone's update."""
        for route, call in zip(self.routes.routes, calls):
            if route.site.is_nested:
                raise UnsupportedError(
                    "This replica has run out of data before the others, and cannot follow them, because the step "
                    "calls its optimizer inside a conditional or a loop. Give all replicas the same number of batches."
                )
            zeros = [_no_gradient(kind, variable) for kind, variable in zip(route.site.kinds, call.variables)]
            self.apply(route.index, dataclasses.replace(call, gradients=zeros))

    def lookup(self, variable: Any, indices: Any) -> Any:
        position = self.holdings.position_of(variable)
        if position is None or position not in self.routes.remote:
            return None
        ids = tf.convert_to_tensor(indices)
        tail = variable.shape[1:]

        def pull(wanted: np.ndarray) -> list[np.ndarray]:
            self._mark(COMMUNICATION)
            rows = self.client.pull(position, wanted)
            self._mark(COMPUTE)
            return [rows]

        @tf.custom_gradient
        def rows_of(table: Any) -> Any:
            def gradient(upstream: Any) -> Any:
                values = tf.reshape(upstream, [-1, *tail])
                return tf.IndexedSlices(values, tf.reshape(ids, [-1]), tf.constant(list(variable.shape), tf.int64))

            spec = tf.TensorSpec(ids.shape.concatenate(tail), variable.dtype)
            return bridge.exchange(pull, [ids], [spec])[0], gradient

        # The variable is empty here. Reading it only tells the tape whose gradient this is.
        return rows_of(variable.read_value())

    def _apply_in_pieces(self, route: CallPlan, optimizer: Any, gradients: list[Any]) -> None:
        core, recipe = inner(optimizer), route.recipe
        scale = optimizer.dynamic_scale if recipe.scales_dynamically else core.loss_scale_factor or 1.0
        values = (core.learning_rate, keras_internals.counter(core), scale)
        header = tf.stack([tf.cast(tf.convert_to_tensor(value), tf.float64) for value in values])
        if route.clipping == BEFORE:
            gradients = _clipped(route, gradients, scale)
        self._push(route, header, gradients)
        updater, means = self.holdings.updaters[route.site.optimizer], self.reducer.means(route, gradients)
        verdict = None
        if route.needs_agreement:
            own = updater.statistics(route, route.local, header, means)
            (verdict,) = bridge.exchange(
                lambda x: [self.client.agree(route, x)], [own], [tf.TensorSpec.from_tensor(own)]
            )
        updater.update(route, route.local, header, means, verdict)
        self._take_replies(route)
        if verdict is not None and recipe.scales_dynamically:
            _adjust_loss_scale(optimizer, verdict[-1] > 0)
        else:
            keras_internals.counter(core).assign_add(1)

    def _push(self, route: CallPlan, header: Any, gradients: Sequence[Any]) -> None:
        slots = list({part.slot: None for channel in route.channels for part in channel.parts})
        tensors = [tf.nest.flatten(gradients[slot]) for slot in slots]
        counts = list(map(len, tensors))

        def push(head: np.ndarray, *flat: np.ndarray) -> None:
            arrays = iter(flat)
            self.client.push(route, head, {s: [next(arrays) for _ in range(n)] for s, n in zip(slots, counts)})

        if route.channels:
            bridge.hand_over(push, [header, *tf.nest.flatten(tensors)], self.cpu)

    def _take_replies(self, route: CallPlan) -> None:
        specs = [_reply_specs(channel) for channel in route.channels]

        def receive() -> list[np.ndarray]:
            if not self.routes.is_lockstep:
                self._mark(WAITING)
            arrays = [x for channel, wanted in zip(route.channels, specs) for x in self._reply(channel, wanted)]
            self._mark(COMPUTE)
            return arrays

        outputs = iter(bridge.exchange(receive, [], tf.nest.flatten(specs)) if route.channels else ())
        pieces: dict[int, dict[Shard, Any]] = {}
        for channel in route.channels:
            is_new = next(outputs)
            for part in channel.parts:
                variable = self.holdings.variable_at(part.position)
                if part.reply == TOUCHED:
                    ids, rows = next(outputs), next(outputs)
                    variable.scatter_update(tf.IndexedSlices(rows, ids))
                elif part.reply == VALUES:
                    value = next(outputs)
                    value = value if channel.rule.exact else _new_or_current(is_new, value, variable, part.shard)
                    pieces.setdefault(part.position, {})[part.shard] = value
        for position in {*pieces, *(part.position for part in route.local if part.shard.runs)}:
            given = pieces.get(position, {})
            every = [(s, given[s] if s in given else self.holdings.parts[s]) for s in self.routes.shards[position]]
            self.holdings.variable_at(position).assign(gradient_shards.join_tensors(every))

    def _reply(self, channel: Channel, specs: Sequence[Any]) -> list[np.ndarray]:
        reply = self.client.newest_reply(channel)
        if reply is None:
            return [np.array(False), *(np.empty(0, numpy_dtype(spec.dtype.name)) for spec in specs[1:])]
        given, arrays = iter(reply), [np.array(True)]
        for part in channel.parts:
            if part.reply == TOUCHED:
                arrays += [part.shard.variable_rows(next(given)), next(given)]
            elif part.reply == VALUES:
                arrays.append(next(given))
        return arrays

    def _share_rate(self, rate: Any) -> None:
        """A rate that the step computes may differ between replicas; all use that of the first with data."""

        def first(own: np.ndarray) -> Sequence[np.ndarray]:
            return next(sent for sent, weight in zip(self.group.gather([own]), self.group.weights) if weight)

        rate.assign(bridge.exchange(first, [raw(rate).value()], [tf.TensorSpec((), rate.dtype)])[0])

    def _meet(self) -> None:
        """Wait for the slowest replica here, so that waiting is not taken for communication."""
        if self.routes.is_lockstep:
            self._mark(WAITING)
            self.group.gather([])
        self._mark(COMMUNICATION)

    def _mark(self, activity: str) -> None:
        if self.timeline:
            self.timeline.mark(activity)


def _uniform(gradient: Any, variable: Any) -> Any:
    """A gradient in the variable's dtype, with its static shape; a sparse one with each row once."""
    dtype = raw(variable).dtype
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.reshape(tf.cast(gradient.values, dtype), [-1, *variable.shape[1:]])
        return Rows(tf.reshape(tf.cast(gradient.indices, tf.int64), [-1]), values).merged()
    if gradient is None:
        return None
    gradient = tf.cast(tf.convert_to_tensor(gradient, dtype_hint=dtype), dtype)
    return gradient if gradient.shape == variable.shape else tf.broadcast_to(gradient, variable.shape)


def _no_gradient(kind: str, variable: Any) -> Any:
    dtype = raw(variable).dtype
    if kind in (NONE, DENSE):
        return tf.zeros(variable.shape, dtype) if kind == DENSE else None
    return tf.IndexedSlices(tf.zeros([0, *variable.shape[1:]], dtype), tf.zeros([0], tf.int64))


def _clipped(route: CallPlan, gradients: Sequence[Any], scale: float) -> list[Any]:
    values = [g.values if isinstance(g, Rows) else g for g in gradients]
    if route.recipe.clipnorm:
        values = [v if v is None else tf.clip_by_norm(v, route.recipe.clipnorm * scale) for v in values]
    elif route.recipe.global_clipnorm:
        values, _ = tf.clip_by_global_norm(values, route.recipe.global_clipnorm * scale)
    return [Rows(g.ids, v) if isinstance(g, Rows) else v for g, v in zip(gradients, values)]


def _reply_specs(channel: Channel) -> list[Any]:
    specs = [tf.TensorSpec((), tf.bool)]
    for part in channel.parts:
        if part.reply == TOUCHED:
            specs += row_specs(part, part.shard.variable.dtype)
        elif part.reply == VALUES:
            specs.append(tf.TensorSpec(part.shard.shape if channel.rule.exact else None, part.shard.variable.dtype))
    return specs


def _new_or_current(is_new: Any, value: Any, variable: Any, shard: Shard) -> Any:
    return tf.cond(
        is_new, lambda: tf.reshape(value, shard.shape), lambda: gradient_shards.cut_tensor(shard, variable.value())
    )


def _adjust_loss_scale(optimizer: Any, is_finite: Any) -> None:
    """Halve the scale after an overflow, and double it after a long enough run without one."""
    counter, streak, scale = map(
        raw, (keras_internals.counter(inner(optimizer)), optimizer.step_counter, optimizer.dynamic_scale)
    )
    grows = is_finite & (streak == optimizer.dynamic_growth_steps - 1)
    scale.assign(scale * tf.where(grows, 2.0, tf.where(is_finite, 1.0, 0.5)))
    streak.assign(tf.where(is_finite & ~grows, streak + 1, 0))
    counter.assign_add(tf.cast(is_finite, counter.dtype))
