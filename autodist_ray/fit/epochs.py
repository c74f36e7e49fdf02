"""One epoch, and one validation."""

from __future__ import annotations

import sys
from typing import NamedTuple

from autodist_ray import checks
from autodist_ray.cluster.team import Watcher
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.engine.protocol import FullEngine, Logs, Steps
from autodist_ray.errors import ConfigError, UnsupportedError


class Epoch(NamedTuple):
    metrics: Logs
    steps: int
    rows: int


def train(supervisor: Supervisor, steps: int | None, watcher: Watcher | None = None) -> Epoch:
    """A pass over the data; or so many steps, going on from where the last ones stopped."""
    _check_mergeable(supervisor, "training")
    before = supervisor.step_count
    outcomes = supervisor.train(Steps(steps or sys.maxsize, to_end=steps is None, measured=True), watcher).values()
    if supervisor.step_count == before:
        raise ConfigError("The epoch had no data. data_creator must give data that can be read again.")
    return Epoch(dict(next(iter(outcomes)).metrics), supervisor.step_count - before, sum(o.rows for o in outcomes))


def validate(supervisor: Supervisor, steps: int | None, in_fit: bool = False) -> Logs:
    """It changes nothing; but in a fit, as in Keras's, stateful layers go on from where it leaves them."""
    if steps is not None:
        checks.whole_number("The number of validation steps", steps, 1)
    if not supervisor.run.description.has_validation:
        raise ConfigError(
            "There is no validation data. With a compiled model, return (train, validation) from data_creator; "
            "with your own step, pass validation_step and validation_data_creator."
        )
    _check_mergeable(supervisor, "validation")
    changes = in_fit and bool(supervisor.run.description.step.row_states)
    perform = supervisor.change if changes else supervisor.guarded
    by_host = perform(lambda run: run.team.everywhere(FullEngine.validate, steps, changes))
    results = [each for host in by_host for each in host]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return next(result for result in results if isinstance(result, dict))


def _check_mergeable(supervisor: Supervisor, which: str) -> None:
    if which in supervisor.run.description.unmergeable:
        raise UnsupportedError(supervisor.run.description.unmergeable[which])
