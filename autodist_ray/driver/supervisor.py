"""Keeps a run alive: takes snapshots, and after a failure starts again from the last one."""

from __future__ import annotations

import dataclasses
import enum
import logging
from typing import Callable, TypeVar

from autodist_ray.cluster import placement
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.hosts import Request, shapes_wanted
from autodist_ray.cluster.team import Watcher
from autodist_ray.config import FailureConfig, ScalingConfig
from autodist_ray.driver import recovery, startup, state_io
from autodist_ray.driver.recovery import Decision, Hosts
from autodist_ray.driver.startup import Run, Setup
from autodist_ray.engine.protocol import Engine, Outcome, Steps
from autodist_ray.errors import CheckpointError, PlacementError, TrainingError
from autodist_ray.strategy.message import Strategy, rename_hosts

logger = logging.getLogger("autodist_ray")
T = TypeVar("T")


class State(enum.Enum):
    """DOWN -> LOADING -> RUNNING. A retry, or more hosts, leads back to DOWN. Any state can lead to ENDED."""

    DOWN = enum.auto()
    """No runners."""
    LOADING = enum.auto()
    """Runners that do not have the run's state yet."""
    RUNNING = enum.auto()
    ENDED = enum.auto()


class Supervisor:
    def __init__(
        self, setup: Setup, request: Request, strategy: Strategy | None, failure: FailureConfig, first_wait_s: float
    ) -> None:
        self.engine = setup.job.engine
        self.state = State.DOWN
        self.step_count = 0
        self.failures = 0
        self._setup, self._request, self._strategy, self._failure = setup, request, strategy, failure
        self._is_elastic = isinstance(request, ScalingConfig) and request.min_hosts is not None
        self._run: Run | None = None
        self._next_hosts = recovery.hosts_after_failure(self._is_elastic)
        self._why_ended = ""
        self._snapshot: state_io.Snapshot | None = None
        self._journal: list[Callable[[Run], object]] = []
        """What has changed the state since the snapshot."""
        self._connection = Connection(sum(cpus for cpus, _ in shapes_wanted(request)))
        self._first_wait_s = 0 if self._connection.is_local else first_wait_s
        try:
            self.guarded(lambda run: None)
            self._take_snapshot()
        except BaseException:
            self.close()
            raise

    @property
    def run(self) -> Run:
        """The latest run. It stays readable after the end."""
        assert self._run is not None
        return self._run

    def guarded(self, action: Callable[[Run], T], needs_state: bool = True) -> T:
        """Do something with the run, starting it again while tries are left. Failing for good frees everything."""
        if self.state is State.ENDED:
            raise TrainingError(f"This trainer {self._why_ended}. Make a new one, and restore a checkpoint.")
        while True:
            try:
                if self.state is State.DOWN:
                    self._start()
                if self.state is State.LOADING and needs_state:
                    self._load()
                return action(self.run)
            except BaseException as error:
                decision = recovery.decide(error, self.failures, self._failure.max_failures)
                if decision is Decision.END:
                    self.close(recovery.why_ended(error))
                if decision is not Decision.RETRY:
                    raise
                self.failures += 1
                step = self._snapshot.header.step if self._snapshot else 0
                tries = f"{self.failures} of {self._failure.max_failures}"
                logger.warning("Failure %s; going back to step %d. %s", tries, step, error)
                self._stop()

    def change(self, action: Callable[[Run], T]) -> T:
        """`guarded`, for an action that changes the state and so must be repeated after going back."""
        result = self.guarded(action)
        if self._snapshot:
            self._journal.append(action)
        return result

    def train(self, steps: Steps, watcher: Watcher | None = None) -> dict[str, Outcome]:
        """By host. Steps, rows and intervals cover the whole stretch."""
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
        """Check `source` first. If this raises, the state is the old one, or the trainer has ended."""
        header = source.header
        if self._snapshot:
            source = state_io.Snapshot(header, source.stream({entry.key for entry in header.entries}))
        if header.assets and list(header.assets) != list(self.run.assets):
            # They are constants of the traced step.
            self._setup = dataclasses.replace(self._setup, assets=header.assets)
            self._stop()

        def load(run: Run) -> None:
            self.state = State.LOADING
            state_io.load(run, source)
            self.state, self.step_count = State.RUNNING, header.step

        try:
            self.guarded(load, needs_state=False)
        except CheckpointError:
            self.close("was shut down because a checkpoint changed while it was being restored")
            raise
        if isinstance(source, state_io.Snapshot):
            self._snapshot, self._journal = source, []

    def close(self, why: str = "has been shut down") -> None:
        if self.state is not State.ENDED:
            self._why_ended, self._snapshot, self._journal = why, None, []
            try:
                self._stop()
            finally:
                self.state = State.ENDED
                self._connection.close()

    def _stretch(self, steps: Steps, watcher: Watcher | None) -> Callable[[Run], dict[str, Outcome]]:
        def train(run: Run) -> dict[str, Outcome]:
            results = run.team.gather(run.team.submit_everywhere(Engine.train, steps), watcher)
            outcomes = {host.name: result for host, result in zip(run.team.hosts, results) if result is not None}
            self.step_count += outcomes[run.team.hosts[run.lead].name].steps
            return outcomes

        return train

    def _steps_to_snapshot(self) -> int:
        assert self._snapshot
        return max(self._snapshot.header.step + self._failure.snapshot_every - self.step_count, 0)

    def _take_snapshot(self) -> None:
        if self._failure.max_failures:
            take = lambda run: state_io.Snapshot(*state_io.capture(run, self.engine, self.step_count))
            self._snapshot, self._journal = self.guarded(take), []

    def _look_for_hosts(self) -> None:
        if self._is_elastic and placement.has_room_beside(self._request, self.run.team.hosts):
            logger.warning("More hosts have room; going on with them from step %d.", self.step_count)
            self._stop()
            self._next_hosts = Hosts.ANY
            self.guarded(lambda run: None)

    def _stop(self) -> None:
        if self.state in (State.LOADING, State.RUNNING):
            self.state = State.DOWN
            self.run.team.close()

    def _start(self) -> None:
        if self._run is None:
            self._run = startup.start(placement.reserve(self._request, self._first_wait_s), self._setup, self._strategy)
            self._setup = dataclasses.replace(self._setup, assets=self._run.assets)
        else:
            wanted, self._next_hosts = self._next_hosts, recovery.hosts_after_failure(self._is_elastic)
            self._run = self._start_again(self._run, wanted)
        self.state = State.LOADING

    def _load(self) -> None:
        if self._snapshot:
            try:
                state_io.load(self.run, self._snapshot)
            except CheckpointError as error:
                raise CheckpointError(f"The snapshot to go back to is lost, so restore a checkpoint. {error}") from None
            self.step_count = self._snapshot.header.step
            for action in self._journal:
                action(self.run)
        self.state = State.RUNNING

    def _start_again(self, before: Run, wanted: Hosts) -> Run:
        hosts, wait_s, reserved = tuple(before.team.hosts), self._failure.timeout_s, None
        try:
            if wanted is not Hosts.ANY:
                reserved = placement.reserve(hosts, wait_s if wanted is Hosts.SAME else 0)
        except PlacementError:
            if wanted is Hosts.SAME:
                raise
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
    return after._replace(
        steps=before.steps + after.steps,
        value=before.value if after.value is None else after.value,
        rows=before.rows + after.rows,
        intervals={rank: [*before.intervals.get(rank, ()), *own] for rank, own in after.intervals.items()},
    )
