"""One call of `fit`, `evaluate`, `predict` or `*_on_batch`. Keras runs it, and gets its data and steps here."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import threading
from collections import deque
from typing import Any, Callable, ContextManager, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.compat import graphs, keras_loops, watching
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep
from autodist_ray.data.batch import as_tensors
from autodist_ray.driver import interrupts, startup
from autodist_ray.driver.distribute import blocks, directory
from autodist_ray.driver.distribute.detour import Detour
from autodist_ray.driver.distribute.first_traces import variables_of
from autodist_ray.driver.distribute.input.epoch_iterator import Chunk, EpochIterator
from autodist_ray.driver.distribute.input.sources import Source, source_of
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.distribute.remote_step import Batches, RemoteStep, TracedBatch
from autodist_ray.driver.distribute.session import Session
from autodist_ray.driver.distribute.step_marks import StepMarker
from autodist_ray.driver.distribute.tape import Tape
from autodist_ray.driver.distribute.tracing import ModelTracing
from autodist_ray.driver.fit.batch_hooks import Callbacks, needs_batches
from autodist_ray.driver.monitoring.tally import Spent
from autodist_ray.errors import TrainingError
from autodist_ray.payload.batches import SentBatch, TensorBatch
from autodist_ray.payload.decoded import Unfinished
from autodist_ray.protocol.messages import Logs, Outcome, Phase

_thread = threading.local()


def current() -> KerasCall | None:
    """The innermost call that this thread has on the cluster."""
    return getattr(_thread, "call", None)


class KerasCall:
    """The context of one Keras call, a fit's validation included. Leaving it brings the model up to date.

    Not so if it is `in_loop`, as `train_on_batch` is: the variables are then fetched when they are read.
    """

    def __init__(self, session: Session, model: keras.Model, phase: Phase, callbacks: Callbacks, in_loop: bool) -> None:
        self.model, self.phase, self.in_loop = model, phase, in_loop
        self._session, self._callbacks, self._outer = session, callbacks, current()
        self._stack = contextlib.ExitStack()
        self._steps = dict.fromkeys(Phase, 0)
        self._results: deque[Nest] = deque()
        self._logs: Nest = {}
        self._needs_spare_cpu, self._is_waited_for = False, in_loop
        self._has_iterator = False
        self._tape: Tape | None = None
        self._met: set[WholeStep] = set()
        self._marker = StepMarker()
        self._sources: dict[Phase, Source] = {}
        self._latest: dict[Phase, tuple[ModelTracing, TraceSettings, Program, RemoteStep]] = {}
        self._sent_ahead: deque[Batches] = deque(maxlen=2)

    def __enter__(self) -> KerasCall:
        store = self._session.store
        place = directory.current() if self.phase is Phase.TRAIN and not self.in_loop else None
        self._tape = tape = Tape(place) if place else None
        self._stack.enter_context(interrupts.ending_gently())
        if tape:
            self._stack.push(lambda kind, error, traceback: tape.close(error))
            store.pull()
            store.on_fetch = tape.note
            self._stack.callback(setattr, store, "on_fetch", None)
        if self.in_loop and self.phase is Phase.TRAIN:
            self._stack.enter_context(self._session.tally.step_of_a_loop())
        if self._outer is None:
            self._stack.callback(self._settle)
        _thread.call = self
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self._stack.__exit__(*exception)
        finally:
            _thread.call = self._outer

    @property
    def is_recorded(self) -> bool:
        """Whether it is a fit under `--checkpoint-dir`, or a call from a callback of one."""
        return self._tape is not None or (self._outer is not None and self._outer.is_recorded)

    def as_validation(self, run: Callable[[], Nest]) -> Nest:
        before, self.phase = self.phase, Phase.TEST
        try:
            return run()
        finally:
            self.phase = before

    def iterator(self, **arguments: Any) -> EpochIterator:
        """Takes what Keras gives to its epoch iterator."""
        per_execution = arguments.pop("steps_per_execution")
        del arguments["distribute_strategy"]
        # The rows of a prediction come back in their order, which dealing would leave to the hosts.
        source = source_of(self.model, arguments, None if self.phase is Phase.PREDICT else self._session)
        self._needs_spare_cpu |= source.needs_spare_cpu
        # A fit makes the iterator of its validation too, once it has made its own.
        phase = Phase.TEST if self.phase is Phase.TRAIN and self._has_iterator else self.phase
        self._has_iterator = True
        self._sources[phase] = source
        is_hooked = needs_batches(self._callbacks, phase, follows_bar=True)
        self._is_waited_for |= is_hooked and phase is Phase.TRAIN and per_execution == 1
        pace = None if is_hooked else self._session.pace(self.model, phase)
        send_ahead = functools.partial(self._send_ahead, phase)
        waiting = functools.partial(self._waiting_for_data, phase)
        return EpochIterator(source, phase, arguments["steps_per_epoch"], per_execution, pace, send_ahead, waiting)

    def wrap(self, phase: Phase, is_new: bool) -> None:
        """Have Keras's step function take chunks too. Unless it `is_new`, it may have run outside any block."""
        function = getattr(self.model, phase.function)
        if not isinstance(function, _StepFunction):
            ModelTracing.of(function, self.model, phase, False if is_new else self._session.seeding)
            setattr(self.model, phase.function, _StepFunction(function))
            self._stack.callback(self._unwrap, phase)
        if phase is not Phase.TRAIN:
            self._steps[phase] = 0

    def run(self, chunk: Chunk) -> Nest:
        """The last logs, or the predictions."""
        phase = chunk.phase
        with self._waiting_for_data(phase):
            batches: Sequence[SentBatch] = list(chunk.batches)
        if not (batches or chunk.outputs):
            raise StopIteration
        function, starts_epoch = getattr(self.model, phase.function).of_keras, chunk.starts_epoch
        tracing = ModelTracing.of(function, self.model, phase)
        tracing.is_waited_for = self._is_waited_for
        batches = _as_trusted(batches)
        while batches:
            with blocks.on_driver():
                count, made = self._run_some(function, tracing, batches, starts_epoch)
            self._steps[phase] += count
            self._results += made if count else ()
            batches, starts_epoch = _as_trusted(batches[count:]), starts_epoch and not count
        taken = [self._results.popleft() for _ in range(chunk.outputs or len(self._results))]
        if phase is Phase.PREDICT:
            return keras_loops.join_outputs(taken)
        self._logs = taken[-1]
        return self._logs

    def _waiting_for_data(self, phase: Phase) -> ContextManager[None]:
        return self._session.tally.timing(Spent.DATA) if phase is Phase.TRAIN else contextlib.nullcontext()

    def _unwrap(self, phase: Phase) -> None:
        function = getattr(self.model, phase.function)
        setattr(self.model, phase.function, getattr(function, "of_keras", function))

    def _run_some(
        self, function: Callable[[Nest], Nest], tracing: ModelTracing, batches: Sequence[SentBatch], starts_epoch: bool
    ) -> tuple[int, list[Nest]]:
        """As many as need no further trace, which Keras too would make only when it came to its batch."""
        session = self._session
        if not batches[0].rows:  # A pipeline's tail has dropped them all.
            return 1, [function([batches[0].load()]) if tracing.phase is Phase.PREDICT else self._logs]
        whole = tracing.for_batch(batches[0], session.settings(tracing))
        if why := tracing.why_it_stays(whole) or self._why_it_spoils_the_tape(whole):
            trains = tracing.phase is Phase.TRAIN
            session.notices.stays(f"With {why}, the model {self.model.name} runs on the driver alone.", trains)
            session.tally.steps_on_driver += trains
            session.leave_to_driver()
            return 1, [function([batches[0].load()])]
        tracing.draws.follow_seeding()
        if self._tape and self._is_on_tape(self._tape, tracing, TracedBatch(batches[0], whole), starts_epoch):
            return 1, [self._tape.play()]
        if not (self.in_loop or self.is_recorded) and (detour := session.detour_for(self.model, whole, batches[0])):
            return self._take_detour(detour, function, tracing, whole, batches)
        if self._outer and self.is_recorded:
            # When the script is run again, this call is too, and needs on record the values that it read.
            watching.announce(list(map(graphs.handle_of, whole.step.variables.values())))
        found = session.step_for(tracing, whole, batches[0], self.in_loop)
        if found is None:
            return 0, []
        program, step = found
        if isinstance(batches[0], Unfinished) and batches[0].is_made_whole and step.takes_parts(program.supervisor.run):
            batches[0].tail.is_trusted = False
            return 0, []
        self._latest[tracing.phase] = tracing, whole.settings, program, step
        if tracing.phase is Phase.TRAIN and not self.in_loop:
            program.input_in_words = self._sources[Phase.TRAIN].in_words
        if self._needs_spare_cpu:
            startup.check_spare_cpu(program.supervisor.run.team)
        traced = [TracedBatch(batches[0], whole)]
        # Python that a step runs may read or change the model, so it sees one step at a time.
        for batch in () if step.asks_driver or session.is_verifying(tracing) else batches[1:]:
            known = tracing.find(batch, whole.settings)
            if (
                known is None
                or known not in step.accepted
                or (isinstance(batch, Unfinished) and not batch.tail.is_trusted)
            ):
                break
            traced.append(TracedBatch(batch, known))
        ahead = (each for each in list(self._sent_ahead) if each.step is step and each.items == traced)
        try:
            # A signal's handler finds the model as a callback would.
            with interrupts.deferred():
                count, outcome = self._run_traced(tracing, program, next(ahead, None) or Batches(step, traced))
        except TrainingError as error:
            failed = -1 if error.step is None else error.step - 1 - self._steps[tracing.phase]
            if 0 <= failed < len(traced) and isinstance(traced[failed].batch, Unfinished):
                traced[failed].batch.load()  # A file that cannot be decoded raises what it does under Keras alone.
            raise
        if count < len(traced) and (outcome.ended or tracing.phase is not Phase.TRAIN):
            # The hosts could not make that batch, or it came out with other rows. The driver makes it, and the rest.
            left = traced[count].batch
            assert isinstance(left, Unfinished)
            left.tail.is_trusted = False
        if tracing.phase is not Phase.PREDICT:
            return count, [_as_typed(outcome.batch_logs, whole) if self.in_loop else outcome.batch_logs]
        return count, [tf.nest.map_structure(_as_tensor, outcome.predictions[at]) for at in range(count)]

    def _send_ahead(self, phase: Phase, batches: Sequence[SentBatch]) -> None:
        """On the thread that reads the data. It expects the chunk to run as the last one did."""
        if phase not in self._latest:
            return
        tracing, settings, program, step = self._latest[phase]
        wholes = [tracing.known(batch, settings) for batch in batches]
        traced = [
            TracedBatch(batch, whole) for batch, whole in zip(batches, wholes) if whole in step.accepted and whole
        ]
        is_one_call = len(traced) == len(batches) > 0 and not (step.asks_driver or self._session.is_verifying(tracing))
        if is_one_call and program.is_alive:
            ahead = Batches(step, traced)
            # The runners may end at any point. The chunk is then sent when its turn comes.
            with contextlib.suppress(Exception):
                ahead.send_ahead(program.supervisor.run)
                self._sent_ahead.append(ahead)

    def _take_detour(
        self,
        detour: Detour,
        function: Callable[[Nest], Nest],
        tracing: ModelTracing,
        whole: WholeStep,
        batches: Sequence[SentBatch],
    ) -> tuple[int, list[Nest]]:
        results = []
        for batch in itertools.takewhile(lambda each: tracing.find(each, whole.settings) is whole, batches):
            step = functools.partial(_loaded_step, function, batch)
            with interrupts.deferred():
                results.append(detour.train(step) if tracing.phase is Phase.TRAIN else step())
            self._session.tally.steps_on_driver += tracing.phase is Phase.TRAIN
            if not detour.is_on:
                break
        return len(results), results

    def _why_it_spoils_the_tape(self, whole: WholeStep) -> str | None:
        """A value that a callback's call has changed would be put on record, and then changed again in a replay."""
        if not (self._outer and self.is_recorded):
            return None
        metrics = {id(raw(variable)) for variable in self.model.metrics_variables}
        is_harmless = metrics.issuperset(map(id, whole.written))
        return None if is_harmless else "a step that changes its variables, in a callback under --checkpoint-dir"

    def _run_traced(self, tracing: ModelTracing, program: Program, batches: Batches) -> tuple[int, Outcome]:
        """How many of the batches were used. A signal stops training sooner."""
        tape = self._tape
        if tape:
            self._meet(tape, tracing, batches.items)
            by_trace = itertools.groupby(batches.items, lambda item: item.whole)
            marks = [mark for whole, items in by_trace for mark in self._marker.marks(whole, (x.batch for x in items))]
            was_sound, tape.is_sound = tape.is_sound, False
        outcome = self._session.run(tracing, program, batches, self._steps[tracing.phase])
        count = outcome.steps
        if tracing.phase is Phase.PREDICT:
            count = next(at for at in itertools.count() if at not in outcome.predictions)
        if tape:
            tape.is_sound = was_sound
            tape.advance(marks[:count], outcome.batch_logs)
        return count, outcome

    def _is_on_tape(self, tape: Tape, tracing: ModelTracing, traced: TracedBatch, starts_epoch: bool) -> bool:
        self._meet(tape, tracing, [traced])
        if tape.skips(traced.batch, lambda: self._marker.marks(traced.whole, [traced.batch])[0]):
            # The pace of steps that are skipped says nothing of real ones.
            self._session.pace(self.model, tracing.phase).steps = 1
            return True
        if tracing.phase is Phase.TRAIN:
            store = self._session.store
            own = [program for program in store.programs if program.step_with(traced.whole, None)]
            tape.save_if_due(starts_epoch, store.pull, own[0].trained_variables if own else [])
        return False

    def _meet(self, tape: Tape, tracing: ModelTracing, traced: Sequence[TracedBatch]) -> None:
        for _, whole in traced:
            if whole not in self._met:
                self._met.add(whole)
                tape.meet(variables_of(tracing, whole))

    def _settle(self) -> None:
        store = self._session.store
        ended = [program for program in store.programs if self._tape or not store.in_loop(program)]
        store.settle(ended, self._spoil_the_tape)

    def _spoil_the_tape(self) -> None:
        if self._tape:
            self._tape.is_sound = False


