"""Keeps a run alive: takes snapshots, and after a failure starts again from the last one."""

from __future__ import annotations

import logging
from typing import Any, Callable, TypeVar

from autodist_ray.cluster import placement
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.hosts import Request, shapes_wanted
from autodist_ray.cluster.team import Watcher
from autodist_ray.config import FailureConfig, ScalingConfig
from autodist_ray.driver import startup, state_io
from autodist_ray.driver.startup import Run, Setup
from autodist_ray.engine.protocol import Outcome, Steps
from autodist_ray.errors import CheckpointError, PlacementError, TrainingError
from autodist_ray.strategy.message import Strategy, rename_hosts

logger = logging.getLogger("autodist_ray")
T = TypeVar("T")


class Supervisor:
    def __init__(
        self, setup: Setup, request: Request, strategy: Strategy | None, failure: FailureConfig, first_wait_s: float
    ) -> None:
        self.engine = setup.job.engine
        self.step_count = 0
        self.failures = 0
        self.run: Run
        """The latest run. It stays readable after the end."""
        self._setup, self._request, self._strategy, self._failure = setup, request, strategy, failure
        self._is_up = False
        self._ended: str | None = None
        self._snapshot: state_io.Snapshot | None = None
        self._journal: list[Callable[[Run], Any]] = []
        """What has changed the state since the snapshot."""
        self._wants_more_hosts = False
        self._connection = Connection(sum(cpus for cpus, _ in shapes_wanted(request)))
        self._first_wait_s = 0 if self._connection.is_local else first_wait_s
        try:
            self.guarded(lambda run: None)
            self._take_snapshot()
        except BaseException:
            self.close()
            raise

    def guarded(self, action: Callable[[Run], T]) -> T:
        """Do something with the run, starting it again while tries are left. Failing for good frees everything."""
        if self._ended:
            raise TrainingError(f"This trainer {self._ended}. Make a new one, and restore a checkpoint.")
        while True:
            try:
                if not self._is_up:
                    self._start()
                return action(self.run)
            except CheckpointError:
                raise
            except TrainingError as error:
                if self.failures >= self._failure.max_failures:
                    self.close(f"was shut down by an earlier failure ({str(error).splitlines()[0]})")
                    raise
                self.failures += 1
                step = self._snapshot.header.step if self._snapshot else 0
                logger.warning(
                    "Failure %d of %d; going back to step %d. %s",
                    self.failures,
                    self._failure.max_failures,
                    step,
                    error,
                )
                self._stop()
            except BaseException as error:
                self.close(f"was shut down by an earlier {type(error).__name__}")
                raise

    def change(self, action: Callable[[Run], T]) -> T:
        """`guarded`, for an action that changes the state and so must be repeated after going back."""
        result = self.guarded(action)
        if self._snapshot:
            self._journal.append(action)
        return result

    def train(self, steps: Steps, watcher: Watcher | None = None) -> dict[str, Outcome]:
        """By host. Steps, rows and spans cover the whole stretch."""
        total: dict[str, Outcome] = {}
        while True:
            length = min(steps.length, self._steps_to_snapshot()) if self._snapshot else steps.length
            outcomes = self.change(self._stretch(steps._replace(length=length), watcher))
            total = {host: _joined(total.get(host), outcome) for host, outcome in outcomes.items()}
            if self._snapshot and self._steps_to_snapshot() <= 0:
                self._take_snapshot()
                self._look_for_hosts()
            steps = steps._replace(length=steps.length - length, fresh=False)
            if not steps.length or any(outcome.ended for outcome in outcomes.values()):
                return total

    def restore(self, source: state_io.Source) -> None:
        """Check `source` first: once its values start to arrive, the old ones are gone."""
        try:
            self.guarded(lambda run: state_io.load(run, source))
        except CheckpointError:
            if self._snapshot:
                self._stop()
            else:
                self.close("was shut down because a checkpoint changed while it was being restored")
            raise
        self.step_count = source.header.step
        if self._snapshot:
            keys = {entry.key for entry in source.header.entries}
            self._snapshot, self._journal = state_io.Snapshot(source.header, source.stream(keys)), []

    def close(self, why: str = "has been shut down") -> None:
        if not self._ended:
            self._ended, self._snapshot, self._journal = why, None, []
            try:
                self._stop()
            finally:
                self._connection.close()

    def _stretch(self, steps: Steps, watcher: Watcher | None) -> Callable[[Run], dict[str, Outcome]]:
        def train(run: Run) -> dict[str, Outcome]:
            results = run.team.everywhere("train", steps, watcher=watcher)
            self.step_count += results[run.lead].steps
            return {host.name: result for host, result in zip(run.team.hosts, results) if result is not None}

        return train

    def _steps_to_snapshot(self) -> int:
        assert self._snapshot
        return max(self._snapshot.header.step + self._failure.snapshot_every - self.step_count, 0)

    def _take_snapshot(self) -> None:
        if self._failure.max_failures:
            take = lambda run: state_io.Snapshot(*state_io.capture(run, self.engine, self.step_count))
            self._snapshot, self._journal = self.guarded(take), []

    @property
    def _is_elastic(self) -> bool:
        return isinstance(self._request, ScalingConfig) and self._request.min_hosts is not None

    def _look_for_hosts(self) -> None:
        if self._is_elastic and placement.has_room_beside(self._request, self.run.team.hosts):
            logger.warning("More hosts have room; going on with them from step %d.", self.step_count)
            self._stop()
            self._wants_more_hosts = True
            self.guarded(lambda run: None)

    def _stop(self) -> None:
        if self._is_up:
            self._is_up = False
            self.run.team.close()

    def _start(self) -> None:
        before = getattr(self, "run", None)
        if before is None:
            self.run = startup.start(placement.reserve(self._request, self._first_wait_s), self._setup, self._strategy)
        else:
            self.run = self._start_again(before)
        self._is_up = True
        if self._snapshot:
            state_io.load(self.run, self._snapshot)
            self.step_count = self._snapshot.header.step
            for action in self._journal:
                action(self.run)

    def _start_again(self, before: Run) -> Run:
        """On hosts like the last ones with the same strategy; failing that, on what there is, with a new one."""
        hosts, wait_s = tuple(before.team.hosts), self._failure.timeout_s
        wider, self._wants_more_hosts = self._wants_more_hosts, False
        try:
            reserved = None if wider else placement.reserve(hosts, 0 if self._is_elastic else wait_s)
        except PlacementError:
            if not self._is_elastic:
                raise
            reserved = None
        if reserved is None:
            prefer = [host.node.address for host in hosts]
            return startup.start(placement.reserve(self._request, wait_s, prefer), self._setup, None)
        names = {old.name: new.name for old, new in zip(hosts, reserved.hosts)}
        run = startup.start(reserved, self._setup, rename_hosts(before.strategy, names))
        run.reasons = before.reasons
        return run


def _joined(before: Outcome | None, after: Outcome) -> Outcome:
    if before is None:
        return after
    spans = {rank: [*before.spans.get(rank, ()), *own] for rank, own in after.spans.items()}
    value = before.value if after.value is None else after.value
    return after._replace(steps=before.steps + after.steps, value=value, rows=before.rows + after.rows, spans=spans)
