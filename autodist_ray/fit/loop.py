"""The loop over epochs."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Sequence

from autodist_ray import checks
from autodist_ray.driver import averages
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.engine.protocol import Logs
from autodist_ray.errors import ConfigError
from autodist_ray.fit import epochs
from autodist_ray.fit.progress import Display

if TYPE_CHECKING:
    from autodist_ray.fit.records import Record


@dataclass(frozen=True)
class FitOptions:
    epochs: int
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    callbacks: Sequence[Any] | None = None
    verbose: bool = False
    validates: bool = True
    is_last: bool = True
    """False if more epochs of the same fit will follow, as in a Tune trial."""

    def check(self, supervisor: Supervisor) -> None:
        checks.whole_number("epochs", self.epochs, 1)
        for name in ("steps_per_epoch", "validation_steps"):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), 1)
        if self.steps_per_epoch is None and supervisor.run.description.is_endless:
            raise ConfigError("The training data never ends, so an epoch needs steps_per_epoch.")
        given = self.callbacks or []
        if not isinstance(given, (list, tuple)) or not all(hasattr(each, "on_epoch_end") for each in given):
            raise ConfigError(f"callbacks must be a list of keras.callbacks.Callback, not {checks.brief(given)}.")


def fit(supervisor: Supervisor, plan: FitOptions, get_model: Callable[[], Any], record: Record | None) -> Logs:
    """Returns the last epoch's metrics."""
    first, description = len(record.history) if record else 0, supervisor.run.description
    steps = plan.steps_per_epoch or description.steps_per_epoch
    listeners = None
    if plan.callbacks:
        # Keras is slow to import, and the driver needs it for nothing else.
        from autodist_ray.fit.keras_bridge import Listeners

        listeners = Listeners(plan.callbacks, supervisor, get_model, {"epochs": plan.epochs, "steps": steps})
    display, logs = Display(first, plan.epochs, steps, plan.verbose), {}
    try:
        for index in range(first, plan.epochs):
            display.begin(index + 1)
            if listeners:
                listeners.begin_epoch(index)
            start = time.monotonic()
            epoch = epochs.train(supervisor, plan.steps_per_epoch, display.watch)
            rows_per_s, logs = epoch.rows / (time.monotonic() - start), epoch.metrics
            if description.has_validation and plan.validates:
                validated = epochs.validate(supervisor, plan.validation_steps, in_fit=True)
                logs.update({f"val_{name}": value for name, value in validated.items()})
            stop = listeners is not None and listeners.end_epoch(index, logs)
            display.end(index + 1, epoch.steps, logs, rows_per_s)
            if record:
                record.add({**logs, "epoch": index + 1, "step": supervisor.step_count, "rows_per_s": rows_per_s})
            if stop:
                break
    finally:
        display.close()
    changed = plan.is_last and averages.adopt(supervisor)
    changed |= listeners is not None and listeners.end(logs)
    if record:
        record.finish(changed)
    return logs
