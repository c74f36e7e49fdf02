"""One call of `fit`, `evaluate` or `predict`. Keras's loop runs it, and gets its data and its steps from here."""

from __future__ import annotations

import contextlib
import copy
import logging
from typing import TYPE_CHECKING, Any, Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.driver import startup
from autodist_ray.driver.supervisor import State
from autodist_ray.engine.builtin.data.sent import SentBatch
from autodist_ray.fit.hooks import Phase, needs_batches
from autodist_ray.keras_calls.program import Program, can_split
from autodist_ray.keras_calls.reading import Reading, Ticket
from autodist_ray.keras_calls.sources import source_of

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
        self._needs_spare_cpu = False

    def __enter__(self) -> Call:
        for phase in Phase:
            self._stack.callback(self._unwrap, phase)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()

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
        return Reading(source, arguments["steps_per_epoch"], per_execution, run, pace, phase is Phase.PREDICT)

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
        function, first = getattr(self.model, phase.function).of_keras, self._steps[phase]
        program = self._programs.find(function) or self._new(phase, function, batches[0])
        self._use(program)
        if phase is not Phase.PREDICT and not all(batch.is_divisible for batch in batches):
            self._programs.say_once("A batch's tensors differ in length, so it is not split: one replica takes it all.")
        self._steps[phase] += len(batches)
        if phase is Phase.TRAIN:
            return program.train(batches, first)
        outcome = program.run_step(function, batches, first)
        if phase is Phase.TEST:
            return outcome.batch_logs
        return [tf.nest.map_structure(_as_tensor, outcome.predictions[at]) for at in range(len(batches))]

    def _new(self, phase: Phase, function: object, batch: SentBatch) -> Program:
        if not can_split(self.model):
            self._programs.say_once(f"{self.model.name} is built for one batch size, so one replica takes all batches.")
        return self._programs.make(self.model, phase, function, batch, self._leave_latest)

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
            self._stack.enter_context(program.mirror.watching())
            self._stack.callback(self._finish, program, before)

    def _finish(self, program: Program, before: Any) -> None:
        try:
            if program.supervisor.state is not State.ENDED:
                program.mirror.pull()
        finally:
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
