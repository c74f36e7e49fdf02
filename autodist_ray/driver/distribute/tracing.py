"""Traces a model's steps on the driver, where the user's settings, environment and Python state are."""

from __future__ import annotations

import weakref
from typing import Callable, Hashable

import keras

from autodist_ray.compat import keras_internals, watching
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep, WholeTracer
from autodist_ray.model import sending
from autodist_ray.protocol.messages import Phase
from autodist_ray.runtime.data.batch import types_of
from autodist_ray.runtime.data.sent import SentBatch
from autodist_ray.runtime.steps.shipping import is_static_table

_MAX_REMEMBERED = 1000
_draws: weakref.WeakKeyDictionary[keras.Model, Draws] = weakref.WeakKeyDictionary()


def draws_of(model: keras.Model) -> Draws:
    if model not in _draws:
        _draws[model] = Draws(None)
    return _draws[model]


class Tracing:
    """The traces that stand in for those of one of Keras's step functions. They last as long as that does."""

    def __init__(self, model: keras.Model, phase: Phase) -> None:
        self.model, self.phase = model, phase
        step = getattr(model, f"{phase.value}_step")
        self._tracer = WholeTracer(step, draws_of(model), is_static_table, _can_send)
        self._known: dict[tuple[Hashable, TraceSettings], WholeStep] = {}

    @classmethod
    def of(cls, function: Callable[..., object], model: keras.Model, phase: Phase) -> Tracing:
        if "autodist_tracing" not in vars(function):
            vars(function)["autodist_tracing"] = cls(model, phase)
        return vars(function)["autodist_tracing"]

    def numbered(self, number: int) -> WholeStep:
        return self._tracer.traces[number]

    def find(self, batch: SentBatch, settings: TraceSettings) -> WholeStep | None:
        key = batch.outline, settings
        found = self._known.get(key) or self._tracer.find(types_of((batch.load(),)), settings)
        if found:
            if len(self._known) > _MAX_REMEMBERED:
                self._known.clear()
            self._known[key] = found
        return found

    def for_batch(self, batch: SentBatch, settings: TraceSettings) -> WholeStep:
        """It builds what Keras builds when it first traces a step: layers, metrics and optimizer state."""
        found = self.find(batch, settings)
        if found:
            return found
        types = types_of((batch.load(),))
        with watching.only_values():
            whole = self._tracer.for_types(types, settings)
            unbuilt = [call for call in whole.step.calls if not call.optimizer.built]
            for call in unbuilt:
                keras_internals.build(call.optimizer, call.variables)
            if all(keras_internals.is_plain(call.optimizer) for call in unbuilt):
                return whole
            # The step may read what has just been built, such as a loss scale.
            self._tracer.forget()
            self._known.clear()
            return self._tracer.for_types(types, settings)


def _can_send(optimizer: keras.Optimizer) -> bool:
    is_of_keras = keras_internals.is_plain(optimizer) and keras_internals.rate_variable(optimizer) is not None
    return is_of_keras or sending.can_send(optimizer)
