"""Traces steps on the driver, where the user's settings, environment and Python state are."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import itertools
import random
import weakref
from typing import Callable, Hashable, Iterator, Literal, Sequence, Union

import keras

from autodist_ray.compat import keras_internals, one_device, tf_internals, watching
from autodist_ray.compat.keras_compile import jit_compile_of_model
from autodist_ray.compat.keras_internals import AnyVariable
from autodist_ray.compiler.draws import Draws, has_seeded_draws
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep, WholeTracer
from autodist_ray.model import sending, tables
from autodist_ray.model.variables import ModelVariables, StandIn
from autodist_ray.payload.batches import SentBatch
from autodist_ray.payload.steps import State, why_it_cannot_leave
from autodist_ray.payload.tables import is_static_table
from autodist_ray.protocol.messages import Phase

Seeding = Union[random.Random, None, Literal[False]]
_MAX_REMEMBERED = 1000
_draws: weakref.WeakKeyDictionary[keras.Model, Draws] = weakref.WeakKeyDictionary()
TRACE_NUMBERS = itertools.count()
"""The traces of several steps may meet in one program, so no two have the same number."""


class Tracing(abc.ABC):
    """The traces of one step. `name` is what messages call it, and `model` is None for a function of the user's."""

    def __init__(self, name: str, phase: Phase, model: keras.Model | None, draws: Draws) -> None:
        self.name, self.phase, self.model, self.draws = name, phase, model, draws
        self.is_waited_for = True
        """Whether the script now looks at every step's results, as a loop of its own and a batch hook do."""
        self.seeding_outside: Seeding = False
        """If the step has run outside any block: TensorFlow's `seeding` when the block was entered."""
        self._traces: set[WholeStep] = set()
        self.optimizers: dict[int, tuple[keras.Optimizer, keras_internals.Attributes]] = {}
        """By `id`, each with the settings that it was traced with."""

    @property
    def needs_whole_batches(self) -> bool:
        """Whether the step cannot be traced for one replica's rows as a batch of their own."""
        return True

    @abc.abstractmethod
    def for_batch(self, batch: SentBatch, settings: TraceSettings) -> WholeStep:
        """It is traced if need be."""

    @abc.abstractmethod
    def state_of(self, whole: WholeStep) -> State:
        """All that a program holds for it. The order is the same in every run of a script."""

    @abc.abstractmethod
    def jit_compile(self, on_gpus: bool) -> bool | None:
        """None leaves it to the strategy."""

    @abc.abstractmethod
    def untouched(self, whole: WholeStep) -> Callable[[SentBatch], Nest] | None:
        """What Keras or TensorFlow would run in that trace's place, if a batch is all that it takes."""

    def why_it_stays(self, whole: WholeStep) -> str | None:
        """What keeps that trace on the driver."""
        return self.why_its_draws_stay(whole) or why_it_cannot_leave(whole)

    def why_its_draws_stay(self, whole: WholeStep) -> str | None:
        if self.seeding_outside is tf_internals.seeding() and has_seeded_draws(whole.step.graph):
            # How far TensorFlow's own kernels have come cannot be read. A new seed starts them again.
            return "seeded tf.random ops that have drawn before the block, and no tf.random.set_seed since"
        return None

    def agrees_with(self, other: Tracing) -> bool:
        """Whether the optimizers that both call had the same settings in their traces."""
        own, theirs = self.optimizers, other.optimizers
        return all(keras_internals.are_same_attributes(own[key][1], theirs[key][1]) for key in own.keys() & theirs)

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """A trace holds its optimizers' Python settings as constants, so a later change must not reach the hosts."""
        with contextlib.ExitStack() as stack:
            for optimizer, attributes in self.optimizers.values():
                for name, value in attributes.items():
                    stack.enter_context(keras_internals.replaced(optimizer, name, value))
            yield

    def _noted(self, whole: WholeStep) -> WholeStep:
        if whole not in self._traces:
            self._traces.add(whole)
            whole.number = next(TRACE_NUMBERS)
            for call in whole.step.calls:
                for each in (call.optimizer, keras_internals.inner(call.optimizer)):
                    self.optimizers.setdefault(id(each), (each, keras_internals.python_attributes(each)))
        return whole


