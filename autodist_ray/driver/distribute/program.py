"""A model that is loaded on the hosts: the run that holds its variables, and its traced steps."""

from __future__ import annotations

import functools
import itertools
from typing import Callable, NamedTuple

import keras
import tensorflow as tf

from autodist_ray.compat.keras_internals import AnyVariable, raw
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver import chunks
from autodist_ray.driver.distribute.remote_step import Batches, RemoteStep, takes_turns
from autodist_ray.driver.distribute.tracing import Tracing, draws_of
from autodist_ray.driver.hosting import State
from autodist_ray.driver.mirror import Mirror, changed_by_training
from autodist_ray.driver.report.explain import Explanation, explain_run
from autodist_ray.driver.startup import Run
from autodist_ray.driver.training import Training
from autodist_ray.model import sending
from autodist_ray.model.variables import ModelVariables, StandIn
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.job import Code
from autodist_ray.protocol.messages import InferenceOptions, Outcome, Phase, Steps, joined
from autodist_ray.runtime import export
from autodist_ray.runtime.data.sent import SentBatch, TensorBatch
from autodist_ray.runtime.steps import shipping
from autodist_ray.runtime.sync.bridge import static_bytes
from autodist_ray.runtime.update import introspect

_NUMBERS = itertools.count(1)
_MAX_INFERENCE_STEPS = 8


class Demands(NamedTuple):
    """What decides a program's builder and its hosts."""

    trains: bool
    is_sharded: bool
    input_s: float


class Program:
    """A model's variables on the hosts, with all others that `whole` uses. Only a training step's program trains."""

    def __init__(
        self,
        tracing: Tracing,
        whole: WholeStep,
        batch: SentBatch,
        jit_compile: bool | None,
        start: Callable[[Code, Demands], Training],
    ) -> None:
        self.model, self.trains, self._first = tracing.model, tracing.phase is Phase.TRAIN, whole
        shipped = shipping.Shipped(_state_of(self.model, whole), jit_compile=jit_compile)
        if self.trains:
            shipped.first, shipped.example = shipping.for_sending(whole), TensorBatch(batch.load())
        self._inventory = inventory = ModelVariables(shipped.state)
        large = _of_sharded_tables(inventory)
        sent, reached = sending.send(shipped, valueless=large)
        code = {"train_step": lambda: None, "data_creator": lambda: 0, "is_shipped": True}
        code["model_creator"] = functools.partial(shipping.arrive, sent)
        self._training = start(code, Demands(self.trains, bool(large), batch.load_s()))
        self.supervisor, self._known = self._training.supervisor, reached.known
        step = self.supervisor.run.description.step
        by_key = export.variables_by_key(inventory, export.held_optimizers(inventory, step), step)
        self.nbytes = sum(map(static_bytes, by_key.values()))
        self.mirror = Mirror(self.supervisor, by_key, inventory.metric_variables())
        self.mirror.rest()
        self.mirror.send(key for key, variable in by_key.items() if id(variable) in large)
        self._held = set(map(id, (*by_key.values(), *inventory.metric_variables())))
        self._trained = changed_by_training(step, by_key)
        self.trained = [by_key[key] for key in self._trained if key in by_key]
        """The variables that every training step changes."""
        self._steps: list[RemoteStep] = []
        self._refused: set[WholeStep] = set()
        if self.trains:
            self._steps.append(RemoteStep(tracing, 0, None, self._known))
            self._steps[0].accept(whole, is_there=True)

    @property
    def is_alive(self) -> bool:
        return self.supervisor.state is State.RUNNING and self.supervisor.run.team.is_alive

    def step_with(self, whole: WholeStep) -> RemoteStep | None:
        return next((step for step in self._steps if whole in step.accepted), None)

    def offer(self, tracing: Tracing, whole: WholeStep, jit_compile: bool) -> RemoteStep | None:
        """The step that now runs that trace. None if it needs other variables, or another plan."""
        if whole in self._refused or not self._held.issuperset(map(id, whole.step.variables.values())):
            return None
        if tracing.phase is Phase.TRAIN:
            is_own = self.trains and self._steps[0].tracing is tracing and whole.does_as(self._first)
            step = self._steps[0] if is_own else None
        else:
            predicts = tracing.phase is Phase.PREDICT
            step = None if whole.step.calls else self._inference_step(tracing, predicts, whole, jit_compile)
        if step:
            step.accept(whole)
            if whole not in self.supervisor.guarded(step.ship):
                return step
            del step.accepted[whole]
        self._refused.add(whole)
        return None

    def run(self, batches: Batches, first: int) -> Outcome:
        """`first` counts the steps of this call so far."""
        step, mirror = batches.step, self.mirror
        with self.supervisor.lock:
            if step.how:
                # These steps are not repeated after a failure, so each chunk, and the next, brings its metrics.
                mirror.resend_metrics()
            mirror.push()
            steps = mirror.ask(Steps(len(batches.items), fresh=False, to_end=True, measured=True, first=first))
            written = self._written(step) if step.how else self._trained
            try:
                if step.how:
                    outcome = self.supervisor.use(functools.partial(_infer, steps, batches), written)
                else:
                    outcome = joined([*self.supervisor.train(steps, None, batches).values()])
                if not isinstance(outcome, Outcome):
                    mirror.mark_stale(written)
                    raise outcome
            except BaseException:
                mirror.resend_metrics()
                raise
            mirror.take(outcome, written)
            if step.how:
                mirror.resend_metrics()
            return outcome

    def explain(self) -> Explanation:
        return explain_run(self.supervisor.run, self._first.line)

    def close(self) -> None:
        self.supervisor.close(gently=True)
        self._training.close()

    def _inference_step(self, tracing: Tracing, predicts: bool, whole: WholeStep, jit_compile: bool) -> RemoteStep:
        how = InferenceOptions(predicts, not (predicts and takes_turns(whole)), jit_compile)
        for step in self._steps:
            if step.tracing is tracing and step.how == how:
                return step
        if len(self._steps) >= _MAX_INFERENCE_STEPS:
            number = self._steps.pop(int(self.trains)).number
            self.supervisor.guarded(lambda run: run.team.everywhere(FullEngine.drop_step, number))
        self._steps.append(RemoteStep(tracing, next(_NUMBERS), how, self._known))
        return self._steps[-1]

    def _written(self, step: RemoteStep) -> list[str]:
        positions = (self._inventory.position(variable) for whole in step.accepted for variable in whole.written)
        return [f"model/{position}" for position in positions if position is not None]


