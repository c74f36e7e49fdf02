"""One call of `fit`, `evaluate` or `predict`. Keras's loop runs it, and gets its data and its steps from here."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import deque
from typing import Any, Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compat import keras_loops
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver import interrupts, startup
from autodist_ray.driver.distribute import directory
from autodist_ray.driver.distribute.epoch_iterator import Chunk, EpochIterator
from autodist_ray.driver.distribute.program import Program, variables_of
from autodist_ray.driver.distribute.programs import Programs
from autodist_ray.driver.distribute.remote_step import Batches, RemoteStep, TracedBatch
from autodist_ray.driver.distribute.sources import source_of
from autodist_ray.driver.distribute.tape import Tape
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.fit.batch_hooks import Callbacks, needs_batches
from autodist_ray.driver.hosting import State
from autodist_ray.errors import TrainingError
from autodist_ray.protocol.messages import Outcome, Phase
from autodist_ray.runtime.data.decoded import EncodedRows
from autodist_ray.runtime.data.sent import SentBatch
from autodist_ray.runtime.steps.shipping import why_it_cannot_leave

_thread = threading.local()


def current() -> KerasCall | None:
    """The call that this thread has on the cluster."""
    return getattr(_thread, "call", None)


class KerasCall:
    """The context of one Keras call, a fit's validation included. Leaving it brings the model up to date."""

    def __init__(self, programs: Programs, model: keras.Model, phase: Phase, callbacks: Callbacks) -> None:
        self.model, self.phase = model, phase
        self._programs, self._callbacks = programs, callbacks
        self._stack = contextlib.ExitStack()
        self._in_use: list[Program] = []
        self._latest: Program | None = None
        self._steps = dict.fromkeys(Phase, 0)
        self._results: deque[Nest] = deque()
        self._needs_spare_cpu = False
        self._tape: Tape | None = None
        self._met: set[WholeStep] = set()

    def __enter__(self) -> KerasCall:
        place = directory.current() if self.phase is Phase.TRAIN else None
        self._tape = tape = Tape(place) if place else None
        self._stack.enter_context(interrupts.ending_gently())
        if tape:
            self._stack.push(lambda kind, error, traceback: tape.close(error))
        for phase in Phase:
            self._stack.callback(self._unwrap, phase)
        _thread.call = self
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self._stack.__exit__(*exception)
        finally:
            _thread.call = None

    def iterator(self, **arguments: Any) -> EpochIterator:
        """Takes what Keras gives to its epoch iterator."""
        per_execution = arguments.pop("steps_per_execution")
        del arguments["distribute_strategy"]
        source = source_of(self.model, arguments)
        self._needs_spare_cpu |= source.needs_spare_cpu
        # A fit makes the iterator of its validation too, once it has made its own.
        phase = Phase.TEST if self.phase is Phase.TRAIN and "class_weight" not in arguments else self.phase
        is_hooked = needs_batches(self._callbacks, phase, follows_bar=True)
        pace = None if is_hooked else self._programs.pace(self.model, phase)
        return EpochIterator(source, phase, arguments["steps_per_epoch"], per_execution, pace)

    def wrap(self, phase: Phase) -> None:
        """Have the step function that Keras has just made take chunks too."""
        function = getattr(self.model, phase.function)
        if not isinstance(function, _StepFunction):
            setattr(self.model, phase.function, _StepFunction(function))
        if phase is not Phase.TRAIN:
            self._steps[phase] = 0

    def _unwrap(self, phase: Phase) -> None:
        function = getattr(self.model, phase.function)
        setattr(self.model, phase.function, getattr(function, "of_keras", function))

    def run(self, chunk: Chunk) -> Nest:
        """The last logs, or the predictions."""
        phase, batches = chunk.phase, list(chunk.batches)
        if not (batches or chunk.outputs):
            raise StopIteration
        function, starts_epoch = getattr(self.model, phase.function).of_keras, chunk.starts_epoch
        tracing = Tracing.of(function, self.model, phase)
        while batches:
            count, made = self._run_some(function, tracing, batches, starts_epoch)
            self._steps[phase] += count
            self._results += made
            batches, starts_epoch = batches[count:], False
        taken = [self._results.popleft() for _ in range(chunk.outputs or len(self._results))]
        return keras_loops.join_outputs(taken) if phase is Phase.PREDICT else taken[-1]

    def _run_some(
        self, function: Callable[[Nest], Nest], tracing: Tracing, batches: Sequence[SentBatch], starts_epoch: bool
    ) -> tuple[int, list[Nest]]:
        """As many as need no further trace, which Keras too would make only when it came to its batch."""
        programs = self._programs
        whole = programs.traced(tracing, batches[0])
        if why := why_it_cannot_leave(whole):
            programs.say_once(f"With {why}, a model runs on the driver alone.")
            self._leave_latest()
            programs.free_if_unused()
            return 1, [function([batches[0].load()])]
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
            failed = -1 if error.step is None else error.step - 1 - self._steps[tracing.phase]
            if 0 <= failed < len(traced) and isinstance(traced[failed].batch, EncodedRows):
                traced[failed].batch.load()  # A file that cannot be decoded raises what it does under Keras alone.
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
        outcome = program.run(Batches(step, traced), self._steps[phase])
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

    def _finish(self, program: Program, before: Mapping[str, tf.Tensor]) -> None:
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


def _as_tensor(output: Nest) -> Nest:
    """A copy: TensorFlow would keep an aligned array, and with it the object store's memory."""
    return tf.constant(copy.copy(output)) if isinstance(output, (np.ndarray, np.generic, bytes)) else output


class _StepFunction:
    """Stands in for a model's step function. What is no chunk comes from a callback's own call, and runs here."""

    def __init__(self, of_keras: Callable[[Nest], Nest]) -> None:
        self.of_keras = of_keras

    def __call__(self, given: Chunk | Nest) -> Nest:
        chunk, call = given[0] if isinstance(given, list) else given, current()
        return call.run(chunk) if call and isinstance(chunk, Chunk) else self.of_keras(given)
