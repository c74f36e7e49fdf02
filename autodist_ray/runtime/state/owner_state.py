"""The state of one parameter server: its shards, and the optimizer copies that update them."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import position_of
from autodist_ray.model import introspect, memory
from autodist_ray.model.arrays import view
from autodist_ray.runtime.state import bindings
from autodist_ray.runtime.state.bindings import Binding
from autodist_ray.runtime.state.changes import Changes
from autodist_ray.runtime.sync.plan import Channel, SyncPlan
from autodist_ray.runtime.update.apply import CompiledUpdate
from autodist_ray.runtime.update.shard_optimizer import ShardOptimizer
from autodist_ray.strategy.plan import Serve, Shard


class OwnerVariables:
    def __init__(self, plan: SyncPlan, host: str) -> None:
        self.plan, self.host = plan, host
        self.shards = {shard: memory.new_variable(shard) for _, shard in plan.owned_by(host)}

    def bindings(self) -> list[Binding]:
        held = self.plan.owned_by(self.host)
        return [bindings.of_model(self.plan.step, p, self.shards[shard], True, shard) for p, shard in held]


class OwnerState:
    """Make it once the variables have their first values."""

    def __init__(self, variables: OwnerVariables) -> None:
        self.host, self._variables, plan = variables.host, variables, variables.plan
        self.updates: dict[Channel, CompiledUpdate] = {}
        self._copies: dict[tuple[int, Serve], ShardOptimizer] = {}
        for call in plan.calls:
            for channel in (channel for channel in call.channels if channel.rule.owner == self.host):
                key = call.info.optimizer, channel.rule
                if key not in self._copies:
                    self._copies[key] = ShardOptimizer(plan, key[0], plan.held(*key), variables.shards)
                self.updates[channel] = CompiledUpdate(call, channel, self._copies[key])
        by_rows = lambda at: plan.step.is_table(at) and at not in plan.step.swept
        followed = {at for at, _ in plan.served if by_rows(at) and all(s.owner and not s.axis for s in plan.shards[at])}
        self.changes = Changes(each for each in self.bindings() if position_of(each.entry.key) in followed)

    def rows(self, served: int, ids: np.ndarray) -> np.ndarray:
        position, shard = self._variables.plan.served[served]
        variable = self._variables.shards[shard]
        if position in self._variables.plan.step.swept:
            whole = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
            return view(whole).take(ids, axis=0)
        return view(tf.raw_ops.ResourceGather(resource=variable.handle, indices=ids, dtype=variable.dtype))

    def values(self, shard: Shard) -> np.ndarray:
        return np.asarray(self._variables.shards[shard].numpy())

    def bindings(self) -> list[Binding]:
        found, step = self._variables.bindings(), self._variables.plan.step
        for (index, _), copy in self._copies.items():
            found += bindings.of_variables(step, index, introspect.other_state(copy.optimizer), is_source=False)
            found += bindings.of_slots(step, index, copy.optimizer, copy.places, is_source=True)
        return found