def _infer(steps: Steps, batches: Batches, run: Run) -> Outcome | Exception:
    by_host = enumerate(batches.by_host(run, steps))
    calls = [run.team.submit(at, FullEngine.infer, batches.step.number, own) for at, own in by_host]
    return chunks.answer(run, calls, batches.polls(run))


def variables_of(model: keras.Model, whole: WholeStep) -> list[tf.Variable]:
    """All that a step could change, and that its program holds. The order is the same in every run of a script."""
    state = _state_of(model, whole)
    return list(map(raw, [*state.variables, *(each for own in state.optimizers for each in own.variables)]))


def _state_of(model: keras.Model, whole: WholeStep) -> shipping.State:
    """The model's variables, and whatever else the step uses: those of globals, closures and SavedModels too."""
    found, calls = ModelVariables([model]), whole.step.calls
    optimizers = list({id(vars(call.optimizer)): call.optimizer for call in calls}.values())
    metrics = [variable for variable in found.metric_variables() if variable.shape.is_fully_defined()]
    variables: list[AnyVariable] = [member.wrapper for member in found.members]
    variables += [variable for call in calls for variable in call.variables]
    variables += [*whole.step.variables.values(), *found.metric_variables(), draws_of(model).state]
    return shipping.State(variables, optimizers, StandIn(metrics, found.sequences))


def _of_sharded_tables(found: ModelVariables) -> set[int]:
    """The `id`s of those variables and their optimizer state, whose rows go only to the hosts that hold them."""
    tables = {id(raw(table)) for table in found.sharded.values()}
    slots = (each for optimizer in found.optimizers for each in introspect.slot_state(optimizer))
    return tables | {id(slot) for _, variable, slot in slots if id(variable) in tables and slot.shape.rank == 2}
