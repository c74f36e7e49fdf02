"""Finds out what a step does by tracing it with its optimizer calls left out, and refuses what would drift."""

from __future__ import annotations

import dataclasses
from typing import Container, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.compat.keras_internals import AnyVariable, raw
from autodist_ray.compiler import activations, ir, usage, varying
from autodist_ray.compiler.trace import products
from autodist_ray.compiler.trace.tracer import ApplyCall, Tracer
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.compiler.walk import depths
from autodist_ray.data.batch import rows_of_types
from autodist_ray.errors import UnsupportedError
from autodist_ray.model import introspect, tables
from autodist_ray.model.randomness import is_seed
from autodist_ray.model.variables import ModelVariables, is_state
from autodist_ray.protocol.step_info import CallInfo, GradientForm, StepInfo
from autodist_ray.runtime.analysis.dry_step import DryStep, DrySteps, ReplicaModels


class StepAnalysis:
    """The findings for one replica. Tracing may build the model, so its variables are listed afterwards.

    Where another replica has been sent the same steps, its findings are given as `like`, and spare this one the
    tracing.
    """

    def __init__(self, replica: ReplicaModels, tracer: Tracer, steps: DrySteps, like: StepInfo | None = None) -> None:
        self.tracer, self._size = tracer, replica.size
        self.training, self.validation = steps
        self.steps = [step for step in (self.training, self.validation) if step]
        self.model = ModelVariables(replica.models)
        self.optimizers: list[keras.Optimizer] = []
        self.variables_of: list[dict[int, AnyVariable]] = []
        """For each optimizer, its variables as it knows them, by position."""
        if like is None:
            self._calls = tuple(self._call_with_costs(*each) for each in enumerate(self.training.traced.calls))
        else:
            self._calls = like.calls
            for call in self.training.whole.step.calls:
                self._note_call(call.optimizer, call.variables)
        self.trained = {member.position for member in self.model.members if member.trainable}
        self.trained.update(position for variables in self.variables_of for position in variables)
        for step in self.steps:
            self.check_writes(step, step.whole)
        self.changed = self._changed()
        """Every variable that the steps write, but for trained ones and optimizers', in the order of first use."""
        outside = (variable for variable in self.changed if self.model.find(variable) is None)
        self.outside = {f"step/{number}": variable for number, variable in enumerate(outside)}
        """Those of them that are no part of the model, such as metrics, by their key in the state."""
        self.info = like or self._info()
        for position in (position for optimizer in self.info.optimizers for position in optimizer.lazy):
            if GradientForm.DENSE in self.info.forms.get(position, ()):
                raise UnsupportedError(
                    f"{self.model.members[position].name} has sparse_updates=True, but gets a gradient for every row, "
                    "as from a regularizer, or from using the whole table."
                )

    def metrics_of(self, whole: WholeStep) -> dict[str, keras.Metric]:
        """The Keras metrics that a step updates."""
        returned = whole.outputs.metrics
        found = [metric for metric in self.model.metrics if all(metric is not m for m in returned.values())]
        updated = [m for m in found if any(id(raw(variable)) in whole.writes for variable in m.variables)]
        return {**{metric.name: metric for metric in updated}, **returned}

    def in_step(self, whole: WholeStep) -> set[int]:
        """The `id`s of the variables that a step writes with the same values on every replica, whatever their rows."""
        alike = {id(member.variable) for member in self.model.members if not is_seed(member.variable)}
        holders = (*self.optimizers, *self.metrics_of(whole).values())
        alike.update(id(raw(variable)) for holder in holders for variable in holder.variables)
        return whole.writes.keys() - varying.varying_variables(whole.step, lambda variable: id(variable) in alike)

    def written_alike(self, step: DryStep) -> list[tf.Variable]:
        """The model's variables that every replica computes for itself, such as a slow copy of the weights."""
        positions = self.info.assigned
        if step.is_own and self.info.moving:
            positions |= self.info.moving & self.positions(self.in_step(step.whole))
        return [self.model.members[position].variable for position in sorted(positions)]

    def why_unmergeable(self, step: DryStep) -> str | None:
        """For a step of the user's own, if the replicas' copies of a metric cannot be made one."""
        metrics, updates = self.metrics_of(step.whole).values(), usage.updates(step.whole.step)
        for metric in (leaf for each in metrics for leaf in keras_internals.leaves_of(each)):
            for variable in keras_internals.own_variables(metric):
                key = id(raw(variable))
                if updates.get(key) is usage.Update.OTHER and key not in self.in_step(step.whole):
                    return (
                        f"The metric {metric.name} cannot be merged over replicas: its variable {variable.name} is not "
                        "only added to, or kept as a maximum or a minimum. Use autodist_ray.all_gather on its inputs."
                    )
        return None

    def _info(self) -> StepInfo:
        optimizers, training = [], self.training
        used = {id(variable) for step in self.steps for variable in step.variables}
        for optimizer, variables in zip(self.optimizers, self.variables_of):
            sets_rate = id(raw(keras_internals.rate_variable(optimizer))) in training.whole.writes
            place = next((i for i, held in enumerate(self.model.optimizers) if held is optimizer), None)
            state = [
                *(slot for _, _, slot in introspect.slot_state(optimizer)),
                *introspect.other_state(optimizer).values(),
            ]
            own = introspect.describe(optimizer, variables, sets_rate, place)
            own = dataclasses.replace(own, lazy=introspect.lazy_among(optimizer, self.model.sharded, variables))
            optimizers.append(dataclasses.replace(own, step_reads_state=not used.isdisjoint(map(id, state))))
        written = self.positions(training.whole.writes)
        by_key = {**{f"model/{m.position}": m.variable for m in self.model.members}, **self.outside}
        info = StepInfo(
            variables=tuple(member.entry for member in self.model.members),
            calls=self._calls,
            optimizers=tuple(optimizers),
            read_whole=self.positions({key for step in self.steps for key in usage.read_whole(step.whole.step)}),
            moving=written - self.trained,
            row_states=self._row_states() - self.trained,
            assigned=self.positions({key for step in self.steps for key in step.whole.writes}) & self.trained,
            crosses_replicas=training.whole.has_collectives,
            open_shapes=frozenset(key for key, each in by_key.items() if not each.shape.is_fully_defined()),
            sharded=frozenset(self.model.sharded),
            first_rows={
                at: each.first_rows for at, each in self.model.sharded.items() if tables.is_unallocated(raw(each))
            },
        )
        kept = set(map(id, self.kept_by_validation(info.row_states)))
        info = dataclasses.replace(info, validation_writes=self.positions(kept) if kept else None)
        if training.is_global:
            own_state = info.row_states | self.positions(set(map(id, training.whole.local_state)))
            info = dataclasses.replace(info, is_global=True, own_state=own_state, exchanges=training.exchanges)
        activation_bytes = activations.peak_bytes(training.propagation, training.split.lengths)
        return dataclasses.replace(info, unshardable=self._unshardable(info), activation_bytes=activation_bytes)

    def _unshardable(self, info: StepInfo) -> frozenset[int]:
        ids = {key for step in self.steps for key in usage.out_of_reach(step.whole.step)}
        # What a replica's own step writes may differ between replicas, and what a validation writes is undone.
        ids.update(
            key for step in self.steps if step is self.validation or not step.is_global for key in step.whole.writes
        )
        at_home = [each for each in info.optimizers if each.stays_home or each.step_reads_state]
        others = [
            m.position
            for m in self.model.members
            if not (m.variable.dtype.is_floating and m.variable.shape.is_fully_defined())
        ]
        return self.positions(ids).union(info.own_state, others, *(each.positions for each in at_home))

    def kept_by_validation(self, row_states: frozenset[int]) -> list[tf.Variable]:
        """What a validation inside a fit leaves changed, as Keras's does. Its metrics are not among that."""
        kept = [self.model.members[position].variable for position in sorted(row_states)]
        if self.validation and self.validation.is_global:
            others = set(map(id, [*kept, *self.model.metric_variables()]))
            kept += [variable for variable in self.validation.whole.written if id(variable) not in others]
        return kept

    def _row_states(self) -> frozenset[int]:
        training = self.training
        if training.is_global:
            return self.positions(set(map(id, training.whole.row_state)))
        rows = rows_of_types(training.first_types)
        return self.positions(varying.row_states(training.whole.step, rows))

    def _changed(self) -> list[tf.Variable]:
        written = {key for step in self.steps for key in step.whole.writes}
        written -= {id(raw(variable)) for optimizer in self.optimizers for variable in optimizer.variables}
        written -= {id(self.model.members[position].variable) for position in self.trained}
        used = {id(v): v for step in self.steps for v in step.variables}
        return [variable for key, variable in used.items() if key in written and is_state(variable)]

    def _call_with_costs(self, number: int, call: ApplyCall) -> CallInfo:
        rows = rows_of_types(self.training.first_types) or 1
        return dataclasses.replace(
            CallInfo(*self._note_call(call.optimizer, call.variables), call.forms, call.is_nested),
            summed_in=self.training.summed_in(number),
            keys_a_row=dict(self.training.whole.step.calls[number].keys_a_row),
            depths=depths([getattr(gradient, "values", gradient) for gradient in call.gradients]),
            factor_rows=tuple(
                products.rows_of(g, tuple(v.shape), rows) for g, v in zip(call.gradients, call.variables)
            ),
        )

    def _note_call(self, optimizer: keras.Optimizer, variables: Sequence[AnyVariable]) -> tuple[int, tuple[int, ...]]:
        """Returns the optimizer's index, and the variables' positions."""
        # An optimizer made inside the step is a new object in each trace, around the same attributes.
        index = next((i for i, o in enumerate(self.optimizers) if vars(o) is vars(optimizer)), None)
        if index is None:
            index = len(self.optimizers)
            self.optimizers.append(optimizer)
            found = [(self.model.find(variable), variable) for variable in keras_internals.built_on(optimizer)]
            self.variables_of.append({member.position: variable for member, variable in found if member})
        positions = tuple(map(self._position, variables))
        for position, variable in zip(positions, variables):
            self.variables_of[index].setdefault(position, variable)
        return index, positions

    def _position(self, variable: AnyVariable) -> int:
        member = self.model.find(variable)
        if member is None:
            raise UnsupportedError(
                f"The step trains the variable {getattr(variable, 'name', variable)}, which is not part of what "
                "model_creator returned. Create it there, as an attribute of the model or an item of the tuple."
            )
        return member.position

    def positions(self, ids: Container[int]) -> frozenset[int]:
        """Of the model's variables with those `id`s."""
        return frozenset(member.position for member in self.model.members if id(member.variable) in ids)

    def check_writes(self, step: DryStep, whole: WholeStep) -> None:
        """Refuses a trace of that step which would let the replicas drift apart."""
        if sum(node.op == ir.APPLY for node in whole.step.graph.walk()) < len(whole.step.calls):
            raise UnsupportedError(
                "The step calls an optimizer in a function of a tf.data pipeline, where no strategy can apply to it. "
                "Call it in the body of a loop over the dataset."
            )
        # A table that stays on the driver may change.
        if self._size > 1 and whole.ops and (op := usage.table_write(whole.step)):
            raise UnsupportedError(
                f"The step changes a lookup table ({op}), so each replica would have its own. Fill it in model_creator."
            )
        if step.is_global:
            return
        names = {id(m.variable): m.name for m in self.model.members if m.position in self.trained}
        for variable in whole.step.variables.values():
            if variable.trainable and variable.dtype.is_floating and not self.model.find(variable):
                names[id(variable)] = variable.name
        written, is_training = [key for key in whole.writes if key in names], step is self.training
        allowed = self.in_step(whole) if written and is_training else set()
        for key in written:
            if key not in allowed:
                why = "with a value that depends on the data or on a random draw" if is_training else "while validating"
                raise UnsupportedError(
                    f"The step changes the trainable variable {names[key]} directly ({whole.writes[key]}, from "
                    f"assign, assign_add, assign_sub, a scatter, or a tf_keras or tf.compat.v1 optimizer) {why}, so "
                    "replicas would drift apart. Update it with a Keras optimizer, pass the value through "
                    "autodist_ray.all_reduce, or make it trainable=False."
                )