class ModelTracing(Tracing):
    """The traces that stand in for those of one of Keras's step functions. They last as long as that does."""

    model: keras.Model

    def __init__(self, function: Callable[[Nest], Nest], model: keras.Model, phase: Phase) -> None:
        if model not in _draws:
            _draws[model] = Draws(None)
        super().__init__(model.name, phase, model, _draws[model])
        self._function = function
        self._tracer = WholeTracer(getattr(model, f"{phase.value}_step"), self.draws, is_static_table, can_send)
        self._tracer.has_one_stream = model.steps_per_execution > 1
        self._known: dict[tuple[Hashable, TraceSettings], WholeStep] = {}

    @classmethod
    def of(
        cls, function: Callable[[Nest], Nest], model: keras.Model, phase: Phase, seeding_outside: Seeding = False
    ) -> ModelTracing:
        if "autodist_tracing" not in vars(function):
            vars(function)["autodist_tracing"] = cls(function, model, phase)
            vars(function)["autodist_tracing"].seeding_outside = seeding_outside
        return vars(function)["autodist_tracing"]

    @functools.cached_property
    def needs_whole_batches(self) -> bool:
        """A stateful layer, or an input with a batch size, takes only so many rows."""
        layers = ModelVariables([self.model]).layers
        sizes = [layer.batch_shape[0] for layer in layers if isinstance(layer, keras.layers.InputLayer)]
        return any(sizes) or any(getattr(layer, "stateful", False) for layer in layers)

    def known(self, batch: SentBatch, settings: TraceSettings) -> WholeStep | None:
        """The trace that has run such a batch before. Any thread may ask."""
        return self._known.get((batch.outline, settings))

    def find(self, batch: SentBatch, settings: TraceSettings) -> WholeStep | None:
        key = batch.outline, settings
        found = self._known.get(key) or self._tracer.find(batch.types(), settings)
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
        types = batch.types()
        with watching.only_values(), one_device.as_its_step(self.model):
            whole = self._tracer.for_types(types, settings)
            unbuilt = [call for call in whole.step.calls if not call.optimizer.built]
            for call in unbuilt:
                keras_internals.build(call.optimizer, call.variables)
            if all(keras_internals.is_plain(call.optimizer) for call in unbuilt):
                return self._noted(whole)
            # The step may read what has just been built, such as a loss scale.
            self._tracer.forget()
            self._known.clear()
            return self._noted(self._tracer.for_types(types, settings))

    def state_of(self, whole: WholeStep) -> State:
        found = ModelVariables([self.model])
        metrics = [variable for variable in found.metric_variables() if variable.shape.is_fully_defined()]
        own = [member.wrapper for member in found.members]
        rest = [*found.metric_variables(), self.draws.state]
        return state_around(whole, own, rest, StandIn(metrics, found.sequences))

    def jit_compile(self, on_gpus: bool) -> bool | None:
        return jit_compile_of_model(self.model, on_gpus)

    def untouched(self, whole: WholeStep) -> Callable[[SentBatch], Nest]:
        return lambda batch: self._function([batch.load()])


def state_around(
    whole: WholeStep, first: Sequence[AnyVariable], last: Sequence[AnyVariable], stand_in: StandIn
) -> State:
    """With whatever the step uses: the variables of globals, closures, SavedModels and schedules too."""
    calls = whole.step.calls
    optimizers = list({id(vars(call.optimizer)): call.optimizer for call in calls}.values())
    trained = [variable for call in calls for variable in call.variables]
    reached = [each for own in optimizers if not _is_of_keras(own) for each in sending.variables_in(own)]
    return State([*first, *trained, *map(tables.around, whole.held), *last, *reached], optimizers, stand_in)


def can_send(optimizer: keras.Optimizer) -> bool:
    """The hosts have their own ways to do the work of an optimizer's methods, so none may be replaced on the object."""
    for each in (optimizer, keras_internals.inner(optimizer)):
        if any(inspect.isfunction(getattr(type(each), name, None)) for name in vars(each).keys() - {"build"}):
            return False
    return sending.can_send(optimizer)


def _is_of_keras(optimizer: keras.Optimizer) -> bool:
    return keras_internals.is_plain(optimizer) and keras_internals.rate_variable(optimizer) is not None
