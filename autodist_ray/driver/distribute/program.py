"""A model that is loaded on the hosts: the run that holds its variables, and its traced steps."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import weakref
from typing import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver import chunks
from autodist_ray.driver.distribute import first_traces, first_values
from autodist_ray.driver.distribute.block_hosts import Start
from autodist_ray.driver.distribute.first_traces import FirstTrace
from autodist_ray.driver.distribute.first_values import Inherited
from autodist_ray.driver.distribute.remote_step import Batches, RemoteStep
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.distribute.workload import Workload
from autodist_ray.driver.hosting import State
from autodist_ray.driver.mirror import Mirror, changed_by_training
from autodist_ray.driver.report.explain import Explanation, explain_run
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state.routes import Routes
from autodist_ray.errors import TrainingError
from autodist_ray.model import sending
from autodist_ray.model.arrays import static_bytes
from autodist_ray.model.variables import ModelVariables
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.messages import InferenceOptions, Outcome, Phase, Steps, joined
from autodist_ray.runtime import export

_NUMBERS = itertools.count(1)
_MAX_INFERENCE_STEPS = 8


class Program:
    """A model's variables, loaded on the hosts, with the traced steps that use them.

    A training program may have several steps, such as a GAN's two. One that only infers has exactly one.
    `start` starts the run. `inherit` is given the `id`s of the variables whose values may come from other hosts.
    """

    def __init__(
        self,
        firsts: Sequence[FirstTrace],
        on_gpus: bool,
        start: Start,
        inherit: Callable[[Collection[int]], Sequence[Inherited]],
    ) -> None:
        self.firsts = firsts
        self.trains = firsts[0].tracing.phase is Phase.TRAIN
        self.workload = Workload()
        self.input_in_words: Callable[[], str] | None = None
        """How the data of its latest `fit` reached the hosts."""
        with contextlib.ExitStack() as as_traced, contextlib.ExitStack() as on_error:
            for first in firsts:
                as_traced.enter_context(first.tracing.as_traced())
            shipped = first_traces.shipped(firsts, on_gpus)
            self._inventory = inventory = ModelVariables(shipped.state)
            valueless = first_values.sent_without_values(inventory, [first.whole for first in firsts])
            self._inherited = inherit(valueless)
            self._early = first_values.needed_for_starting(inventory, valueless)
            sent, reached = sending.send(shipped, valueless=valueless)
            self._known = reached.known
            nbytes = sum(map(static_bytes, self._early.values()))
            self.supervisor = start(sent, nbytes, bool(inventory.sharded), self._write_weights)
            # A block that is never left still frees its hosts.
            self._close = weakref.finalize(self, self.supervisor.close)
            on_error.callback(self.close)
            step = self.supervisor.run.description.step
            by_key = export.variables_by_key(inventory, export.held_optimizers(inventory, step), step)
            self.mirror = Mirror(self.supervisor, by_key, inventory.metric_variables())
            self._write_other_values(by_key, valueless)
            on_error.pop_all()
        self.nbytes = sum(map(static_bytes, by_key.values()))
        self.variables = [*by_key.values(), *inventory.metric_variables()]
        self.held = set(map(id, self.variables))
        """The `id`s of its variables."""
        self.readable = {id(member.variable) for member in inventory.members}
        """Those of them that any step can read. A replica may hold only a part of an optimizer's state."""
        self._trained = changed_by_training(step, by_key)
        self.trained_variables = [by_key[key] for key in self._trained if key in by_key]
        """Those that every training step changes."""
        self.trained = set(map(id, self.trained_variables))
        self._steps: list[RemoteStep] = []
        self._refused: set[WholeStep] = set()
        if self.trains:
            self._steps.append(RemoteStep(firsts[0].tracing, 0, None, self._known))
            for first, first_call in zip(firsts, first_traces.first_calls(firsts)):
                self._steps[0].accept(first.whole, first_call, is_there=len(firsts) == 1)

    @property
    def is_alive(self) -> bool:
        return self.supervisor.state is State.RUNNING and self.supervisor.run.team.is_alive

    @property
    def only_on_hosts(self) -> set[int]:
        """The `id`s of the variables whose newest value only its hosts have."""
        return set(map(id, self.mirror.only_on_hosts().values()))

    def step_with(self, whole: WholeStep, how: InferenceOptions | None) -> RemoteStep | None:
        return next((step for step in self._steps if whole in step.accepted and step.how == how), None)

    def offer(self, tracing: Tracing, whole: WholeStep, how: InferenceOptions | None) -> RemoteStep | None:
        """The step that now runs that trace. None if it needs other variables, or another plan."""
        if whole in self._refused or not self.held.issuperset(map(id, whole.held)):
            return None
        step, first_call = None, 0
        if how:
            step = None if whole.step.calls else self._inference_step(tracing, how)
        elif self.trains:
            for first, place in zip(self.firsts, first_traces.first_calls(self.firsts)):
                if first.tracing is tracing and whole.does_as(first.whole):
                    step, first_call = self._steps[0], place
        if step:
            step.accept(whole, first_call)
            if whole not in self.supervisor.guarded(step.ship):
                return step
            del step.accepted[whole]
        self._refused.add(whole)
        return None

    def run(self, batches: Batches, first: int = 0) -> Outcome:
        """`first` counts the steps of this call so far."""
        step, mirror, start = batches.step, self.mirror, time.monotonic()
        with self.supervisor.lock:
            run = self.supervisor.run
            if step.how:
                # These steps are not repeated after a failure, so each chunk, and the next, brings its metrics.
                mirror.resend_metrics()
            mirror.push()
            steps = Steps(len(batches.items), False, True, True, first=first, takes_value=batches.takes_value)
            steps = steps._replace(is_waited_for=step.tracing.is_waited_for)
            steps, written = mirror.ask(steps), self._written(step) if step.how else self._trained
            try:
                if step.how:
                    outcome = self.supervisor.use(functools.partial(_infer, steps, batches), written)
                else:
                    outcome = joined([*self.supervisor.train(steps, None, batches).values()])
                if not isinstance(outcome, Outcome):
                    mirror.mark_stale(written)
                    raise outcome
            except BaseException as error:
                mirror.resend_metrics()
                if isinstance(error, TrainingError) and error.origin:
                    frames = step.numbered(error.origin[0]).frames(error.origin[1])
                    error.args, error.origin = ("\n".join([str(error), *frames]),), None
                raise
            mirror.take(outcome, written)
            if step.how:
                mirror.resend_metrics()
            # Starting again after a failure says nothing of the links, and the new runners trace again.
            if self.supervisor.run is run:
                self.workload.note(batches, outcome, first, time.monotonic() - start)
            else:
                self.workload.forget_traces()
            return outcome

    def explain(self) -> Explanation:
        line_of = self.firsts[0].whole.line if len(self.firsts) == 1 else lambda op: ""
        return explain_run(self.supervisor.run, line_of, self.input_in_words() if self.input_in_words else "")

    def free_hosts(self) -> None:
        """It takes no further step. Until it is closed, it can still recover its values."""
        self.supervisor.suspend()

    def close(self) -> None:
        self.supervisor.close(gently=True)
        self._close()

    def _write_weights(self, routes: Routes) -> None:
        """At every start. After the first, the hosts then get the snapshot's."""
        first_values.FirstValues(self._early, self._inherited).write_to(routes)

    def _write_other_values(self, by_key: Mapping[str, tf.Variable], valueless: Collection[int]) -> None:
        newer = [key for key, own in by_key.items() if any(id(own) in each.newer for each in self._inherited)]
        late = [key for key, own in by_key.items() if id(own) in valueless and key not in self._early]
        self.mirror.use_as_snapshot()
        if newer or late:
            # The snapshot has the driver's old values of all that are newer, so a recovery must move them all.
            lacking = {key: by_key[key] for key in (*newer, *late)}
            self.mirror.fill(first_values.FirstValues(lacking, self._inherited), newer)
        self._inherited = ()

    def _inference_step(self, tracing: Tracing, how: InferenceOptions) -> RemoteStep:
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
    by_host = [(batches.step.number, own) for own in batches.by_host(run, steps)]
    return chunks.answer(run, FullEngine.infer, by_host, batches.polls(run))
