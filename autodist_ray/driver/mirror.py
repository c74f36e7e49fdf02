"""Keeps variables on the driver equal to the hosts', and moves a value only when it is used or has been changed."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat import watching
from autodist_ray.driver import interrupts
from autodist_ray.driver.state import state_io
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.messages import Outcome, Steps
from autodist_ray.protocol.step_info import StepInfo
from autodist_ray.runtime import summaries
from autodist_ray.runtime.state import memory
from autodist_ray.runtime.sync.bridge import view

_METRIC = "metric/"


class Mirror:
    """`variables` are by their key in the state. Call `push` and `ask` before a chunk, and `take` after it.

    Use of a variable is seen only inside `watching()`. After any outside it, call `suspect_all`.
    """

    def __init__(
        self, supervisor: Supervisor, variables: Mapping[str, tf.Variable], metrics: Sequence[tf.Variable]
    ) -> None:
        self._supervisor, self._version = supervisor, supervisor.version
        self._variables = {**variables, **{f"{_METRIC}{n}": variable for n, variable in enumerate(metrics)}}
        self._process = os.getpid()
        self._state_keys, self._metric_shapes = set(variables), [variable.shape for variable in metrics]
        self._known = self.values()
        """The hosts' value of each variable that is not stale. It shares the variable's memory until either changes."""
        self._stale: set[str] = set()
        self._arrived: dict[str, np.ndarray] = {}
        """Stale variables whose values came with a chunk."""
        self._used: set[str] = set()
        self._read_groups: set[str] = set()
        self._metric_state: dict[int, np.ndarray] = {}
        self._is_busy = self._sends_all_metrics = False
        self.on_fetch: Callable[[tf.Variable], None] | None = None
        """Told of each variable that has just taken the hosts' value."""

    @property
    def is_behind(self) -> bool:
        return bool(self._stale - set(self._arrived)) or self._version != self._supervisor.version

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return watching.watched(self._variables, self._on_use)

    def values(self) -> dict[str, tf.Tensor]:
        return {key: variable.value() for key, variable in self._variables.items()}

    def give_up(self, values: Mapping[str, tf.Tensor]) -> None:
        """The hosts are lost: go back to earlier `values`, so that the variables are not of different steps."""
        self._stale, self._arrived, self._version = set(), {}, self._supervisor.version
        self.assign(values)

    def assign(self, values: Mapping[str, tf.Tensor]) -> None:
        """As the script might."""
        for key, value in values.items():
            self._variables[key].assign(value)

    def suspect_all(self) -> None:
        self._used = set(self._known)

    def mark_stale(self, keys: Iterable[str] | None = None) -> None:
        """Default: all."""
        self._version, self._read_groups = self._supervisor.version, set()
        for key in self._state_keys.intersection(self._state_keys if keys is None else keys):
            self._stale.add(key)
            self._known.pop(key, None)

    def take(self, outcome: Outcome, changed: Iterable[str]) -> None:
        """After a chunk, in which the hosts have changed those variables and nothing else."""
        metric_state = outcome.metric_state
        self.mark_stale(changed)
        fits = (shape.is_compatible_with(values.shape) for shape, values in zip(self._metric_shapes, metric_state))
        if len(metric_state) == len(self._metric_shapes) and all(fits):
            self._arrived = {f"{_METRIC}{n}": values for n, values in enumerate(metric_state)}
            self._stale.update(self._arrived)
        summaries.write(outcome.summaries)

    def push(self) -> None:
        """Send what has been changed here. The metrics wait for `ask`."""
        with self._own_turn():
            used, self._used = self._used - self._stale, set()
            now = {key: self._variables[key].value() for key in used}
            changed = {key: view(value) for key, value in now.items() if _differ(value, self._known[key])}
            for key in changed.keys() - self._state_keys:
                self._metric_state[int(key[len(_METRIC) :])] = changed.pop(key)
            self._known.update(now)
            self._write(changed)

    def send(self, keys: Iterable[str]) -> None:
        """For variables that the hosts were sent without their values. After `rest`, a snapshot has those already."""
        if tensors := {key: view(self._known[key]) for key in keys}:
            self._supervisor.guarded(lambda run: state_io.write_tensors(run, tensors))

    def resend_metrics(self) -> None:
        """For where the hosts' metrics may not be what they last reported."""
        self._sends_all_metrics = True

    def ask(self, steps: Steps) -> Steps:
        """Before a chunk: add the metrics that were changed here, and ask for the hosts' metrics and summaries."""
        if self._sends_all_metrics:
            with self._own_turn():
                self._fetch(list(self._arrived))
                keys = (f"{_METRIC}{number}" for number in range(len(self._metric_shapes)))
                self._metric_state = {number: view(self._variables[key].value()) for number, key in enumerate(keys)}
        taken, self._metric_state, self._sends_all_metrics = self._metric_state, {}, False
        return steps._replace(
            takes_summaries=watching.summary_writer() is not None, takes_metric_state=True, metric_state=taken
        )

    def pull(self, among: Container[int] | None = None) -> None:
        """Bring every variable up to date, or those whose `id` is `among` these."""
        with self._own_turn(), interrupts.deferred():
            self._fetch({key for key in self._stale if among is None or id(self._variables[key]) in among})

    def rest(self) -> None:
        """If every variable is up to date, their values are what the run goes back to after a failure."""
        if not self.is_behind:
            known = {key: self._known[key] for key in self._state_keys}
            self._supervisor.rest_on(known.keys(), lambda key: view(known[key]))

    def _write(self, tensors: Mapping[str, np.ndarray]) -> None:
        if tensors:
            try:
                self._supervisor.write(tensors)
            finally:
                self._version = self._supervisor.version

    def _on_use(self, key: str) -> None:
        if os.getpid() != self._process:
            # A fork has no connection to Ray, and its copy of the lock may be held for good.
            if key in self._stale:
                raise UnsupportedError(
                    f"A forked process reads {self._variables[key].name}, whose value is on the hosts. "
                    "Read it before the fork, or use threads in place of processes."
                )
            return
        with self._supervisor.lock:
            is_current = key not in self._stale and self._version == self._supervisor.version
            if not self._is_busy and not is_current:
                with self._own_turn():
                    self._fetch(self._along_with(key) if key in self._stale else ())
            if not self._is_busy:
                self._used.add(key)

    def _along_with(self, key: str) -> Collection[str]:
        """Whoever uses a second weight is likely to use all, and one call costs less than many."""
        group = _group(key)
        if group in self._read_groups:
            return {other for other in self._stale if _group(other) == group}
        self._read_groups.add(group)
        return {key}

    def _fetch(self, keys: Collection[str]) -> None:
        remote = {key for key in keys if key not in self._arrived}
        values = self._supervisor.tensors(remote.__contains__) if remote else {}
        for key in keys:
            memory.assign(self._variables[key], values.pop(key) if key in remote else self._arrived.pop(key))
            self._known[key] = self._variables[key].value()
            self._stale.discard(key)
            if self.on_fetch:
                self.on_fetch(self._variables[key])

    @contextlib.contextmanager
    def _own_turn(self) -> Iterator[None]:
        """A variable may be used while a function is being traced."""
        with self._supervisor.lock, tf.init_scope():
            if self._version != self._supervisor.version:
                self.mark_stale()
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                self._is_busy = was_busy


def changed_by_training(step: StepInfo, keys: Iterable[str]) -> list[str]:
    weights = {*step.moving, *step.assigned, *(position for info in step.optimizers for position in info.positions)}
    fixed = {f"optimizer/{n}/learning_rate" for n, info in enumerate(step.optimizers) if not info.step_sets_rate}
    of_optimizers = [key for key in keys if key.startswith("optimizer/") and key not in fixed]
    return [*(step.variables[position].key for position in weights), *of_optimizers]


def _group(key: str) -> str:
    return "slots" if "/slot/" in key else key.partition("/")[0]


def _differ(new: tf.Tensor, old: tf.Tensor) -> bool:
    first, second = view(new), view(old)
    if first.shape != second.shape:
        return True
    as_bytes = lambda array: array.reshape(-1).view(np.uint8)
    return first.ctypes.data != second.ctypes.data and not np.array_equal(as_bytes(first), as_bytes(second))
