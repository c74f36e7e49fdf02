"""Keeps variables on the driver equal to one run's on the hosts, and moves a value only when it is needed.

Each variable is in one state, which says where its newest value is:

                  the script reads or writes it
           BOTH  ─────────────────────────────▶  DRIVER
            │ ▲  ◀─────────────────────────────
            │ │    `push`, before the next chunk
    a chunk │ │ it is fetched: just before the script uses it, or by `pull`
  writes it ▼ │
           HOSTS

A variable's use is seen only inside `Mirror.watching()`. There the script cannot reach the driver's value of a variable
that is in `HOSTS`, as that is fetched first.
"""

from __future__ import annotations

import contextlib
import enum
import os
from typing import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat import watching
from autodist_ray.driver import interrupts, summaries
from autodist_ray.driver.recovery.changes import Change, Write
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.errors import UnsupportedError
from autodist_ray.model import memory
from autodist_ray.model.arrays import view
from autodist_ray.protocol.messages import Outcome, Steps
from autodist_ray.protocol.step_info import StepInfo

_METRIC = "metric/"


class Newest(enum.Enum):
    """Where a variable's newest value is."""

    BOTH = enum.auto()
    """The mirror keeps the tensor that both have. It shares the variable's memory."""
    DRIVER = enum.auto()
    """The script may have changed it. The mirror keeps the hosts' tensor, to tell whether it has."""
    HOSTS = enum.auto()
    """The driver's variable has an old value, and the mirror keeps none."""


