"""What one replica holds under a plan: its variables, its optimizers, and their place in the state."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from autodist_ray.checkpoint.state import Block, replica_key
from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.model import randomness
from autodist_ray.engine.builtin.model.variables import entry_of
from autodist_ray.engine.builtin.plan import SyncPlan
from autodist_ray.engine.builtin.state import bindings
from autodist_ray.engine.builtin.state.bindings import Binding
from autodist_ray.engine.builtin.sync import gradients as gradient_shards
from autodist_ray.engine.builtin.trace.analysis import StepAnalysis
from autodist_ray.engine.builtin.update import introspect
from autodist_ray.engine.builtin.update.shard_optimizer import ShardOptimizer
from autodist_ray.strategy.plan import Reduce, Shard


class ReplicaState:
    """Set up in steps, between which the values of rank 0 are copied to everyone."""

    def __init__(self, probe: StepAnalysis, routes: SyncPlan, rank: int) -> None:
        self._probe, self._routes, self._blueprint, self._rank = probe, routes, routes.step_info, rank
        self._members = probe.inventory.members
        self._was_built = [optimizer.built for optimizer in probe.optimizers]
        self._places = {id(member.variable): (member.position, None) for member in self._members}
        self.updaters: dict[int, ShardOptimizer] = {}
        self.parts = {
            shard: gradient_shards.new_holding(shard) if shard.runs else self.variable_at(position)
            for position, every in routes.shards.items()
            for shard in every
            if isinstance(shard.rule, Reduce)
        }
        """The variable behind each all-reduced shard."""
        for variable in probe.changed:
            if randomness.is_seed(variable) and self.position_of(variable) is None:
                variable.assign(randomness.for_rank(variable.numpy(), rank))
        if rank:
            self._release_tables()

    def variable_at(self, position: int) -> Any:
        return self._members[position].variable

    def position_of(self, variable: Any) -> int | None:
        member = self._probe.inventory.find(variable)
        return None if member is None else member.position

    def first_weights(self) -> list[Binding]:
        return [bindings.of_model(self._blueprint, m.position, m.variable, True) for m in self._members]

    def build_optimizers(self) -> None:
        self._release_tables()
        for index, optimizer in enumerate(self._probe.optimizers):
            recipe = self._blueprint.recipes[index]
            is_direct = next(route.is_direct for route in self._routes.routes if route.site.optimizer == index)
            variables = list(self._probe.variables_of[index].values())
            if not is_direct:
                dtype = self._blueprint.variables[recipe.positions[0]].dtype
                self.updaters[index] = ShardOptimizer(recipe, self._routes.held(index, None), self.parts, dtype)
                # The user's optimizer then only steers, and needs no state for the variables.
                variables = [keras_internals.stand_in((1,), dtype, "spare", "spare")]
            if not optimizer.built:
                optimizer.build(variables)
                optimizer.built = True

    def first_optimizer_state(self) -> list[Binding]:
        """An optimizer that came built may have been loaded from a file."""
        found = []
        for index, optimizer in enumerate(self._probe.optimizers):
            state = {**introspect.control_state(optimizer), **introspect.other_state(optimizer)}
            found += bindings.of_variables(self._blueprint, index, state, True)
            if self._was_built[index]:
                found += bindings.of_slots(self._blueprint, index, optimizer, self._places, True)
        return found

    def release_unused_state(self) -> None:
        for index in self.updaters:
            for _, _, slot in introspect.slot_state(self._probe.optimizers[index]):
                gradient_shards.release(slot)

    def model_cells(self) -> list[Binding]:
        found, leads = [], self._rank == 0
        for member in self._members:
            position, every = member.position, self._routes.shards[member.position]
            moves = position in self._blueprint.moving
            if position not in self._routes.remote:
                is_source = leads and not moves and self.parts.get(every[0]) is member.variable
                found.append(bindings.of_model(self._blueprint, position, member.variable, is_source))
                if randomness.is_seed(member.variable) and moves:
                    found[-1].adapt = functools.partial(randomness.for_rank, rank=self._rank)
            if moves:
                found.append(self.own_cell(member.entry.key, member.variable, member.name))
            for shard in (shard for shard in every if shard.runs and shard in self.parts):
                found.append(bindings.of_model(self._blueprint, position, self.parts[shard], leads, shard))
        outside = [variable for variable in self._probe.changed if self.position_of(variable) is None]
        return found + [self.own_cell(f"step/{i}", variable, variable.name) for i, variable in enumerate(outside)]

    def optimizer_cells(self) -> list[Binding]:
        found, step_info, leads = [], self._blueprint, self._rank == 0
        for index, optimizer in enumerate(self._probe.optimizers):
            updater = self.updaters.get(index)
            working = updater.optimizer if updater else optimizer
            state = {**introspect.control_state(optimizer), **introspect.other_state(working)}
            found += bindings.of_variables(step_info, index, state, leads)
            places = {id(self.parts[s]): (p, s) for p, s in updater.held} if updater else self._places
            found += bindings.of_slots(step_info, index, working, places, leads)
        return found

    def own_cell(self, key: str, variable: Any, name: str) -> Binding:
        return Binding(entry_of(replica_key(self._rank, key), variable, name), variable, True)

    def refresh(self, position: int, shard: Shard, values: np.ndarray) -> None:
        """Write an owner's values into this replica's copy."""
        variable = self.variable_at(position)
        if shard.runs:
            whole = variable.numpy()
            whole[(slice(None),) * shard.axis + (shard.indices,)] = values
            values = whole
        bindings.of_model(self._blueprint, position, variable, False).write(Block("", 0, values))

    def _release_tables(self) -> None:
        for position in self._routes.remote:
            gradient_shards.release(self.variable_at(position))
