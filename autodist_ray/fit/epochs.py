"""One epoch, and one validation."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Callable, NamedTuple

from autodist_ray import checks
from autodist_ray.cluster.team import Watcher
from autodist_ray.driver import stretches
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.engine.protocol import FullEngine, Logs, Outcome, Steps, joined
from autodist_ray.errors import ConfigError, UnsupportedError

if TYPE_CHECKING:
    from autodist_ray.fit.listeners import Listeners


class Epoch(NamedTuple):
    metrics: Logs
    steps: int
    rows: int


class Saving(NamedTuple):
    every: int
    save: Callable[[int], None]
    """Gets the steps of the epoch so far."""


def train(
    supervisor: Supervisor,
    limit: int | None,
    watcher: Watcher | None = None,
    listeners: Listeners | None = None,
    saving: Saving | None = None,
    done: int = 0,
) -> Epoch:
    """A pass over the data; or so many steps, going on from where the last ones stopped. `done` resumes an epoch."""
    _check_mergeable(supervisor, "training")
    expected, rows = limit or supervisor.run.description.steps_per_epoch, 0
    while True:
        length = (limit or sys.maxsize) - done
        if saving:
            length = min(length, saving.every - supervisor.step_count % saving.every)
        hooked = listeners if listeners and listeners.training_steps else None
        length = min(length, hooked.training_steps or length) if hooked else length
        is_announced = hooked is not None and done != expected
        if hooked and is_announced:
            hooked.tell("on_train_batch_begin", done, {})
        steps = Steps(length, fresh=not done, to_end=limit is None, measured=True, first=supervisor.step_count)
        outcome = joined([*supervisor.train(listeners.ask(steps) if listeners else steps, watcher).values()])
        assert outcome is not None
        if listeners:
            listeners.take(outcome)
        if hooked and outcome.steps:
            if not is_announced:  # Another replica's shard is longer.
                hooked.tell("on_train_batch_begin", done, {})
            hooked.tell("on_train_batch_end", done + length - 1, dict(outcome.batch_logs))
        done, rows = done + outcome.steps, rows + outcome.rows
        if not done:
            raise ConfigError("The epoch had no data. data_creator must give data that can be read again.")
        if saving and outcome.steps and not outcome.ended and not supervisor.step_count % saving.every:
            saving.save(done)
        if outcome.ended or done == limit or (hooked and hooked.stop_training):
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
    _check_mergeable(supervisor, "validation")
    steps = Steps(limit or sys.maxsize, to_end=limit is None, measured=True)
    if listeners is None:
        return dict(_validate(supervisor, steps, in_fit, None).metrics)
    listeners.begin_validation()
    if listeners.validation_steps:
        steps = _validate_by_batch(supervisor, steps, listeners, listeners.validation_steps)
    logs = dict(_validate(supervisor, steps, in_fit, listeners).metrics)
    listeners.tell("on_test_end", logs)
    return logs


def _validate_by_batch(supervisor: Supervisor, whole: Steps, listeners: Listeners, length: int) -> Steps:
    """Returns what is left to ask for: no step, but the end of the pass."""
    done, expected = 0, supervisor.run.description.validation_steps
    while done < whole.length and not listeners.stop_evaluating:
        is_announced = done != expected
        if is_announced:
            listeners.tell("on_test_batch_begin", done, {})
        steps = whole._replace(length=min(length, whole.length - done), fresh=not done, first=done, pauses=True)
        outcome = _validate(supervisor, steps, True, listeners)
        if outcome.steps:
            if not is_announced:
                listeners.tell("on_test_batch_begin", done, {})
            listeners.tell("on_test_batch_end", done + length - 1, dict(outcome.batch_logs))
        done += outcome.steps
        if outcome.ended:
            break
    return whole._replace(length=0, fresh=not done)


def _validate(supervisor: Supervisor, steps: Steps, in_fit: bool, listeners: Listeners | None) -> Outcome:
    step_info, steps = supervisor.run.description.step, listeners.ask(steps) if listeners else steps
    changes = in_fit and step_info.validation_writes is not None
    kept = [step_info.variables[position].key for position in step_info.validation_writes or () if changes]
    # A pass that is under way must be repeated after going back, like any change.
    perform = supervisor.change if changes or steps.pauses or not steps.fresh else supervisor.guarded
    outcome = perform(lambda run: stretches.answer(run, run.team.submit_everywhere(FullEngine.validate, steps, in_fit)))
    if isinstance(outcome, Exception):
        raise outcome
    if listeners:
        listeners.take(outcome, kept)
    return outcome


def _check_mergeable(supervisor: Supervisor, which: str) -> None:
    if which in supervisor.run.description.unmergeable:
        raise UnsupportedError(supervisor.run.description.unmergeable[which])