class Mirror:
    """`variables` are by their key in the state. Call `push` and `ask` before a chunk, and `take` after it.

    If variables may have been used outside `watching()`, call `mark_maybe_dirty`.
    """

    def __init__(
        self, supervisor: Supervisor, variables: Mapping[str, tf.Variable], metrics: Sequence[tf.Variable]
    ) -> None:
        self._supervisor = supervisor
        self._version = supervisor.version
        self._variables = {**variables, **{f"{_METRIC}{n}": variable for n, variable in enumerate(metrics)}}
        self._process = os.getpid()
        self._state_keys = set(variables)
        self._metric_shapes = [variable.shape for variable in metrics]
        self._newest = dict.fromkeys(self._variables, Newest.BOTH)
        self._on_hosts = self.values()
        """The hosts' value of each variable that is not in `HOSTS`."""
        self._arrived: dict[str, np.ndarray] = {}
        """Metrics in `HOSTS` whose values came with a chunk, and so need no call to fetch."""
        self._read_groups: set[str] = set()
        self._metric_state: dict[int, np.ndarray] = {}
        self._is_busy = False
        self._sends_all_metrics = False
        self.on_fetch: Callable[[tf.Variable], None] | None = None
        """Told of each variable that has just taken the hosts' value."""

    @property
    def is_behind(self) -> bool:
        """Whether some value can be had only from the hosts."""
        return bool(self.only_on_hosts()) or self._version != self._supervisor.version

    def only_on_hosts(self) -> dict[str, tf.Variable]:
        return {key: self._variables[key] for key in self._keys_in(Newest.HOSTS) if key not in self._arrived}

    def has_changed_here(self, among: Container[int]) -> bool:
        """Whether `push` would send a variable whose `id` is among these."""
        return any(self._has_changed(key) for key in self._keys_in(Newest.DRIVER) if id(self._variables[key]) in among)

    def unchanged(self, among: Container[int]) -> dict[str, tf.Variable]:
        """The variables of the state with those `id`s whose value is the same here and on the hosts."""
        keys = [key for key, own in self._variables.items() if key in self._state_keys and id(own) in among]
        known = [key for key in keys if self._newest[key] is not Newest.HOSTS]
        return {key: self._variables[key] for key in known if not self._has_changed(key)}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return watching.watched(self._variables, self._on_use)

    def values(self) -> dict[str, tf.Tensor]:
        return {key: variable.value() for key, variable in self._variables.items()}

    def assign(self, values: Mapping[str, tf.Tensor]) -> None:
        """As the script might."""
        for key, value in values.items():
            self._variables[key].assign(value)

    def give_up(self, values: Mapping[int, tf.Tensor]) -> None:
        """The hosts are lost: go back to earlier `values`, by `id`, so that all are of one step."""
        self._newest = dict.fromkeys(self._variables, Newest.DRIVER)
        self._arrived = {}
        self._version = self._supervisor.version
        for variable in self._variables.values():
            variable.assign(values[id(variable)])

    def mark_maybe_dirty(self) -> None:
        self._newest.update(dict.fromkeys(self._keys_in(Newest.BOTH), Newest.DRIVER))

    def mark_stale(self, keys: Iterable[str] | None = None) -> None:
        """The hosts have changed those variables, and nothing else. Default: all."""
        self._version = self._supervisor.version
        self._read_groups = set()
        for key in self._state_keys.intersection(self._state_keys if keys is None else keys):
            self._newest[key] = Newest.HOSTS
            self._on_hosts.pop(key, None)

    def take(self, outcome: Outcome, changed: Iterable[str]) -> None:
        """After a chunk, in which the hosts have changed those variables and the metrics."""
        metric_state = outcome.metric_state
        self.mark_stale(changed)
        fits = (shape.is_compatible_with(values.shape) for shape, values in zip(self._metric_shapes, metric_state))
        if len(metric_state) == len(self._metric_shapes) and all(fits):
            self._arrived = {f"{_METRIC}{n}": values for n, values in enumerate(metric_state)}
            self._newest.update(dict.fromkeys(self._arrived, Newest.HOSTS))
        summaries.write(outcome.summaries)

    def push(self) -> None:
        """Send what has been changed here. The metrics wait for `ask`."""
        with self.unwatched():
            now = {key: self._variables[key].value() for key in self._keys_in(Newest.DRIVER)}
            changed = {key: view(value) for key, value in now.items() if _differ(value, self._on_hosts[key])}
            for key in changed.keys() - self._state_keys:
                self._metric_state[int(key[len(_METRIC) :])] = changed.pop(key)
            self._on_hosts.update(now)
            self._newest.update(dict.fromkeys(now, Newest.BOTH))
            self._write(changed)

    def fill(self, write: Change[None], from_hosts: Collection[str]) -> None:
        """For a new run: `write` gives it the values that it still lacks. Those `from_hosts` are newer than here."""
        self._supervisor.change(write)
        self.mark_stale(from_hosts)
        if from_hosts:
            self._supervisor.take_snapshot()
        else:
            self.use_as_snapshot()

    def resend_metrics(self) -> None:
        """For where the hosts' metrics may not be what they last reported."""
        self._sends_all_metrics = True

    def ask(self, steps: Steps) -> Steps:
        """Before a chunk: add the metrics that were changed here, and ask for the hosts' metrics and summaries."""
        if self._sends_all_metrics:
            with self.unwatched():
                self._fetch(list(self._arrived))
                keys = (f"{_METRIC}{number}" for number in range(len(self._metric_shapes)))
                self._metric_state = {number: view(self._variables[key].value()) for number, key in enumerate(keys)}
        taken, self._metric_state, self._sends_all_metrics = self._metric_state, {}, False
        return steps._replace(
            takes_summaries=watching.summary_writer() is not None, takes_metric_state=True, metric_state=taken
        )

    def pull(self, among: Container[int] | None = None, but_for: Container[str] = ()) -> None:
        """Bring every variable up to date, or those whose `id` is `among` these. `but_for` has keys to leave."""
        with self.unwatched(), interrupts.deferred():
            keys = [key for key in self._keys_in(Newest.HOSTS) if key not in but_for]
            self._fetch({key for key in keys if among is None or id(self._variables[key]) in among})

    def receive(self, values: dict[str, np.ndarray]) -> None:
        """The hosts' values of variables in `HOSTS`. It empties `values`, so that each array can be freed at once."""
        with self.unwatched():
            for key in list(values):
                variable = self._variables[key]
                memory.assign(variable, values.pop(key))
                self._on_hosts[key] = variable.value()
                self._newest[key] = Newest.BOTH
                if self.on_fetch:
                    self.on_fetch(variable)

    def disown(self, keys: Iterable[str]) -> None:
        """Another run has taken their values over, and this one will take no further step."""
        self._newest.update(dict.fromkeys(keys, Newest.BOTH))

    def use_as_snapshot(self) -> None:
        """If every variable is up to date, their values are what the run goes back to after a failure."""
        if not self.is_behind:
            known = {key: self._on_hosts[key] for key in self._state_keys}
            self._supervisor.snapshot_from_driver(known.keys(), lambda key: view(known[key]))

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """This thread reaches the variables as they are, and other threads wait for it."""
        # A variable may be used while a function is being traced.
        with self._supervisor.lock, tf.init_scope():
            if self._version != self._supervisor.version:
                self.mark_stale()
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                self._is_busy = was_busy

    def _has_changed(self, key: str) -> bool:
        return _differ(watching.unseen_value(self._variables[key]), self._on_hosts[key])

    def _keys_in(self, state: Newest) -> list[str]:
        return [key for key, own in self._newest.items() if own is state]

    def _write(self, tensors: Mapping[str, np.ndarray]) -> None:
        if tensors:
            try:
                self._supervisor.change(Write(tensors))
            finally:
                self._version = self._supervisor.version

    def _on_use(self, key: str) -> None:
        if os.getpid() != self._process:
            # A fork has no connection to Ray, and its copy of the lock may be held for good.
            if self._newest[key] is Newest.HOSTS:
                raise UnsupportedError(
                    f"A forked process reads {self._variables[key].name}, whose value is on the hosts. "
                    "Read it before the fork, or use threads in place of processes."
                )
            return
        with self._supervisor.lock:
            if self._is_busy:
                return
            if self._newest[key] is Newest.HOSTS or self._version != self._supervisor.version:
                with self.unwatched():
                    self._fetch(self._along_with(key) if self._newest[key] is Newest.HOSTS else ())
            self._newest[key] = Newest.DRIVER

    def _along_with(self, key: str) -> Collection[str]:
        """Whoever uses a second weight is likely to use all, and one call costs less than many."""
        group = _group(key)
        if group in self._read_groups:
            return {other for other in self._keys_in(Newest.HOSTS) if _group(other) == group}
        self._read_groups.add(group)
        return {key}

    def _fetch(self, keys: Collection[str]) -> None:
        remote = {key for key in keys if key not in self._arrived}
        values = self._supervisor.tensors(remote.__contains__, maps_all=True) if remote else {}
        values.update({key: self._arrived.pop(key) for key in keys if key not in remote})
        self.receive(values)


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
    if first.ctypes.data == second.ctypes.data:
        return False
    return not np.array_equal(first.reshape(-1).view(np.uint8), second.reshape(-1).view(np.uint8))
