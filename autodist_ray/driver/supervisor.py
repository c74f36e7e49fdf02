"""Keeps a run alive: takes snapshots, and after a failure starts again from the last one."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import logging
import threading
from concurrent import futures
from typing import TYPE_CHECKING, Callable, Collection, Iterator, Sequence, TypeVar

import numpy as np

from autodist_ray.checkpoint import mapped
from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.checkpoint.state import Block
from autodist_ray.cluster import devices, placement
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.drains import Drains
from autodist_ray.cluster.hosts import Request, shapes_wanted
from autodist_ray.cluster.survivors import Survivors
from autodist_ray.cluster.team import Watcher
from autodist_ray.config import FailureConfig, ScalingConfig
from autodist_ray.driver import interrupts, recovery, snapshots, startup, state_io, stretches
from autodist_ray.driver.arguments import BUILTIN
from autodist_ray.driver.recovery import Decision, Hosts
from autodist_ray.driver.startup import Run, Setup
from autodist_ray.engine.protocol import Answer, Outcome, Steps
from autodist_ray.errors import AutodistRayError, CheckpointError, TrainingError
from autodist_ray.strategy.message import Strategy

if TYPE_CHECKING:
    from autodist_ray.keras_calls.remote_step import TracedBatch

logger = logging.getLogger("autodist_ray")
T = TypeVar("T")
_CHANGED = "was shut down because a checkpoint changed while it was being restored"


class State(enum.Enum):
    """DOWN -> LOADING -> RUNNING. A retry, more hosts, or parking leads back to DOWN. Any state can lead to ENDED."""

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
        self.version = 0
        """Rises whenever the state may have changed."""
        self.lock = threading.RLock()
        """Held in every call. The thread that reads the data may use the model too."""
        self.writing: futures.Future[None] | None = None
        """The latest save in the background. It needs Ray, but no runner."""
        self._setup, self._request, self._strategy, self._failure = setup, request, strategy, failure
        self._is_elastic = isinstance(request, ScalingConfig) and request.min_hosts is not None
        self._run: Run | None = None
        self._next_hosts = recovery.hosts_after_failure(self._is_elastic)
        self._why_ended = ""
        self._survivors: Survivors | None = None
        self._drains = Drains()
        self._snapshot: state_io.Source | None = None
        self._journal: list[Callable[[Run], object]] = []
        """What has changed the state since the snapshot."""
        self._is_changing = self._is_parked = False
        self._first = 0
        """What the running stretch counts its steps from."""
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
        with self.lock:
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
                    if not self._recovers_from(error):
                        raise

    def change(self, action: Callable[[Run], T]) -> T:
        """`guarded`, for an action that changes the state and so must be repeated after going back."""

        def whole(run: Run) -> T:
            with interrupts.deferred() if self.engine == BUILTIN else contextlib.nullcontext():
                self._is_changing, self.version = True, self.version + 1
                result = action(run)
                if self._snapshot:
                    self._journal.append(action)
                self._is_changing = False
            return result

        return self.guarded(whole)

    def train(
        self,
        steps: Steps,
        watcher: Watcher | None = None,
        batches: Sequence[TracedBatch] = (),
        dealer: stretches.Dealer | None = None,
    ) -> dict[str, Outcome]:
        """By host. Steps, rows and intervals cover the whole stretch. `batches` stand in for the hosts' own data."""
        total: dict[str, Outcome] = {}
        while True:
            self._leave_draining_nodes()
            protects = self._failure.max_failures > 0
            length = min(steps.length, self._steps_to_snapshot()) if protects else steps.length
            outcomes = self.change(self._stretch(steps._replace(length=length), watcher, batches[:length], dealer))
            total = {host: stretches.in_sequence(total.get(host), outcome) for host, outcome in outcomes.items()}
            self.run.compile_s = max((outcome.compile_s for outcome in outcomes.values()), key=sum, default=())
            if protects and self._steps_to_snapshot() <= 0:
                self._take_snapshot()
                self._look_for_hosts()
            length = max(outcome.steps for outcome in outcomes.values())
            steps = steps._replace(length=steps.length - length, first=steps.first + length)
            steps, batches = steps._replace(fresh=False, metric_state={}), batches[length:]
            if not steps.length or any(outcome.ended for outcome in outcomes.values()):
                return total

    def tensors(self, keep: Callable[[str], bool]) -> dict[str, np.ndarray]:
        """Whole tensors by key, with moving statistics averaged. A parked run takes no hosts for it."""

        def fetch(run: Run) -> dict[str, np.ndarray]:
            header, stream = state_io.capture(run, self.engine, 0, keep)
            wanted = {entry.key: entry for entry in header.entries if keep(entry.key)}
            return mapped.whole_tensors(stream, wanted, header.tables)

        if self._is_parked and isinstance(self._snapshot, snapshots.OnDriver) and not self._journal:
            wanted = {entry.key: entry for entry in self._snapshot.header.entries if keep(entry.key)}
            return mapped.whole_tensors(self._snapshot.stream(wanted), wanted, self._snapshot.header.tables)
        return self.guarded(fetch)

    def restore(self, source: state_io.Source, stream: Callable[[Collection[str]], Iterator[list[Block]]]) -> None:
        """Check `source` first. If this raises, the state is the old one, or the trainer has ended."""
        header, protects = source.header, self._failure.max_failures > 0
        is_copied = protects and not self.guarded(snapshots.go_on_hosts, needs_state=False)
        if is_copied:
            source = snapshots.OnDriver(header, stream({entry.key for entry in header.entries}))

        def load(run: Run) -> None:
            self.state, self.version = State.LOADING, self.version + 1
            state_io.load(run, source)
            kept = source if is_copied else snapshots.take(run, self.engine, header.step) if protects else None
            self._snapshot, self._journal = kept, []
            self.state, self.step_count, self._is_parked = State.RUNNING, header.step, False

        before = self._setup
        try:
            self._adopt(header.assets)
            self.guarded(load, needs_state=False)
        except CheckpointError:
            self.close(_CHANGED)
            raise
        except BaseException:
            self._setup = before
            raise

    def overwrite(self, load: Callable[[Run], None]) -> None:
        """`change`, from files that have been checked, and that may be gone later."""
        try:
            self.change(load)
        except CheckpointError:
            self.close(_CHANGED)
            raise
        self._take_snapshot()

    def use_assets(self, assets: Sequence[Asset]) -> None:
        """Keep the rest of the state."""
        if assets and list(assets) != list(self.run.assets):
            self._snapshot, self._journal = self.guarded(self._snapshot_of), []
            self._adopt(assets)

    def park(self) -> None:
        """Keep the state on the driver, and free the hosts until the next call."""
        if self.state is State.RUNNING:
            self._snapshot, self._journal, self._is_parked = self.guarded(self._snapshot_of), [], True
            self._stop(gently=True)

    def close(self, why: str = "has been shut down", gently: bool = False) -> None:
        """`gently` leaves a pool's runners alive."""
        if self.state is not State.ENDED:
            self._why_ended, self._snapshot, self._journal = why, None, []
            try:
                self._stop(gently)
                if self._survivors:
                    self._survivors.close()
                futures.wait([self.writing] if self.writing else [])
            finally:
                self.state = State.ENDED
                self._connection.close()

    def _recovers_from(self, error: BaseException) -> bool:
        """Whether to try again."""
        decision = recovery.decide(error, self.failures, self._failure.max_failures, self._is_parked)
        try:
            if decision is Decision.RETRY:
                self.failures += 1
                step = self._snapshot.header.step if self._snapshot else 0
                tries = f"{self.failures} of {self._failure.max_failures}"
                logger.warning("Failure %s; going back to step %d. %s", tries, step, error)
                self._stop_but_keep_runners(getattr(error, "host", None))
            elif decision is Decision.END or (decision is Decision.KEEP and not self._keeps_state(error)):
                self.close(recovery.why_ended(error))
        except BaseException:
            self.close(recovery.why_ended(error))
            raise
        finally:
            self._is_changing = False
        return decision is Decision.RETRY

    def _keeps_state(self, error: BaseException) -> bool:
        """Park the run at a whole step, if that can be done."""
        if self.engine != BUILTIN:
            return False
        step = recovery.failed_step(error)
        if self.state is State.RUNNING and step is None and not self._is_changing and self._setup.pool:
            return True
        if self.state is State.RUNNING and (step is not None or not self._is_changing):
            try:
                if step is not None:
                    if not stretches.roll_back(self.run, step - 1 - self._first):
                        return False
                    self.step_count += step - 1 - self._first
                self._snapshot, self._journal = self._snapshot_of(self.run), []
            except AutodistRayError as cause:
                logger.warning("The weights could not be kept. %s", cause)
                return False
            self._stop(gently=True)
        self._stop()
        self._is_parked = self._snapshot is not None
        return self._is_parked

    def _stretch(
        self, steps: Steps, watcher: Watcher | None, batches: Sequence[TracedBatch], dealer: stretches.Dealer | None
    ) -> Callable[[Run], dict[str, Outcome]]:
        is_repeat = False
        answers: dict[tuple[int, int], Answer] = {}

        def train(run: Run) -> dict[str, Outcome]:
            nonlocal steps, is_repeat
            self._first = steps.first
            by_host = dealer.by_host(run, steps, batches[: steps.length]) if dealer else [steps] * len(run.team.hosts)
            chats = dealer.chats(run, answers) if dealer else ()
            outcomes = stretches.train(run, by_host, watcher, lambda: not is_repeat and bool(self._leaving()), chats)
            lead = outcomes[run.team.hosts[run.lead].name]
            self.step_count += lead.steps
            # If it was stopped early, a repeat must end at the same step.
            steps, is_repeat = steps if lead.ended else steps._replace(length=lead.steps), True
            return outcomes

        return train

    def _steps_to_snapshot(self) -> int:
        since = self._snapshot.header.step if self._snapshot else self.step_count
        return max(since + self._failure.snapshot_every - self.step_count, 0)

    def _snapshot_of(self, run: Run) -> state_io.Source:
        """One that needs no hosts."""
        return snapshots.on_driver(run, self.engine, self.step_count)

    def _take_snapshot(self, leaving: Collection[str] = ()) -> None:
        if self._failure.max_failures or leaving:
            take = lambda run: snapshots.take(run, self.engine, self.step_count, leaving)
            self._snapshot, self._journal = self.guarded(take), []

    def _leaving(self) -> set[str]:
        """The run's nodes that Ray is draining, if it can move."""
        can_move = self.engine == BUILTIN and self.state is State.RUNNING and self.run.team.placement.is_ours
        return self._drains.ids() & {host.node.id for host in self.run.team.hosts} if can_move else set()

    def _leave_draining_nodes(self) -> None:
        leaving = self._leaving()
        if leaving:
            names = ", ".join(host.name for host in self.run.team.hosts if host.node.id in leaving)
            logger.warning("Ray is draining %s; going on elsewhere from step %d.", names, self.step_count)
            self._take_snapshot(leaving)
            self._stop_but_keep_runners()
            # If no hosts come, the state is kept for a later call.
            self._is_parked = True
            self.guarded(lambda run: None)

    def _adopt(self, assets: Sequence[Asset]) -> None:
        if assets and list(assets) != list(self.run.assets):
            # They are constants of the traced step.
            self._setup = dataclasses.replace(self._setup, assets=assets)
            self._stop()

    def _look_for_hosts(self) -> None:
        if self._is_elastic and placement.has_room_beside(self._request, self.run.team.hosts):
            logger.warning("More hosts have room; going on with them from step %d.", self.step_count)
            self._stop_but_keep_runners()
            self._next_hosts = Hosts.ANY
            self.guarded(lambda run: None)

    def _stop(self, gently: bool = False) -> None:
        if self.state in (State.LOADING, State.RUNNING):
            self.state, self.run.last_snapshot = State.DOWN, None
            try:
                with contextlib.suppress(TrainingError):
                    if gently:
                        self.run.team.leave()
            finally:
                self.run.team.close()

    def _stop_but_keep_runners(self, blamed: str | None = None) -> None:
        if self.state in (State.LOADING, State.RUNNING) and self.engine == BUILTIN:
            self._survivors, self.state = self.run.team.salvage(blamed), State.DOWN
        self._stop()

    def _start(self) -> None:
        if self._run is None:
            self._request, self._run = devices.start_on_usable(self._request, self._start_first)
            self._setup = dataclasses.replace(self._setup, assets=self._run.assets)
        else:
            wanted, self._next_hosts = self._next_hosts, recovery.hosts_after_failure(self._is_elastic)
            survivors, self._survivors = self._survivors, None
            self._run = startup.start_again(self._run, wanted, self._request, self._setup, survivors)
        self.state = State.LOADING

    def _start_first(self, request: Request) -> Run:
        return startup.start(self._setup.reserve(request, self._first_wait_s), self._setup, self._strategy)

    def _load(self) -> None:
        if self._snapshot:
            try:
                state_io.load(self.run, self._snapshot)
            except CheckpointError as error:
                raise CheckpointError(f"The snapshot to go back to is lost, so restore a checkpoint. {error}") from None
            self.step_count = self._snapshot.header.step
            for action in self._journal:
                action(self.run)
        if self._failure.max_failures and isinstance(self._snapshot, snapshots.OnHosts):
            # Some of its copies may have gone with a node.
            self._snapshot, self._journal = snapshots.take(self.run, self.engine, self.step_count), []
        self.state, self._is_parked = State.RUNNING, False
        if not self._failure.max_failures:
            self._snapshot = None
