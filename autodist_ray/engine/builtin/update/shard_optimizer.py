"""A copy of the user's optimizer that updates only the shards held in one place."""

from __future__ import annotations

import pickle
from typing import Any, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.plan import NATIVE, SHARED, CallPlan, GradientShard
from autodist_ray.engine.builtin.trace.step_info import OptimizerInfo
from autodist_ray.engine.builtin.update.introspect import Portable, Rows, apply_means
from autodist_ray.strategy.plan import Shard

# A header is a float64 vector that the replicas send with their gradients.
RATE, ITERATIONS, LOSS_SCALE, HEADER_SIZE = range(4)


class ShardOptimizer:
    def __init__(
        self, recipe: OptimizerInfo, held: Sequence[tuple[int, Shard]], holdings: Mapping[Shard, Any], dtype: str
    ):
        portable: Portable = pickle.loads(recipe.pickled)
        self.held = held
        self._rate_dtype = portable.rate_dtype
        self._variables = {
            shard: keras_internals.adopt(holdings[shard], *portable.variables[position][:3]) for position, shard in held
        }
        # Keras refuses a call with no gradient, but counters and averages must move at every call.
        self._spare = keras_internals.stand_in((1,), dtype, "spare", "spare")
        undecayed = [self._variables[shard] for position, shard in held if not portable.variables[position][3]]
        settings = {**portable.settings, "loss_scale_factor": None}
        variables = [self._spare, *self._variables.values()]
        self.optimizer = keras_internals.clone(portable.kind, settings, variables, undecayed)
        self._is_scaled = recipe.scales_dynamically or portable.settings.get("loss_scale_factor") is not None

    def statistics(self, route: CallPlan, parts: Sequence[GradientShard], header: Any, means: Sequence[Any]) -> Any:
        """For each gradient of the call, the sum of squares here as clipping sees it; then how many are not finite."""
        totals = [tf.constant(0.0, tf.float64)] * (len(route.site.positions) + 1)
        steps = self.optimizer.gradient_accumulation_steps
        for part, mean in zip(parts, self._unscaled(header, means)):
            if isinstance(mean, Rows):
                mean = mean.dense(part.shard.shape[0]) if steps else mean.merged().values
            totals[-1] += tf.cast(~tf.reduce_all(tf.math.is_finite(mean)), tf.float64)
            if steps:
                mean = (mean + keras_internals.accumulator(self.optimizer, self._variables[part.shard])) / steps
            totals[part.slot] += tf.cast(tf.reduce_sum(tf.square(mean)), tf.float64)
        return tf.stack(totals)

    def update(
        self, route: CallPlan, parts: Sequence[GradientShard], header: Any, means: Sequence[Any], verdict: Any
    ) -> None:
        """`verdict` is the result of `judge`, where the route needs one."""
        variables = [self._spare, *(self._variables[part.shard] for part in parts)]

        def clip(gradients: Sequence[Any]) -> Sequence[Any]:
            if route.clipping != SHARED:
                return gradients
            return [gradients[0], *(g * tf.cast(verdict[p.slot], g.dtype) for p, g in zip(parts, gradients[1:]))]

        def apply() -> None:
            counter = keras_internals.counter(self.optimizer)
            counter.assign(tf.cast(header[ITERATIONS], counter.dtype))
            gradients = [tf.zeros((1,), self._spare.dtype), *self._unscaled(header, means)]
            by_norm = route.recipe.clipnorm or route.recipe.global_clipnorm
            rate = tf.cast(header[RATE], self._rate_dtype)
            with keras_internals.driven(self.optimizer, rate, clip if by_norm and route.clipping != NATIVE else None):
                proceed = lambda given: self.optimizer.apply(given, variables)
                apply_means(self.optimizer, route.recipe, gradients, variables, proceed)

        if route.recipe.scales_dynamically:
            tf.cond(verdict[-1] > 0, apply, lambda: None)
        else:
            apply()

    def _unscaled(self, header: Any, means: Sequence[Any]) -> Sequence[Any]:
        def unscale(values: Any) -> Any:
            return values / tf.cast(header[LOSS_SCALE], values.dtype)

        if not self._is_scaled:
            return means
        return [Rows(m.ids, unscale(m.values)) if isinstance(m, Rows) else unscale(m) for m in means]


def judge(recipe: OptimizerInfo, totals: np.ndarray) -> np.ndarray:
    """From everyone's summed statistics: each gradient's clipping factor, then 1 if all are finite."""
    squares, limit = totals[:-1], recipe.clipnorm or recipe.global_clipnorm
    factors = np.ones_like(squares)
    if limit:
        norms = np.sqrt(squares if recipe.clipnorm else np.full_like(squares, squares.sum()))
        factors = limit / np.maximum(norms, limit)
    return np.append(factors, float(totals[-1] == 0))
