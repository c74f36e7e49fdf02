"""One call of `fit`, `evaluate` or `predict`. Keras's loop runs it, and gets its data and its steps from here."""

from __future__ import annotations

import contextlib
import copy
import logging
from typing import TYPE_CHECKING, Any, Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.driver import interrupts, startup
from autodist_ray.driver.hosting import State
from autodist_ray.engine.builtin.data.sent import SentBatch
from autodist_ray.engine.builtin.joined.shipping import why_it_cannot_leave
from autodist_ray.engine.builtin.joined.whole import WholeStep
from autodist_ray.engine.protocol import Outcome
from autodist_ray.errors import TrainingError
from autodist_ray.fit.hooks import Phase, needs_batches
from autodist_ray.keras_calls import directory
from autodist_ray.keras_calls.program import Program, variables_of
from autodist_ray.keras_calls.reading import Reading, Ticket
from autodist_ray.keras_calls.remote_step import RemoteStep, TracedBatch
from autodist_ray.keras_calls.sources import source_of
from autodist_ray.keras_calls.tape import Tape
from autodist_ray.keras_calls.tracing import Tracing

if TYPE_CHECKING:
    from autodist_ray.keras_calls.programs import Programs

logger = logging.getLogger("autodist_ray")


class Call:
    """Leaving it brings the model up to date. A fit's validation is part of the fit."""

    def __init__(self, programs: Programs, model: keras.Model, phase: Phase, callbacks: object) -> None:
        self.model, self.phase = model, phase
        self._programs, self._callbacks = programs, callbacks
        self._stack = contextlib.ExitStack()
        self._in_use: list[Program] = []
        self._latest: Program | None = None
        self._steps = dict.fromkeys(Phase, 0)
        self._needs_spare_cpu = self._starts_epoch = False
        self._tape: Tape | None = None
        self._met: set[WholeStep] = set()

    def __enter__(self) -> Call:
        place = directory.current() if self.phase is Phase.TRAIN else None
        self._tape = tape = Tape(place) if place else None
        self._stack.enter_context(interrupts.ending_gently())
        if tape:
            self._stack.push(lambda kind, error, traceback: tape.close(error))
        for phase in Phase:
            self._stack.callback(self._unwrap, phase)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def reading(self, **arguments: Any) -> Reading:
        """Takes what Keras gives to its epoch iterator."""
        phase, per_execution = self.phase, arguments.pop("steps_per_execution")
        del arguments["distribute_strategy"]
        source = source_of(self.model, arguments)
        self._needs_spare_cpu |= source.needs_spare_cpu
        # A fit makes the iterator of its validation too, once it has made its own.
        is_validation = phase is Phase.TRAIN and "class_weight" not in arguments
        phase = Phase.TEST if is_validation else phase
        pace = (
            None if needs_batches(self._callbacks, phase, follows_bar=True) else self._programs.pace(self.model, phase)
        )
        run = lambda batches: self._run(phase, batches)
        reading = Reading(source, arguments["steps_per_epoch"], per_execution, run, pace, phase is Phase.PREDICT)
        if phase is Phase.TRAIN:
            reading.on_epoch = lambda: setattr(self, "_starts_epoch", True)
        return reading

    def wrap(self, phase: Phase) -> None:
        """Have the step function that Keras has just made take tickets too."""
        function = getattr(self.model, phase.function)
        if not hasattr(function, "of_keras"):
            setattr(self.model, phase.function, _taking_tickets(function))
        if phase is not Phase.TRAIN:
            self._steps[phase] = 0

    def _unwrap(self, phase: Phase) -> None:
        function = getattr(self.model, phase.function)
        setattr(self.model, phase.function, getattr(function, "of_keras", function))

    def _run(self, phase: Phase, batches: Sequence[SentBatch]) -> object:
        """The last logs, or each batch's predictions."""
        function = getattr(self.model, phase.function).of_keras
        tracing = Tracing.of(function, self.model, phase)
        results: list[object] = []
        while batches:
            count, made = self._run_some(function, tracing, batches)
            self._steps[phase] += count
            batches, results = batches[count:], results + made
        return results if phase is Phase.PREDICT else results[-1]

    def _run_some(
        self, function: Callable[[object], object], tracing: Tracing, batches: Sequence[SentBatch]
    ) -> tuple[int, list[object]]:
        """As many as need no further trace, which Keras too would make only when it came to its batch."""
        programs = self._programs
        whole = programs.traced(tracing, batches[0])
        if why := why_it_cannot_leave(whole):
            programs.say_once(f"With {why}, a model runs on the driver alone.")
            self._leave_latest()
            return 1, [function([batches[0].load()])]
        starts_epoch, self._starts_epoch = self._starts_epoch, False
        if self._tape and self._is_on_tape(self._tape, tracing.phase, TracedBatch(batches[0], whole), starts_epoch):
            return 1, [self._tape.play()]
        found = programs.step_for(tracing, whole, batches[0], self._leave_latest)
        if found is None:
            return 0, []
        program, step = found
        self._use(program)
        traced = [TracedBatch(batches[0], whole)]
        # Python that a step runs may read or change the model, so it sees one step at a time.
        for batch in () if step.asks_driver else batches[1:]:
            known = tracing.find(batch, whole.settings)
            if known is None or known not in step.accepted:
                break
            traced.append(TracedBatch(batch, known))
        try:
            # A signal's handler finds the model as a callback would.
            with interrupts.deferred():
                count, outcome = self._run_traced(program, step, traced)
        except TrainingError as error:
            if error.origin:
                trace, op = error.origin
                error.args, error.origin = ("\n".join([str(error), *tracing.numbered(trace).frames(op)]),), None
            raise
        if tracing.phase is not Phase.PREDICT:
            return count, [outcome.batch_logs]
        return len(traced), [tf.nest.map_structure(_as_tensor, outcome.predictions[at]) for at in range(len(traced))]

    def _run_traced(self, program: Program, step: RemoteStep, traced: Sequence[TracedBatch]) -> tuple[int, Outcome]:
        """How many of the batches were used. A signal stops training sooner."""
        tape, phase = self._tape, step.tracing.phase
        if tape:
            self._meet(tape, traced)
            was_sound, tape.is_sound = tape.is_sound, False
        outcome = program.run(step, traced, self._steps[phase])
        count = outcome.steps if phase is Phase.TRAIN else len(traced)
        if tape:
            tape.is_sound = was_sound
            tape.advance(count, outcome.batch_logs)
        return count, outcome

    def _is_on_tape(self, tape: Tape, phase: Phase, traced: TracedBatch, starts_epoch: bool) -> bool:
        self._meet(tape, [traced])
        if tape.skips(traced.batch):
            # The pace of steps that are skipped says nothing of real ones.
            self._programs.pace(self.model, phase).steps = 1
            return True
        if phase is Phase.TRAIN:
            trained = self._latest.trained if self._latest else []
            tape.save_if_due(traced.batch, starts_epoch, self._leave_latest, trained)
        return False

    def _meet(self, tape: Tape, traced: Sequence[TracedBatch]) -> None:
        for _, whole in traced:
            if whole not in self._met:
                self._met.add(whole)
                tape.meet(variables_of(self.model, whole))

    def _leave_latest(self) -> None:
        """Before another program is used, whose failure could end this one."""
        if self._latest:
            self._latest.mirror.pull()

    def _use(self, program: Program) -> None:
        if program is self._latest:
            return
        self._leave_latest()
        self._latest = program
        if program not in self._in_use:
            if self._needs_spare_cpu:
                startup.check_spare_cpu(program.supervisor.run.team)
            self._in_use.append(program)
            before = program.mirror.values()
            program.mirror.suspect_all()
            program.mirror.on_fetch = self._tape.note if self._tape else None
            self._stack.enter_context(program.mirror.watching())
            self._stack.callback(self._finish, program, before)

    def _finish(self, program: Program, before: Any) -> None:
        try:
            if program.supervisor.state is not State.ENDED or program.supervisor.kept:
                program.mirror.pull()
            if program.is_alive:
                program.mirror.rest()
        finally:
            program.mirror.on_fetch = None
            if self._tape and (program.mirror.is_behind or program.supervisor.kept):
                self._tape.is_sound = False
            if program.mirror.is_behind:
                logger.warning("The hosts' weights are lost, so the model has those from before this call.")
                program.mirror.give_up(before)


def _as_tensor(output: object) -> object:
    """A copy: TensorFlow would keep an aligned array, and with it the object store's memory."""
    return tf.constant(copy.copy(output)) if isinstance(output, (np.ndarray, np.generic, bytes)) else output


def _taking_tickets(function: Callable[[Any], object]) -> Callable[[Any], object]:
    """Anything else comes from a callback's own call, which runs on the driver."""

    def either(given: Any) -> object:
        ticket = given[0] if isinstance(given, list) else given
        return ticket.run() if isinstance(ticket, Ticket) else function(given)

    vars(either)["of_keras"] = function
    return either
