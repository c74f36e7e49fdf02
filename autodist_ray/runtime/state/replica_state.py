"""The state of one replica under a plan: its variables, its optimizers, and their checkpoint keys."""

from __future__ import annotations

import functools
from collections import defaultdict

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import Block, replica_key
from autodist_ray.comm.collectives import Collectives
from autodist_ray.compat import keras_internals
from autodist_ray.compiler import draws
from autodist_ray.compiler.sharding.ops import Cut, Stored
from autodist_ray.model import introspect, memory, randomness, tables
from autodist_ray.model.variables import entry_of
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.state import bindings
from autodist_ray.runtime.state.bindings import Binding
from autodist_ray.runtime.sync import gradients
from autodist_ray.runtime.sync.exchange import ByShard
from autodist_ray.runtime.sync.plan import CallPlan, SyncPlan
from autodist_ray.runtime.update.gathered import GatheredOptimizer
from autodist_ray.runtime.update.shard_optimizer import ShardOptimizer
from autodist_ray.strategy.plan import Shard


class ReplicaVariables:
    """Rank 0 keeps its tables and sharded variables whole until their first values have gone to those who hold them."""

    def __init__(self, analysis: StepAnalysis, plan: SyncPlan, rank: int) -> None:
        self._members, self._plan, self._rank = analysis.model.members, plan, rank
        self._unsent = {member.position for member in self._members if tables.is_unallocated(member.variable)}
        """Their values do not come from rank 0."""
        for position in self._unsent - plan.remote - plan.sharded:
            if position in plan.step.sharded or plan.step.is_table(position):
                memory.zeros_if_unallocated(self.at(position))
        self._outside = analysis.outside
        self.shards = {
            shard: memory.new_variable(shard) if shard.runs else self.at(position)
            for position, every in enumerate(plan.shards)
            for shard in every
            if not shard.owner
        }
        """The variable behind each all-reduced shard, and behind this replica's slices."""
        self.slices = {position: memory.new_variable(plan.slice_of(position, rank)) for position in plan.split}
        self.shards.update((plan.slice_of(position, rank), variable) for position, variable in self.slices.items())
        self.stored = {id(self.at(position)): self._stored(position) for position in sorted(plan.sharded)}
        """By the `id` of each sharded variable, which holds nothing itself."""
        for variable in () if plan.is_global else filter(randomness.is_seed, self._outside.values()):
            variable.assign(randomness.for_rank(variable.numpy(), rank))
        if rank:
            self.release_unheld()

    def at(self, position: int) -> tf.Variable:
        return self._members[position].variable

    def holder_of(self, position: int) -> tf.Variable:
        """The variable that has its values here: itself, or its slice."""
        return self.slices[position] if position in self._plan.sharded else self.at(position)

    def release_unheld(self) -> None:
        for position in self._plan.remote | self._plan.sharded:
            tables.release(self.at(position))

    def take(self, call: CallPlan, replies: ByShard) -> None:
        """Trace the writing of whole variables, from the owners' replies and the shards that are updated here."""
        pieces: dict[int, dict[Shard, tf.Tensor]] = {part.position: {} for part in call.local if part.shard.runs}
        for part, values in replies.items():
            if isinstance(values, gradients.Rows):
                self.at(part.position).scatter_update(tf.IndexedSlices(values.values, values.ids))
            else:
                pieces.setdefault(part.position, {})[part.shard] = values
        for position, given in pieces.items():
            every = [(s, given[s] if s in given else self.shards[s]) for s in self._plan.shards[position]]
            self.at(position).assign(gradients.join(every))

    def refresh(self, position: int, shard: Shard, values: np.ndarray) -> None:
        """Write an owner's values into this replica's copy."""
        variable = self.at(position)
        if shard.runs:
            whole = variable.numpy()
            whole[shard.place] = values
            values = whole
        bindings.of_model(self._plan.step, position, variable, False).write(Block("", 0, values))

    def first_values(self, is_shipped: bool) -> list[Binding]:
        """If the model `is_shipped`, every replica has them already, and only other copies and shards lack them."""
        plan, step = self._plan, self._plan.step
        elsewhere = {at for at, shards in enumerate(plan.shards) if any(each.owner or each.runs for each in shards)}
        wanted = elsewhere | plan.split | plan.own_state if is_shipped else set(range(len(self._members)))
        given = [self._members[position] for position in sorted(wanted - self._unsent)]
        return [bindings.of_model(step, member.position, member.variable, True) for member in given]

    def bindings(self) -> list[Binding]:
        found, step, leads = [], self._plan.step, self._rank == 0
        for member in self._members:
            position, every = member.position, self._plan.shards[member.position]
            moves = position in self._plan.own_state
            if position not in self._plan.remote and position not in self._plan.sharded:
                is_source = leads and not moves and self.shards.get(every[0]) is member.variable
                found.append(bindings.of_model(step, position, member.variable, is_source))
                if randomness.is_seed(member.variable) and moves:
                    found[-1].adapt = functools.partial(randomness.for_rank, rank=self._rank)
            if moves:
                found.append(self.own_binding(member.entry.key, member.variable, member.name))
            if position in self.slices:
                own = self._plan.slice_of(position, self._rank)
                found.append(
                    bindings.of_model(step, position, self.slices[position], position in self._plan.sharded, own)
                )
            for shard in every:
                if shard.runs and shard in self.shards:
                    found.append(bindings.of_model(step, position, self.shards[shard], leads, shard))
        for key, variable in self._outside.items():
            found.append(self.own_binding(key, variable, variable.name))
            found[-1].adapt = draws.migrated if draws.NAME in variable.name else None
        return found

    def own_binding(self, key: str, variable: tf.Variable, name: str) -> Binding:
        return Binding(entry_of(replica_key(self._rank, key), variable, name), variable, True)

    def _stored(self, position: int) -> Stored:
        (whole,) = self._plan.shards[position]
        return Stored(self.slices[position], Cut(whole.shape, whole.axis, position), whole.moves_rows)


