"""A copy of the user's optimizer, built on the shards that are held in one place."""

from __future__ import annotations

import pickle
from typing import Mapping, Sequence

import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.model import memory
from autodist_ray.model.introspect import Portable
from autodist_ray.runtime.sync.plan import SyncPlan
from autodist_ray.strategy.plan import Shard


class ShardOptimizer:
    """Make it only once `values` are final: some optimizers start their state from them.

    `held` has the position and the shard of each variable that it updates, as `SyncPlan.held` gives them.
    """

    def __init__(
        self, plan: SyncPlan, index: int, held: Sequence[tuple[int, Shard]], values: Mapping[Shard, tf.Variable]
    ) -> None:
        info = plan.step.optimizers[index]
        portable: Portable = pickle.loads(info.pickled)
        self.rate_dtype = portable.rate_dtype
        self.is_scaled = info.scales_dynamically or portable.settings.get("loss_scale_factor") is not None
        self.places = {id(values[shard]): (position, shard) for position, shard in held}
        self.variables, undecayed = {}, []
        for position, shard in held:
            name, path, constraint, is_decayed = portable.variables[position]
            self.variables[shard] = keras_internals.adopt(values[shard], name, path, constraint)
            if not is_decayed:
                undecayed.append(self.variables[shard])
        # Keras refuses a call with no gradient, but counters and averages must move at every call.
        self.spare = keras_internals.stand_in((1,), plan.step.variables[info.positions[0]].dtype, "spare")
        settings = {**portable.settings, "loss_scale_factor": None}
        variables = [self.spare, *self.variables.values()]
        with memory.making_state():
            self.optimizer = keras_internals.clone(portable.kind, settings, variables, undecayed)

    def accumulator(self, shard: Shard) -> tf.Variable:
        """Under `gradient_accumulation_steps`."""
        return keras_internals.raw(keras_internals.accumulator(self.optimizer, self.variables[shard]))
