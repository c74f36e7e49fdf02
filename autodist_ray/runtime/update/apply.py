"""Updates variables from mean gradients: whole ones with the user's optimizer, and shards with a copy of it."""

from __future__ import annotations

import contextlib
from typing import Callable, Collection, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import numpy_dtype
from autodist_ray.comm.means import sum_dtype
from autodist_ray.compat import keras_internals, tf_internals
from autodist_ray.compat.keras_internals import AnyVariable, inner, raw
from autodist_ray.model.arrays import adopt, view
from autodist_ray.protocol.step_info import OptimizerInfo
from autodist_ray.runtime.sync.buckets import GradientShard, Reply
from autodist_ray.runtime.sync.gradients import Gradient, Gradients, Rows, row_specs, values_of, with_values
from autodist_ray.runtime.sync.plan import CallPlan, Channel
from autodist_ray.runtime.sync.ps import protocol
from autodist_ray.runtime.update import clipping, kernels
from autodist_ray.runtime.update.controls import Controls
from autodist_ray.runtime.update.shard_optimizer import ShardOptimizer


def with_means(
    optimizer: keras.Optimizer,
    info: OptimizerInfo,
    means: Gradients,
    variables: Sequence[AnyVariable],
    proceed: Callable[[Sequence[tf.Tensor]], object],
    lazy: Collection[int] = (),
    keeps_repeats: Collection[int] = (),
) -> None:
    """Call `proceed` so that `Rows` count as the dense tensors that they stand for.

    `lazy` has the `id`s of the `tf.Variable`s for which they do not: the other rows of those stay as they are.
    The optimizer gets the `Rows` of those in `keeps_repeats` as they are, to make of repeated rows what Keras does.
    """
    ids, given = {}, []
    for mean, variable in zip(means, variables):
        by_rows = id(raw(variable)) in lazy or info.updates_rows
        if isinstance(mean, Rows) and id(raw(variable)) in keeps_repeats:
            mean = mean.as_slices(variable.shape)
        elif isinstance(mean, Rows) and by_rows and sum(v is variable for v in variables) == 1:
            # Scaling, clipping and the finite check give the same on the rows alone.
            ids[id(raw(variable))], mean = mean.merged()
        elif isinstance(mean, Rows):
            mean = mean.dense(variable.shape[0])
        given.append(mean)
    is_sped_up = info.updates_rows or keras_internals.is_stock(inner(optimizer))
    with kernels.sped_up(inner(optimizer), ids, lazy, info.updates_rows) if is_sped_up else contextlib.nullcontext():
        proceed(given)


def as_alone(call: CallPlan, part: GradientShard, mean: Gradient) -> Gradient:
    """A gradient that has arrived, as the optimizer would get it in one process."""
    if isinstance(mean, Rows) and part.keys_a_row > 1:
        return mean.summed_by_key(part.keys_a_row)
    if part.index not in call.summed_in:
        return mean
    # A sum that one process would have made at half width overflows as it would there, for a loss scale to see.
    return tf.cast(tf.cast(mean, call.summed_in[part.index]), values_of(mean).dtype)


