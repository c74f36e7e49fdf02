"""Keeps a run alive: takes snapshots, and after a failure starts again from the last one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from concurrent import futures
from typing import TYPE_CHECKING, Callable, Collection, ContextManager, Iterator, Sequence, TypeVar, Union

import numpy as np

from autodist_ray.checkpoint import mapped
from autodist_ray.checkpoint.manifest import Asset, Header
from autodist_ray.checkpoint.state import Block
from autodist_ray.cluster.config import FailureConfig
from autodist_ray.cluster.hosts import Wanted
from autodist_ray.cluster.placement import Patience
from autodist_ray.cluster.team import Watcher
from autodist_ray.common.log import logger
from autodist_ray.driver import chunks, interrupts
from autodist_ray.driver.arguments import BUILTIN
from autodist_ray.driver.chunks import TrainingChunk
from autodist_ray.driver.hosting import Hosting, State
from autodist_ray.driver.monitoring import profiles
from autodist_ray.driver.monitoring.tally import Spent
from autodist_ray.driver.recovery import policy, snapshots
from autodist_ray.driver.recovery.changes import Change, Load, Write
from autodist_ray.driver.recovery.journal import LEAST_BYTES, Journal
from autodist_ray.driver.recovery.policy import Decision
from autodist_ray.driver.recovery.replay import Replay
from autodist_ray.driver.startup import Run, Setup
from autodist_ray.driver.state import state_io
from autodist_ray.errors import AutodistRayError, CheckpointError, TrainingError
from autodist_ray.protocol.messages import Outcome, Progress, Steps
from autodist_ray.strategy.message import Strategy

if TYPE_CHECKING:
    from autodist_ray.driver.distribute.remote_step import Batches

T = TypeVar("T")
Answer = TypeVar("Answer", bound=Union[Outcome, AutodistRayError, None])
_CHANGED = "was shut down because a checkpoint changed while it was being restored"
# The AutoDist engine cannot end a chunk early, so the clock is read between short ones.
_AUTODIST_STEPS = 100


class Supervisor:
    """Makes every call to a run's hosts, so that it can go back to a snapshot and repeat the calls since.

    supervisor.train(Steps(100))  # Survives a lost host.
    supervisor.tensors(lambda key: key.startswith("model/"))
    """

    def __init__(
        self, setup: Setup, request: Wanted, strategy: Strategy | None, failure: FailureConfig, patience: Patience
    ) -> None:
        self.engine, self.tally = setup.job.engine, setup.tally
        self.step_count = 0
        self.failures = 0
        self._failures_before_progress = 0
        self.version = 0
        """Rises whenever the state may have changed."""
        self.has_ended_pass = False
        """Whether the last chunk came to the end of the data."""
        self.lock = threading.RLock()
        """Held in every call. The thread that reads the data may use the model too."""
        self.writing: futures.Future[None] | None = None
        """The latest save in the background. It needs Ray, but no runner."""
        self._failure = failure
        self._why_ended = ""
        self._journal = Journal(failure)
        self._is_changing = self._is_parked = False
        self._running: TrainingChunk | None = None
        self._hosting = Hosting(setup, request, strategy, patience)
        try:
            if setup.datasets:
                from autodist_ray.cluster.ray_data.shared import SharedDatasets

                self._hosting.setup = dataclasses.replace(
                    setup, shared_datasets=SharedDatasets(setup.datasets, 2 * LEAST_BYTES)
                )
            if self.engine == BUILTIN and not setup.job.is_shipped:
                self._journal.replay = Replay(setup.shards_itself, self._hosting.setup.shared_datasets)
            self.guarded(lambda run: None)
            if not setup.job.is_shipped:  # There the state came from the driver, which calls `snapshot_from_driver`.
                self.take_snapshot()
        except BaseException:
            self.close()
            raise

    @property
    def run(self) -> Run:
        """The latest run. It stays readable after the end."""
        return self._hosting.run

    @property
    def state(self) -> State:
        return self._hosting.state

    @property
    def kept(self) -> snapshots.OnDriver | None:
        """The state, if a run that has no hosts has left it on the driver."""
        snapshot, is_down = self._journal.snapshot, self._is_parked or self.state is State.ENDED
        return snapshot if is_down and isinstance(snapshot, snapshots.OnDriver) and self._journal.is_current else None

    def guarded(self, action: Callable[[Run], T], needs_state: bool = True) -> T:
        """Do something with the run, starting it again while tries are left. Failing for good frees everything."""
        with self.lock:
            while self.state is not State.ENDED:
                try:
                    if self.state is State.DOWN:
                        with interrupts.allowed(), self._starting():
                            self._hosting.start()
                    if self.state is State.LOADING and needs_state:
                        with self._starting():
                            self._load()
                    return action(self.run)
                except BaseException as error:
                    if self.state is State.ENDED or not self._recovers_from(error):
                        raise
            left = f" get_model() and save() still give step {self.step_count}." if self.kept else ""
            raise TrainingError(f"This trainer {self._why_ended}.{left} Make a new one, and restore a checkpoint.")

    def change(self, change: Change[Answer]) -> Answer:
        """Make it, and keep it until the next snapshot, to make it again after going back."""
        return self._changing(change.apply, lambda run: self._journal.add(change))

    def use(self, action: Callable[[Run], T], written: Collection[str]) -> T:
        """Run an action that must not be replayed after a failure, such as a `predict` that updates an RNN's state.

        Then record the tensors named in `written`, so that recovery can restore them.
        """

        def note(run: Run) -> None:
            if written and self._journal.is_whole:
                self._journal.add(Write(self._read(run, set(written).__contains__)))

        return self._changing(action, note)

    def train(self, steps: Steps, watcher: Watcher | None = None, batches: Batches | None = None) -> dict[str, Outcome]:
        """What each host did, in as many chunks as snapshots need. `batches` stand in for the hosts' own data.

        It ends early if the caller is holding a signal back.
        """

        def watch(progress: Sequence[Progress]) -> None:
            self.tally.follow(progress)
            if watcher:
                watcher(progress)

        total: dict[str, Outcome] = {}
        steps = steps._replace(hashes_rows=self._journal.replay is not None, backs_up_hashes=self._journal.is_on)
        while True:
            self._leave_draining_nodes()
            most = self._journal.steps_left(self.step_count)
            if most is None and self._journal.is_on and self.engine != BUILTIN:
                most = _AUTODIST_STEPS
            length = steps.length if most is None else min(steps.length, most)
            chunk = TrainingChunk(steps._replace(length=length), batches and batches.between(0, length), watch)
            # What the hosts do not account for goes on sending them the batches.
            with self.tally.timing(Spent.DATA):
                outcomes = self._train_and_note(chunk)
                efforts = {host: [*outcome.efforts.values()] for host, outcome in outcomes.items()}
                done = outcomes.values()
                self.tally.note_chunk(efforts, max(each.steps for each in done), sum(each.rows for each in done))
            total = {host: chunks.in_sequence(total.get(host), outcome) for host, outcome in outcomes.items()}
            self.run.compile_s = max((outcome.compile_s for outcome in outcomes.values()), key=sum, default=())
            if self._journal.is_due(self.step_count) and not interrupts.is_pending():
                start = time.monotonic()
                self.take_snapshot()
                self._look_for_hosts()
                self._journal.cost_s = time.monotonic() - start
            length = max(outcome.steps for outcome in outcomes.values())
            steps = steps._replace(length=steps.length - length, first=steps.first + length)
            steps, batches = steps._replace(fresh=False, metric_state={}), batches and batches.between(length, None)
            if not steps.length or any(outcome.ended for outcome in outcomes.values()) or interrupts.is_pending():
                return total

    def tensors(self, keep: Callable[[str], bool], maps_all: bool = False) -> dict[str, np.ndarray]:
        """Whole tensors by key, with moving statistics averaged. A state that was `kept` needs no hosts.

        `maps_all` is as for `mapped.whole_tensors`.
        """
        if kept := self.kept:
            stream = kept.stream({entry.key for entry in kept.header.entries if keep(entry.key)})
            return _whole(kept.header, stream, keep, maps_all)
        return self.guarded(lambda run: self._read(run, keep, maps_all))

    def take_snapshot(self) -> None:
        """If the run takes any."""
        if self._journal.is_on:
            self._protect(lambda run: snapshots.take(run, self.engine, self.step_count))

    def snapshot_from_driver(self, keys: Collection[str], value_of: Callable[[str], np.ndarray]) -> None:
        """The driver has the hosts' values of these tensors, for good, which makes a snapshot that costs little."""
        journal = self._journal
        if self.state is State.RUNNING:
            self.guarded(lambda run: run.team.release_refs())
        if journal.is_on and self.state is State.RUNNING and not journal.is_current:
            self._protect(lambda run: snapshots.InModel(run, self.engine, self.step_count, keys, value_of))
            self.run.kept_tables = None

    def restore(self, source: state_io.SavedState, stream: Callable[[Collection[str]], Iterator[list[Block]]]) -> None:
        """Check `source` first. If this raises, the state is the old one, or the trainer has ended."""
        header, protects, copy = source.header, self._journal.is_on, None
        if protects and not self.guarded(snapshots.go_on_hosts, needs_state=False):
            source = copy = snapshots.OnDriver(header, stream({entry.key for entry in header.entries}))

        def load(run: Run) -> None:
            self._hosting.state, self.version = State.LOADING, self.version + 1
            state_io.load(run, source)
            self._journal.begin(copy or (snapshots.take(run, self.engine, header.step) if protects else None))
            if self._journal.replay:
                self._journal.replay.forget()
            self._hosting.state, self.step_count, self._is_parked = State.RUNNING, header.step, False

        before = self._hosting.setup
        try:
            self._hosting.adopt(header.assets)
            self.guarded(load, needs_state=False)
        except CheckpointError:
            self._end(_CHANGED)
            raise
        except BaseException:
            self._hosting.setup = before
            raise

    def overwrite(self, load: Load) -> None:
        """`change`, from files that have been checked, and that may be gone later."""
        try:
            self.change(load)
        except CheckpointError:
            self._end(_CHANGED)
            raise
        self.take_snapshot()

    def use_assets(self, assets: Sequence[Asset]) -> None:
        """Keep the rest of the state."""
        if assets and list(assets) != list(self.run.assets):
            self._journal.begin(self.guarded(self._snapshot_of))
            self._hosting.adopt(assets)

    def park(self) -> None:
        """Keep the state on the driver, and free the hosts until the next call."""
        if self.state is State.RUNNING:
            self._journal.begin(self.guarded(self._snapshot_of))
            self._is_parked = True
            self._hosting.stop(gently=True)

    def suspend(self) -> None:
        """Free the hosts, and copy nothing. A later call goes back to the snapshot, so with none, the run ends."""
        with self.lock:
            if self._journal.is_whole:
                self._hosting.stop(gently=True)
            else:
                self.close(gently=True)

    def close(self, why: str = "has been shut down", gently: bool = False) -> None:
        """`gently` leaves a pool's runners alive."""
        if self.state is not State.ENDED:
            self._why_ended, self._journal.replay = why, None
            self._journal.begin(None)
            try:
                self._hosting.free(gently)
                futures.wait([self.writing] if self.writing else [])
            finally:
                self._hosting.disconnect()

    def _starting(self) -> ContextManager[None]:
        return self.tally.timing(Spent.UPKEEP, "recovering" if self.failures else "starting")

    def _changing(self, action: Callable[[Run], T], note: Callable[[Run], None]) -> T:
        def whole(run: Run) -> T:
            with interrupts.deferred() if self.engine == BUILTIN else contextlib.nullcontext():
                self._is_changing, self.version = True, self.version + 1
                result = action(run)
                note(run)
                self._is_changing = False
            return result

        result = self.guarded(whole)
        self._failures_before_progress = self.failures
        if self._journal.is_full:
            self.take_snapshot()
        return result

    def _read(self, run: Run, keep: Callable[[str], bool], maps_all: bool = False) -> dict[str, np.ndarray]:
        return _whole(*state_io.capture(run, self.engine, 0, keep), keep, maps_all)

    def _recovers_from(self, error: BaseException) -> bool:
        """Whether to try again."""
        try:
            is_loss = self._is_loss(error)
            tries = policy.tries(self._failure, is_loss)
            is_at_hand = self._is_parked or (self.state is State.RUNNING and not is_loss)
            # With no snapshot, only a run that has not changed yet can start again.
            can_go_back = self._journal.is_whole or not self.version
            counted = policy.failures_counted(self._failure, self.failures, self._failures_before_progress)
            decision = policy.decide(error, counted, tries if can_go_back else 0, is_at_hand)
            if self._is_changing and self._journal.replay and self.state is State.RUNNING:
                self._journal.replay.salvage(self.run)
            if decision is Decision.RETRY:
                self.failures, self.tally.failures = self.failures + 1, self.tally.failures + 1
                step = self._journal.snapshot.header.step if self._journal.snapshot else 0
                logger.warning("Failure %d of %d; going back to step %d. %s", counted + 1, tries, step, error)
                with self._starting():
                    self._hosting.stop_but_keep_runners(getattr(error, "host", None))
            elif decision is Decision.END or (decision is Decision.KEEP and not self._keeps_state(error)):
                self._end(policy.why_ended(error))
        except BaseException:
            self._end(policy.why_ended(error))
            raise
        finally:
            self._is_changing = False
        return decision is Decision.RETRY

    def _is_loss(self, error: BaseException) -> bool:
        """A runner's death may first show as an error of another's."""
        can_ask = isinstance(error, TrainingError) and self._hosting.has_runners
        return policy.is_loss(error) or (can_ask and self.run.team.has_lost_a_runner())

    def _end(self, why: str) -> None:
        """`close`, but the last snapshot stays, on the driver."""
        if self.state is State.ENDED:
            return
        snapshot, left, self.tally.state = self._journal.snapshot, None, "failed"
        try:
            if isinstance(snapshot, snapshots.OnHosts):
                team = self.run.team
                snapshot = snapshot.fetched([team.hosts[at].node.id for at, lives in team.roll_call().items() if lives])
            left = snapshot
        except CheckpointError as error:
            logger.warning("The last snapshot is lost too. %s", error)
        finally:
            self.close(why)
        if left:
            self._journal.begin(left)
            self.step_count, self.version = left.header.step, self.version + 1
            logger.warning("The run has ended. Its weights are those of step %d.", self.step_count)

    def _keeps_state(self, error: BaseException) -> bool:
        """Park the run at a whole step, if that can be done."""
        step = policy.failed_step(error)
        if self.engine != BUILTIN or (self._is_changing and step is None):
            return False
        if self.state is State.RUNNING and step is None and self._hosting.setup.pool:
            return True
        if self.state is State.RUNNING:
            try:
                if step is not None and not self._go_back_to_before(step):
                    return False
                self._journal.begin(self._snapshot_of(self.run))
            except AutodistRayError as cause:
                logger.warning("The newest weights could not be kept. %s", cause)
                return False
            self._hosting.stop(gently=True)
        self._hosting.stop()
        self._is_parked = self._journal.is_current
        return self._is_parked

    def _go_back_to_before(self, step: int) -> bool:
        """In place, or else from the snapshot, if the driver has the batches since then."""
        chunk, self._running = self._running, None
        done = step - 1 - (chunk.steps.first if chunk else 0)
        if chunks.roll_back(self.run, done):
            self.step_count += done
            return True
        if not (chunk and chunk.batches and self._journal.is_whole):
            return False
        self._hosting.stop_but_keep_runners()
        with interrupts.allowed():
            self._hosting.start()
        self._load()
        if done:
            self._train(dataclasses.replace(chunk, steps=chunk.steps._replace(length=done), is_repeat=True), self.run)
        return True

    def _train_and_note(self, chunk: TrainingChunk) -> dict[str, Outcome]:
        return self._changing(functools.partial(self._train, chunk), lambda run: self._journal.add(chunk))

    def _train(self, chunk: TrainingChunk, run: Run) -> dict[str, Outcome]:
        self._running, self.has_ended_pass = chunk, False
        profiles.before_steps(run.team)
        outcomes = chunk.run(run, self._must_stop)
        self._running = None
        if self._journal.replay:
            self._journal.replay.add({rank: own for each in outcomes.values() for rank, own in each.marks.items()})
        lead = outcomes[run.team.hosts[run.lead].name]
        self.step_count, self.has_ended_pass = self.step_count + lead.steps, lead.ended
        return outcomes

    def _must_stop(self) -> bool:
        is_due = interrupts.is_pending() or self._journal.is_late or self._journal.is_full
        return self.engine == BUILTIN and (is_due or bool(self._hosting.leaving()))

    def _snapshot_of(self, run: Run) -> snapshots.OnDriver:
        """One that needs no hosts."""
        return snapshots.on_driver(run, self.engine, self.step_count)

    def _protect(self, take: Callable[[Run], snapshots.Snapshot]) -> None:
        """A snapshot that nobody asked for does not end a sound run, as by finding no room. The last one stays."""

        def attempt(run: Run) -> snapshots.Snapshot | None:
            try:
                return take(run)
            except AutodistRayError as error:
                if self._failure.max_failures or sum(run.team.roll_call().values()) < len(run.team.hosts):
                    raise
                logger.warning("A snapshot could not be taken, and will be tried again. %s", error)
                return None

        with self.tally.timing(Spent.UPKEEP):
            snapshot = self.guarded(attempt)
        if snapshot:
            self._journal.begin(snapshot)
            self.tally.snapshot_at = time.monotonic()
        else:
            self._journal.postpone(self.step_count)

    def _leave_draining_nodes(self) -> None:
        leaving = self._hosting.leaving()
        if leaving:
            names = ", ".join(host.name for host in self.run.team.hosts if host.node.id in leaving)
            logger.warning("Ray is draining %s; going on elsewhere from step %d.", names, self.step_count)
            self._journal.begin(self.guarded(lambda run: snapshots.take(run, self.engine, self.step_count, leaving)))
            self._hosting.stop_but_keep_runners()
            # If no hosts come, the state is kept for a later call.
            self._is_parked = True
            self.guarded(lambda run: None)

    def _look_for_hosts(self) -> None:
        if self._journal.is_on and self._journal.is_current and self._hosting.stop_for_more_hosts():
            logger.warning("More hosts have room; going on with them from step %d.", self.step_count)
            self.guarded(lambda run: None)

    def _load(self) -> None:
        journal = self._journal
        if journal.snapshot:
            known = journal.replay.known(self.run, journal.snapshot.header) if journal.replay else None
            try:
                state_io.load(self.run, journal.snapshot, known)
            except CheckpointError as error:
                raise CheckpointError(f"The snapshot to go back to is lost, so restore a checkpoint. {error}") from None
            self.step_count = journal.snapshot.header.step
            for entry in journal.entries:
                if isinstance(entry, TrainingChunk):
                    self._train(entry, self.run)
                else:
                    entry.apply(self.run)
        if not journal.is_on:
            journal.begin(None)
        elif isinstance(journal.snapshot, snapshots.OnHosts):
            # Some of its copies may have gone with a node.
            journal.begin(snapshots.take(self.run, self.engine, self.step_count))
        self._hosting.state, self._is_parked = State.RUNNING, False


def _whole(
    header: Header, stream: Iterator[list[Block]], keep: Callable[[str], bool], maps_all: bool
) -> dict[str, np.ndarray]:
    entries = {entry.key: entry for entry in header.entries if keep(entry.key)}
    return mapped.whole_tensors(stream, entries, header.tables, maps_all=maps_all)
