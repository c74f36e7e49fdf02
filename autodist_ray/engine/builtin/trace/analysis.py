"""Finds out what a step does by tracing it with its optimizer calls left out, and refuses what would drift."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import keras
import tensorflow as tf

from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.compat.keras_internals import raw
from autodist_ray.engine.builtin.model.variables import ModelVariables, is_state
from autodist_ray.engine.builtin.trace import graph_scan
from autodist_ray.engine.builtin.trace.step_info import DENSE, NONE, ROWS, CallInfo, StepInfo
from autodist_ray.engine.builtin.trace.tracer import Call, Traced, Tracer
from autodist_ray.engine.builtin.update import introspect
from autodist_ray.errors import UnsupportedError


def dry_trace(tracer: Tracer, step: Callable[..., Any], types: Sequence[Any]) -> Traced:
    return tracer.trace(step, types, lambda index, call: keras_internals.show_loss_scale(call.optimizer))


class StepAnalysis:
    """The findings for one replica. Make it after the traces, which may have built the model."""

    def __init__(self, models: Sequence[Any], training: Traced, validation: Traced | None, size: int) -> None:
        self.inventory = ModelVariables(models)
        self.optimizers: list[Any] = []
        self.variables_of: list[dict[int, Any]] = []
        """For each optimizer, its variables as it knows them, by position."""
        self.sites = tuple(map(self._site, training.calls))
        self._trained = {member.position for member in self.inventory.members if member.trainable}
        self._trained.update(position for variables in self.variables_of for position in variables)
        self._usage = self._checked_usage(training)
        self.metrics = self._metrics(training, self._usage)
        self.read_whole = self._positions(self._usage.read_whole)
        self.validation_metrics: dict[str, Any] = {}
        written = dict(self._usage.written)
        if validation is not None:
            if validation.calls:
                raise UnsupportedError("The validation step calls an optimizer; it must leave the weights alone.")
            usage = self._checked_usage(validation)
            self.read_whole |= self._positions(usage.read_whole)
            self.validation_metrics = self._metrics(validation, usage)
            written.update(usage.written)
        used = [v for traced in (training, validation) if traced for v in traced.concrete.graph.variables]
        steering = {id(raw(v)) for optimizer in self.optimizers for v in optimizer.variables}
        changed = {id(v): v for v in used if id(v) in written and id(v) not in steering and is_state(v)}
        self.changed = sorted(changed.values(), key=lambda variable: self._first_use(variable, training, validation))
        """Every variable that the steps write for this replica alone."""
        for layer in self.inventory.layers if size > 1 else ():
            if isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized:
                raise UnsupportedError(
                    f"The layer {layer.name} is a BatchNormalization with synchronized=True, which only "
                    "tf.distribute honours. Drop that argument: moving statistics are averaged over replicas."
                )

    def step_info(self) -> StepInfo:
        recipes = []
        for optimizer, variables in zip(self.optimizers, self.variables_of):
            sets_rate = id(raw(keras_internals.rate_variable(optimizer))) in self._usage.written
            place = next((i for i, held in enumerate(self.inventory.optimizers) if held is optimizer), None)
            recipes.append(introspect.describe(optimizer, variables, sets_rate, place))
        entries = tuple(member.entry for member in self.inventory.members)
        moving = self._positions(self._usage.written)
        return StepInfo(entries, self.sites, tuple(recipes), self.read_whole, moving)

    def is_trained(self, position: int) -> bool:
        return position in self._trained

    def check_again(self, traced: Traced, is_training: bool, remote: frozenset[int]) -> None:
        """Python code may take another path for a batch of another shape."""
        sites = tuple(map(self._site, traced.calls))
        read_whole = self._positions(self._checked_usage(traced).read_whole)
        if sites != (self.sites if is_training else ()) or read_whole & remote:
            raise UnsupportedError(
                "For a batch of another shape, the step calls its optimizers or reads a sharded table differently. "
                "It must do the same for every batch."
            )

    def _site(self, call: Call) -> CallInfo:
        # An optimizer made inside the step is a new object in each trace, around the same attributes.
        index = next((i for i, o in enumerate(self.optimizers) if vars(o) is vars(call.optimizer)), None)
        if index is None:
            index = len(self.optimizers)
            self.optimizers.append(call.optimizer)
            built_on = keras_internals.built_on(call.optimizer)
            found = [(self.inventory.find(variable), variable) for variable in built_on]
            self.variables_of.append({member.position: variable for member, variable in found if member})
        positions = tuple(map(self._position, call.variables))
        for position, variable in zip(positions, call.variables):
            self.variables_of[index].setdefault(position, variable)
        kinds = (NONE if g is None else ROWS if isinstance(g, tf.IndexedSlices) else DENSE for g in call.gradients)
        return CallInfo(index, positions, tuple(kinds), call.is_nested)

    def _position(self, variable: Any) -> int:
        member = self.inventory.find(variable)
        if member is None:
            raise UnsupportedError(
                f"The step trains the variable {getattr(variable, 'name', variable)}, which is not part of what "
                "model_creator returned. Create it there, as an attribute of the model or an item of the tuple."
            )
        return member.position

    def _positions(self, ids: Any) -> frozenset[int]:
        return frozenset(member.position for member in self.inventory.members if id(member.variable) in ids)

    def _checked_usage(self, traced: Traced) -> graph_scan.Usage:
        usage = graph_scan.scan(traced.concrete, traced.lookups)
        names = {id(m.variable): m.name for m in self.inventory.members if m.position in self._trained}
        for variable in traced.concrete.graph.variables:
            if variable.trainable and variable.dtype.is_floating and not self.inventory.find(variable):
                names[id(variable)] = variable.name
        for key, op in usage.written.items():
            if key in names:
                raise UnsupportedError(
                    f"The step changes the trainable variable {names[key]} directly ({op}, from assign, assign_add, "
                    "assign_sub, a scatter, or a tf_keras or tf.compat.v1 optimizer), so replicas would drift apart. "
                    "Update it with apply_gradients or apply of a Keras optimizer, or make it trainable=False."
                )
        return usage

    def _metrics(self, traced: Traced, usage: graph_scan.Usage) -> dict[str, Any]:
        """The Keras metrics that a step updates."""
        returned = traced.results.metrics
        found = [metric for metric in self.inventory.metrics if all(metric is not m for m in returned.values())]
        updated = [m for m in found if any(id(raw(variable)) in usage.written for variable in m.variables)]
        return {**{metric.name: metric for metric in updated}, **returned}

    @staticmethod
    def _first_use(variable: Any, *traces: Traced | None) -> int:
        handles = [outer for traced in traces if traced for outer, _ in traced.concrete.graph.captures]
        return next(index for index, handle in enumerate(handles) if handle is variable.handle)