def _as_trusted(batches: Sequence[SentBatch]) -> Sequence[SentBatch]:
    """Once a pipeline's tail has lost our trust, the driver makes each batch when its turn comes."""
    if batches and isinstance(first := batches[0], Unfinished) and not first.tail.is_trusted:
        return [first.on_driver(), *batches[1:]]
    return batches


def _loaded_step(function: Callable[[Nest], Nest], batch: SentBatch) -> Nest:
    """With the decoding, which a step's time on the hosts includes too."""
    return function([batch.load()])


def _as_typed(logs: Logs, whole: WholeStep) -> Nest:
    """In the step's own dtypes, in which older Keras hands them to the caller of `train_on_batch`."""
    specs = whole.outputs.with_values(whole.output_types)
    own = specs.items() if isinstance(specs, dict) else ()
    dtypes = {name: spec.dtype for name, spec in own if isinstance(spec, tf.TensorSpec) and spec.dtype.is_numeric}
    return {name: tf.cast(np.asarray(value), dtypes[name]) if name in dtypes else value for name, value in logs.items()}


def _as_tensor(output: Nest) -> Nest:
    """A copy: TensorFlow would keep an aligned array, and with it the object store's memory."""
    return tf.constant(copy.copy(output)) if isinstance(output, (np.ndarray, np.generic, bytes)) else output


class _StepFunction:
    """Stands in for a model's step function. What is neither a chunk nor a call's one batch is left to Keras."""

    def __init__(self, of_keras: Callable[[Nest], Nest]) -> None:
        self.of_keras = of_keras

    def __call__(self, given: Chunk | Nest) -> Nest:
        call = current() if blocks.current() else None
        if call and call.in_loop and getattr(call.model, call.phase.function) is self:
            given = list(given)  # type: ignore[arg-type]
            leaves = [leaf for leaf in tf.nest.flatten(given) if leaf is not None]
            if all(hasattr(leaf, "__array__") or tf.is_tensor(leaf) for leaf in leaves):
                batch = TensorBatch(as_tensors(given[0]))
                given = [Chunk(call.phase, [batch])] if batch.rows else given
        chunk = given[0] if isinstance(given, list) else given
        return call.run(chunk) if call and isinstance(chunk, Chunk) else self.of_keras(given)