class ReplicaOptimizers:
    """Builds the optimizers. All replicas make it together, once the variables have their first values."""

    def __init__(
        self, analysis: StepAnalysis, plan: SyncPlan, variables: ReplicaVariables, collectives: Collectives
    ) -> None:
        rank = collectives.rank
        self._optimizers, self._step, self._leads = analysis.optimizers, plan.step, rank == 0
        self._was_built = [optimizer.built for optimizer in analysis.optimizers]
        self._places = {id(member.variable): (member.position, None) for member in analysis.model.members}
        sharded = {call.info.optimizer for call in plan.calls if not call.is_whole}
        self.copies: dict[int, ShardOptimizer] = {}
        """Of each optimizer whose calls are not whole."""
        self.gathered: dict[int, list[GatheredOptimizer]] = defaultdict(list)
        for index in sorted(sharded):
            self.copies[index] = ShardOptimizer(plan, index, plan.held(index, rank), variables.shards)
            for position in sorted(plan.gathered_for(index)):
                stored = variables.stored[id(variables.at(position))]
                self.gathered[index].append(GatheredOptimizer(plan, index, position, stored, collectives))
        self._slices = {plan.slice_of(position, rank) for position in plan.split}
        for index, optimizer in enumerate(analysis.optimizers):
            trained = list(analysis.variables_of[index].values())
            if index in sharded:
                # The user's optimizer then only steers, and needs no state for the variables.
                trained = [keras_internals.stand_in((1,), self.copies[index].spare.dtype, "spare")]
            if not optimizer.built:
                with memory.making_state():
                    optimizer.build(trained)
                optimizer.built = True
        # An optimizer that `distribute()` sent has no values for its slots yet. The driver writes that later.
        self._unsent = set()
        for index, optimizer in enumerate(analysis.optimizers):
            for _, _, slot in introspect.slot_state(optimizer):
                if tables.is_unallocated(slot):
                    self._unsent.add(id(slot))
                    if index not in sharded:
                        memory.zeros_if_unallocated(slot)

    def first_values(self) -> list[Binding]:
        """An optimizer that came built may have been loaded from a file."""
        found = []
        for index, optimizer in enumerate(self._optimizers):
            state = {**introspect.control_state(optimizer), **introspect.other_state(optimizer)}
            found += bindings.of_variables(self._step, index, state, True)
            if self._was_built[index]:
                found += bindings.of_slots(self._step, index, optimizer, self._places, True)
        return [binding for binding in found if id(binding.variable) not in self._unsent]

    def release_unused_state(self) -> None:
        for index in self.copies:
            for _, _, slot in introspect.slot_state(self._optimizers[index]):
                tables.release(slot)

    def bindings(self) -> list[Binding]:
        found = []
        for index, optimizer in enumerate(self._optimizers):
            copy = self.copies.get(index)
            working = copy.optimizer if copy else optimizer
            state = {**introspect.control_state(optimizer), **introspect.other_state(working)}
            found += bindings.of_variables(self._step, index, state, self._leads)
            found += bindings.of_slots(self._step, index, working, copy.places if copy else self._places, self._leads)
            found += [binding for each in self.gathered[index] for binding in self._of_gathered(index, each)]
        for binding in found:
            binding.is_source |= binding.shard in self._slices
        return found

    def _of_gathered(self, index: int, copy: GatheredOptimizer) -> list[Binding]:
        slots = bindings.of_slots(self._step, index, copy.optimizer, copy.places, self._leads)
        for binding in slots:
            if id(binding.variable) in copy.slices:
                binding.variable, binding.shard = copy.slices[id(binding.variable)], copy.own
            else:
                binding.by_rows = binding.is_table = False
        return [*slots, *bindings.of_variables(self._step, index, introspect.other_state(copy.optimizer), False)]
