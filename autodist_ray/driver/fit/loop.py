"""The epochs of `TFTrainer.fit`, with their callbacks, validation and checkpoints."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Iterator, Sequence

from autodist_ray.common import checks
from autodist_ray.common.log import logger
from autodist_ray.driver import interrupts
from autodist_ray.driver.fit import epochs
from autodist_ray.driver.fit.progress import Display
from autodist_ray.driver.hosting import State
from autodist_ray.driver.state import averages
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.driver.training import Training
from autodist_ray.errors import AutodistRayError, CheckpointError, ConfigError
from autodist_ray.protocol.messages import Logs, Phase

if TYPE_CHECKING:
    import keras

    from autodist_ray.driver.fit.listeners import Listeners
    from autodist_ray.driver.fit.records import Record


@dataclass(frozen=True)
class FitOptions:
    epochs: int
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    callbacks: Sequence[keras.callbacks.Callback] | None = None
    verbose: bool = False
    checkpoint_every_steps: int | None = None
    validates: bool = True
    is_last: bool = True
    """False if more epochs of the same fit will follow, as in a Tune trial."""

    def check(self, supervisor: Supervisor) -> None:
        checks.whole_number("epochs", self.epochs, 1)
        for name in ("steps_per_epoch", "validation_steps", "checkpoint_every_steps"):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), 1)
        if self.steps_per_epoch is None and supervisor.run.description.is_endless:
            raise ConfigError("The training data never ends, so an epoch needs steps_per_epoch.")
        given = self.callbacks or []
        if not isinstance(given, (list, tuple)) or not all(hasattr(each, "on_epoch_end") for each in given):
            raise ConfigError(f"callbacks must be a list of keras.callbacks.Callback, not {checks.brief(given)}.")


class Fit:
    """Call `epoch` until it `is_over`, and then `end`."""

    def __init__(self, training: Training, plan: FitOptions, record: Record | None, first: int = 0) -> None:
        self._supervisor, self._plan, self._record = training.supervisor, plan, record
        self._index, self._resumed_steps = (record.epochs_done, record.epoch_steps) if record else (first, 0)
        self._first_epoch, self._first_step = self._index, self._supervisor.step_count - self._resumed_steps
        self._logs: Logs = {}
        self._listeners: Listeners | None = None
        description = self._supervisor.run.description
        steps = plan.steps_per_epoch or description.steps_per_epoch
        if description.is_compiled and description.has_only_arrays:
            logger.warning(
                "data_creator returned arrays, so every replica takes all of their rows at each step, and an epoch is "
                "one step. For Keras's batches, call model.fit(x, y) inside autodist_ray.distribute(), or return a "
                "batched tf.data.Dataset."
            )
        if plan.callbacks:
            from autodist_ray.driver.fit.listeners import Listeners

            params = {"epochs": plan.epochs, "steps": steps, "verbose": int(plan.verbose)}
            with self._keeping_weights():
                self._listeners = Listeners(plan.callbacks, training.model_copy(), params)
                self._index = self._listeners.begin_training() or self._index
        self.display = Display(self._index, plan.epochs, steps, plan.verbose)
        self.is_over = self._index >= plan.epochs

    def epoch(self) -> Logs:
        supervisor, plan, listeners, record = self._supervisor, self._plan, self._listeners, self._record
        every = plan.checkpoint_every_steps
        saving = epochs.Saving(every, record.save_within_epoch) if record and every else None
        with self._keeping_weights():
            self.display.begin(self._index + 1)
            if listeners:
                listeners.tell("on_epoch_begin", self._index, {})
            start, done, self._resumed_steps = time.monotonic(), self._resumed_steps, 0
            epoch = epochs.run_epoch(
                supervisor, Phase.TRAIN, plan.steps_per_epoch, listeners, self.display.watch, saving, done
            )
            rows_per_s, logs = epoch.rows / (time.monotonic() - start), epoch.metrics
            if supervisor.run.description.has_validation and plan.validates:
                validated = epochs.validate(supervisor, plan.validation_steps, True, listeners)
                logs.update({f"val_{name}": value for name, value in validated.items()})
            if listeners:
                listeners.tell("on_epoch_end", self._index, logs)
            self._index, self._logs = self._index + 1, logs
            self.display.end(self._index, epoch.steps, logs, rows_per_s)
            if record:
                record.add({**logs, "epoch": self._index, "step": supervisor.step_count, "rows_per_s": rows_per_s})
        self.is_over = self._index >= plan.epochs or bool(listeners and listeners.stops(Phase.TRAIN))
        return logs

    def end(self) -> Logs:
        """Returns the last epoch's metrics."""
        before = self._supervisor.version
        with self._keeping_weights():
            if self._plan.is_last:
                averages.adopt(self._supervisor)
            if self._listeners:
                self._listeners.tell("on_train_end", self._logs)
        if self._record:
            self._record.finish(self._supervisor.version != before)
        return self._logs

    def save_unfinished(self) -> None:
        """Wherever the fit was stopped. An epoch whose steps were all taken counts, without its metrics."""
        supervisor, record = self._supervisor, self._record
        if record and record.has_place and supervisor.state is not State.ENDED:
            is_own = record.epochs_done > self._first_epoch
            steps = supervisor.step_count - (record.history[-1]["step"] if is_own else self._first_step)
            if steps and (supervisor.has_ended_pass or steps == self._plan.steps_per_epoch):
                record.note({"epoch": record.epochs_done + 1, "step": supervisor.step_count})
                steps = 0
            record.save_within_epoch(steps)

    @contextlib.contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """A callback's exception, and Ctrl-C between calls, free the hosts as a step's does."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, AutodistRayError):
                with contextlib.suppress(CheckpointError):  # The state then stays where it is.
                    self._supervisor.park()
            raise


def fit(training: Training, plan: FitOptions, record: Record | None) -> Logs:
    """Returns the last epoch's metrics."""
    with interrupts.ending_gently():
        running = Fit(training, plan, record)
        try:
            with contextlib.closing(running.display):
                while not running.is_over:
                    running.epoch()
            return running.end()
        except interrupts.Terminated:
            running.save_unfinished()
            raise
