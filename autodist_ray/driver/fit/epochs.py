"""The driver's loop over the steps of one epoch, for training and for validation."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Callable, NamedTuple

from autodist_ray.cluster.team import Watcher
from autodist_ray.common import checks
from autodist_ray.driver.recovery.changes import Validation
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.errors import ConfigError, UnsupportedError
from autodist_ray.protocol.messages import Logs, Outcome, Phase, Steps, joined

if TYPE_CHECKING:
    from autodist_ray.driver.fit.listeners import Listeners


class Epoch(NamedTuple):
    metrics: Logs
    steps: int
    rows: int


class Saving(NamedTuple):
    every: int
    save: Callable[[int], None]
    """Gets the steps of the epoch so far."""


def run_epoch(
    supervisor: Supervisor,
    phase: Phase,
    limit: int | None,
    listeners: Listeners | None = None,
    watcher: Watcher | None = None,
    saving: Saving | None = None,
    done: int = 0,
    in_fit: bool = True,
) -> Epoch:
    """A pass over the data; or so many steps, going on from where the last ones stopped. `done` resumes an epoch.

    It asks for one chunk of steps after another. A chunk ends where a callback or a checkpoint needs the driver.
    """
    description, trains, rows = supervisor.run.description, phase is Phase.TRAIN, 0
    if problem := description.unmergeable.get("training" if trains else "validation"):
        raise UnsupportedError(problem)
    expected = (limit or description.steps_per_epoch) if trains else description.validation_steps
    hooked = listeners if listeners and phase in listeners.batch_steps else None
    while True:
        length = min((limit or sys.maxsize) - done, hooked.batch_steps[phase] if hooked else sys.maxsize)
        if saving:
            length = min(length, saving.every - supervisor.step_count % saving.every)
        if hooked and done != expected:
            hooked.tell(f"on_{phase.value}_batch_begin", done, {})
        first = supervisor.step_count if trains else done
        steps = Steps(length, not done, limit is None, measured=True, first=first, pauses=bool(hooked) and not trains)
        outcome = (
            _train(supervisor, steps, listeners, watcher) if trains else _validate(supervisor, steps, in_fit, listeners)
        )
        if hooked and outcome.steps:
            if done == expected:  # Another replica's shard is longer.
                hooked.tell(f"on_{phase.value}_batch_begin", done, {})
            hooked.tell(f"on_{phase.value}_batch_end", done + length - 1, dict(outcome.batch_logs))
        done, rows = done + outcome.steps, rows + outcome.rows
        if trains and not done:
            raise ConfigError("The epoch had no data. data_creator must give data that can be read again.")
        if saving and outcome.steps and not outcome.ended and not supervisor.step_count % saving.every:
            saving.save(done)
        if outcome.ended or done == limit or (hooked and hooked.stops(phase)):
            if steps.pauses:
                outcome = _validate(supervisor, steps._replace(length=0, fresh=not done, pauses=False), in_fit, hooked)
            return Epoch(dict(outcome.metrics), done, rows)


def validate(
    supervisor: Supervisor, limit: int | None, in_fit: bool = False, listeners: Listeners | None = None
) -> Logs:
    """It changes nothing; but in a fit, as in Keras's, stateful layers and draws go on from where it leaves them."""
    if limit is not None:
        checks.whole_number("The number of validation steps", limit, 1)
    if not supervisor.run.description.has_validation:
        raise ConfigError(
            "There is no validation data. With a compiled model, return (train, validation) from data_creator; "
            "with your own step, pass validation_step and validation_data_creator."
        )
    if listeners:
        listeners.begin_validation()
    logs = run_epoch(supervisor, Phase.TEST, limit, listeners, in_fit=in_fit).metrics
    if listeners:
        listeners.tell("on_test_end", logs)
    return logs


def _train(supervisor: Supervisor, steps: Steps, listeners: Listeners | None, watcher: Watcher | None) -> Outcome:
    outcome = joined([*supervisor.train(listeners.copy.mirror.ask(steps) if listeners else steps, watcher).values()])
    if listeners:
        listeners.copy.mirror.take(outcome, listeners.copy.trained)
    return outcome


def _validate(supervisor: Supervisor, steps: Steps, in_fit: bool, listeners: Listeners | None) -> Outcome:
    step_info, steps = supervisor.run.description.step, listeners.copy.mirror.ask(steps) if listeners else steps
    changes = in_fit and step_info.validation_writes is not None
    kept = [step_info.variables[position].key for position in step_info.validation_writes or () if changes]
    validation, is_change = Validation(steps, in_fit), changes or steps.pauses or not steps.fresh
    outcome = supervisor.change(validation) if is_change else supervisor.guarded(validation.apply)
    if isinstance(outcome, Exception):
        raise outcome
    if listeners:
        listeners.copy.mirror.take(outcome, kept)
    return outcome