class ShardUpdate:
    """Traces one optimizer call on the shards that are held in one place. `means` come in the order of `parts`."""

    def __init__(self, call: CallPlan, parts: Sequence[GradientShard], copy: ShardOptimizer) -> None:
        self.clipping = clipping.for_call(call)
        self._call, self._parts, self._copy = call, parts, copy

    def statistics(
        self, means: Sequence[Gradient], controls: Controls, counts: Callable[[GradientShard], bool] = lambda part: True
    ) -> tf.Tensor:
        """This holder's term of `Clipping.pool`."""
        totals = [tf.constant(0.0, tf.float64)] * (len(self._call.info.positions) + 1)
        optimizer = self._copy.optimizer
        steps = optimizer.gradient_accumulation_steps
        for part, mean in zip(self._parts, self._unscaled(means, controls)):
            if not counts(part):
                continue
            if part.position in self._call.keeps_repeats:
                mean = values_of(mean)
            elif isinstance(mean, Rows):
                mean = mean.dense(part.shard.shape[0]) if steps else mean.merged().values
            totals[-1] += tf.cast(~tf.reduce_all(tf.math.is_finite(mean)), tf.float64)
            if steps:
                mean = (mean + self._copy.accumulator(part.shard)) / steps
            totals[part.index] += tf.cast(tf.reduce_sum(tf.square(mean)), tf.float64)
        return tf.stack(totals)

    def apply(self, means: Sequence[Gradient], controls: Controls, totals: tf.Tensor | None) -> None:
        copy, optimizer = self._copy, self._copy.optimizer
        variables = [copy.spare, *(copy.variables[part.shard] for part in self._parts)]
        lazy = {key for key, (position, _) in copy.places.items() if position in self._call.optimizer.lazy}
        keeps_repeats = {key for key, (position, _) in copy.places.items() if position in self._call.keeps_repeats}
        clip = self.clipping.at_holder(self._parts, totals)
        clip_all = (lambda gradients: [gradients[0], *clip(gradients[1:])]) if clip else None

        def update() -> None:
            counter = keras_internals.counter(optimizer)
            counter.assign(tf.cast(controls.iterations, counter.dtype))
            gradients = [tf.zeros((1,), copy.spare.dtype), *self._unscaled(means, controls)]
            rate, decay = tf.cast(controls.rate, copy.rate_dtype), optimizer.weight_decay
            decay = None if decay is None else controls.decays * float(decay)
            with keras_internals.driven(optimizer, rate, clip_all), keras_internals.replaced(
                optimizer, "weight_decay", decay
            ):
                proceed = lambda given: optimizer.apply(given, variables)
                with_means(optimizer, self._call.optimizer, gradients, variables, proceed, lazy, keeps_repeats)

        is_finite = self.clipping.is_finite(totals)
        if is_finite is None:
            update()
        else:
            tf.cond(is_finite, update, lambda: None)

    def _unscaled(self, means: Sequence[Gradient], controls: Controls) -> Sequence[Gradient]:
        means = [as_alone(self._call, part, mean) for part, mean in zip(self._parts, means)]
        if not self._copy.is_scaled:
            return means
        return [with_values(m, values_of(m) / tf.cast(controls.loss_scale, values_of(m).dtype)) for m in means]


class CompiledUpdate:
    """An owner's `ShardUpdate` for one channel, traced once. Each step is `begin`, then `finish`."""

    def __init__(self, call: CallPlan, channel: Channel, copy: ShardOptimizer) -> None:
        self._channel, self._copy, self._update = channel, copy, ShardUpdate(call, channel.parts, copy)
        self._inputs: list[tf.Tensor] = []
        specs = [Controls.spec()]
        for part in channel.parts:
            dtype = sum_dtype(numpy_dtype(part.shard.variable.dtype))
            specs += row_specs(part.shard, dtype) if part.is_rows else [tf.TensorSpec(part.shard.shape, dtype)]
        self._apply = tf_internals.compiled(self._trace_apply, [tf.TensorSpec([None], tf.float64), *specs])
        self._statistics = tf_internals.compiled(self._trace_statistics, specs) if self._update.clipping.pools else None

    def begin(self, controls: np.ndarray, means: Sequence[np.ndarray], decays: bool) -> np.ndarray | None:
        """The statistics, if `finish` needs their totals."""
        if not decays:
            controls = np.array(Controls(*controls)._replace(decays=0.0))
        self._inputs = [adopt(array) for array in (controls, *means)]
        return view(self._statistics(self._inputs)[0]) if self._statistics else None

    def finish(self, totals: np.ndarray) -> list[np.ndarray]:
        """The arrays of the reply."""
        inputs, self._inputs = self._inputs, []
        return [view(tensor) for tensor in self._apply([adopt(totals), *inputs]) or ()]

    def _trace_statistics(self, controls: tf.Tensor, *flat: tf.Tensor) -> list[tf.Tensor]:
        return [self._update.statistics(self._means(flat), Controls.unpack(controls))]

    def _trace_apply(self, totals: tf.Tensor, controls: tf.Tensor, *flat: tf.Tensor) -> list[tf.Tensor]:
        means, reply = self._means(flat), []
        self._update.apply(means, Controls.unpack(controls), totals)
        for part, mean in zip(self._channel.parts, means):
            variable = raw(self._copy.variables[part.shard])
            if part.reply is Reply.VALUES:
                reply.append(variable.value())
            elif part.reply is Reply.TOUCHED_ROWS:
                ids = tf.unique(mean.ids // part.keys_a_row).y
                reply += [ids, variable.sparse_read(ids)]
        return reply

    def _means(self, flat: Sequence[tf.Tensor]) -> list[Gradient]:
        means: list[Gradient] = []
        for part, own in zip(self._channel.parts, protocol.by_part(flat, protocol.gradient_widths(self._channel))):
            values = tf.cast(own[-1], part.shard.variable.dtype)
            means.append(Rows(own[0], values) if part.is_rows else values)
        return means
