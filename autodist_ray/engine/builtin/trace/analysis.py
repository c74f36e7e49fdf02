"""Finds out what a step does by tracing it with its optimizer calls left out, and refuses what would drift."""

from __future__ import annotations

import pickle
from typing import Container, Sequence

import keras
import tensorflow as tf

from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.compat.keras_internals import AnyVariable, raw
from autodist_ray.engine.builtin.data.sources import Types
from autodist_ray.engine.builtin.model.user_code import Step, UserCode
from autodist_ray.engine.builtin.model.variables import ModelVariables, is_state
from autodist_ray.engine.builtin.trace import graph_scan
from autodist_ray.engine.builtin.trace.step_info import CallInfo, StepInfo
from autodist_ray.engine.builtin.trace.tracer import Call, Traced, Tracer
from autodist_ray.engine.builtin.update import introspect
from autodist_ray.errors import UnsupportedError


def dry_trace(tracer: Tracer, step: Step, types: Types) -> Traced:
    return tracer.trace(step, types, lambda index, call: keras_internals.show_loss_scale(call.optimizer))


class DryStep:
    """The training or the validation step, traced for its first batch."""

    def __init__(self, tracer: Tracer, step: Step, pickled_types: bytes) -> None:
        self.step = step
        self.types: Types = pickle.loads(pickled_types)
        self.traced = dry_trace(tracer, step, self.types)
        self.usage = graph_scan.scan(self.traced.concrete, self.traced.lookups)


class StepAnalysis:
    """The findings for one replica. Tracing may build the model, so its variables are listed afterwards."""

    def __init__(self, code: UserCode, tracer: Tracer, training_types: bytes, validation_types: bytes | None) -> None:
        self.tracer = tracer
        self.training = DryStep(tracer, code.train_step, training_types)
        self.validation = None
        if validation_types and code.validation_step:
            self.validation = DryStep(tracer, code.validation_step, validation_types)
            if self.validation.traced.calls:
                raise UnsupportedError("The validation step calls an optimizer; it must leave the weights alone.")
        steps = [step for step in (self.training, self.validation) if step]
        self.model = ModelVariables(code.models)
        self.optimizers: list[keras.Optimizer] = []
        self.variables_of: list[dict[int, AnyVariable]] = []
        """For each optimizer, its variables as it knows them, by position."""
        self._calls = tuple(map(self._call_info, self.training.traced.calls))
        self.trained = {member.position for member in self.model.members if member.trainable}
        self.trained.update(position for variables in self.variables_of for position in variables)
        for step in steps:
            self._check_writes(step.traced, step.usage)
        self.changed = self._changed(steps)
        """Every variable that the steps write for this replica alone, in the order of first use."""
        self.info = self._info(steps)
        for layer in self.model.layers:
            if code.size > 1 and isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized:
                raise UnsupportedError(
                    f"The layer {layer.name} is a BatchNormalization with synchronized=True, which only "
                    "tf.distribute honours. Drop that argument: moving statistics are averaged over replicas."
                )

    def metrics_of(self, step: DryStep) -> dict[str, keras.Metric]:
        """The Keras metrics that a step updates."""
        returned = step.traced.outputs.metrics
        found = [metric for metric in self.model.metrics if all(metric is not m for m in returned.values())]
        updated = [m for m in found if any(id(raw(variable)) in step.usage.written for variable in m.variables)]
        return {**{metric.name: metric for metric in updated}, **returned}

    def check_again(self, step: DryStep, types: Types, remote: frozenset[int]) -> None:
        """Python code may take another path for a batch of another shape."""
        traced = dry_trace(self.tracer, step.step, types)
        calls, usage = tuple(map(self._call_info, traced.calls)), graph_scan.scan(traced.concrete, traced.lookups)
        self._check_writes(traced, usage)
        if calls != (self._calls if step is self.training else ()) or self._positions(usage.read_whole) & remote:
            raise UnsupportedError(
                "For a batch of another shape, the step calls its optimizers or reads a sharded table differently. "
                "It must do the same for every batch."
            )

    def _info(self, steps: Sequence[DryStep]) -> StepInfo:
        optimizers, written = [], self.training.usage.written
        for optimizer, variables in zip(self.optimizers, self.variables_of):
            sets_rate = id(raw(keras_internals.rate_variable(optimizer))) in written
            place = next((i for i, held in enumerate(self.model.optimizers) if held is optimizer), None)
            optimizers.append(introspect.describe(optimizer, variables, sets_rate, place))
        entries = tuple(member.entry for member in self.model.members)
        read_whole = self._positions({key for step in steps for key in step.usage.read_whole})
        return StepInfo(entries, self._calls, tuple(optimizers), read_whole, self._positions(written))

    def _changed(self, steps: Sequence[DryStep]) -> list[tf.Variable]:
        written = {key for step in steps for key in step.usage.written}
        steering = {id(raw(variable)) for optimizer in self.optimizers for variable in optimizer.variables}
        used = {id(v): v for step in steps for v in graph_scan.variables_in_order(step.traced.concrete)}
        return [variable for key, variable in used.items() if key in written - steering and is_state(variable)]

    def _call_info(self, call: Call) -> CallInfo:
        # An optimizer made inside the step is a new object in each trace, around the same attributes.
        index = next((i for i, o in enumerate(self.optimizers) if vars(o) is vars(call.optimizer)), None)
        if index is None:
            index = len(self.optimizers)
            self.optimizers.append(call.optimizer)
            found = [(self.model.find(variable), variable) for variable in keras_internals.built_on(call.optimizer)]
            self.variables_of.append({member.position: variable for member, variable in found if member})
        positions = tuple(map(self._position, call.variables))
        for position, variable in zip(positions, call.variables):
            self.variables_of[index].setdefault(position, variable)
        return CallInfo(index, positions, call.forms, call.is_nested)

    def _position(self, variable: AnyVariable) -> int:
        member = self.model.find(variable)
        if member is None:
            raise UnsupportedError(
                f"The step trains the variable {getattr(variable, 'name', variable)}, which is not part of what "
                "model_creator returned. Create it there, as an attribute of the model or an item of the tuple."
            )
        return member.position

    def _positions(self, ids: Container[int]) -> frozenset[int]:
        return frozenset(member.position for member in self.model.members if id(member.variable) in ids)

    def _check_writes(self, traced: Traced, usage: graph_scan.Usage) -> None:
        names = {id(m.variable): m.name for m in self.model.members if m.position in self.trained}
        for variable in traced.concrete.graph.variables:
            if variable.trainable and variable.dtype.is_floating and not self.model.find(variable):
                names[id(variable)] = variable.name
        for key, op in usage.written.items():
            if key in names:
                raise UnsupportedError(
                    f"The step changes the trainable variable {names[key]} directly ({op}, from assign, assign_add, "
                    "assign_sub, a scatter, or a tf_keras or tf.compat.v1 optimizer), so replicas would drift apart. "
                    "Update it with apply_gradients or apply of a Keras optimizer, or make it trainable=False."
                )
