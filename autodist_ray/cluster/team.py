"""The runners of one attempt: makes calls to them, and detects a runner that has died or stalled."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Generator, Generic, Iterator, Mapping, Sequence, TypeVar, cast

import ray
from ray.exceptions import RayError

from autodist_ray.cluster import connection
from autodist_ray.cluster.placement import Placement
from autodist_ray.cluster.runner import TFRunner
from autodist_ray.cluster.survivors import Survivors
from autodist_ray.comm import deadlocks
from autodist_ray.errors import GRACE_S, AutodistRayError, TrainingError, lost, together
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.frames import Arguments, Result
from autodist_ray.protocol.messages import Progress

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from typing_extensions import Concatenate, ParamSpec

    from autodist_ray.cluster.lines import Lines

    P = ParamSpec("P")

T = TypeVar("T")
E = TypeVar("E")
_PING_S, _ROLL_CALL_S, _RESET_S = 0.25, 1.0, 5.0
_SUSPECT_DEADLOCK_S = 2.0
Watcher = Callable[[Sequence[Progress]], None]


@dataclass(frozen=True)
class PendingCall(Generic[T]):
    """A call that is out."""

    host: int
    ref: ray.ObjectRef
    value: Any = None
    """From `keep`: the reference to its result."""


Poll = Generator[PendingCall, Any, None]
"""Goes on while other calls are out: it yields a call, is sent its result, and yields the next."""


class Team:
    """One runner on each host of a placement, which it owns. `team.everywhere(Engine.entries)` calls all engines."""

    def __init__(self, placement: Placement, patience_s: float, survivors: Survivors | None = None) -> None:
        self.hosts = placement.hosts
        self.patience_s = patience_s
        """How long a call may go without any replica making progress."""
        self.times_only_waits = False
        """Let hosts take as long as they like while none waits for another."""
        self.ranks: list[list[int]] = [[] for _ in self.hosts]
        self.runners: list[ActorHandle] = []
        self.threads = 0
        """For computing, on all hosts together."""
        self.slot = 0
        """Which of the runners' engines is this team's."""
        self.placement, self._session = placement, connection.session()
        self._unanswered: list[PendingCall[Any]] = []
        self._is_beside_a_call = False
        self._lines: Lines | None = None
        try:
            warm = survivors.claim(placement) if survivors else {}
            for index in range(len(self.hosts)):
                self.runners.append(warm[index] if index in warm else self._new_runner(index))
        except BaseException:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        return bool(self.runners)

    @property
    def is_of_an_earlier_ray(self) -> bool:
        return self._session != connection.session()

    def renew_runners(self) -> None:
        for runner in self.runners:
            ray.kill(runner)
        self.runners = [self._new_runner(index) for index in range(len(self.hosts))]

    def keep_first(self, count: int) -> None:
        """End the other runners, and free their hosts."""
        before, ended = self.placement, self.runners[count:]
        self.placement, self.runners, self.ranks = before.first(count), self.runners[:count], self.ranks[:count]
        self.hosts = self.placement.hosts
        for runner in ended:
            ray.kill(runner)
        before.release(but_for=self.placement)

    def note_servers(self) -> None:
        """The runners are starting TensorFlow's servers. That matters only if they are shared."""

    def _new_runner(self, index: int) -> ActorHandle:
        options = self.placement.actor_options(index)
        return ray.remote(TFRunner).options(max_concurrency=len(self.hosts) + 4, **options).remote()

    def submit(
        self, index: int, method: Callable[Concatenate[E, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> PendingCall[T]:
        """Start a method of an engine protocol on one host. Object references among `args` arrive as values."""
        if self._is_beside_a_call:
            return self.submit_aside(index, method, *args, **kwargs)
        self._address()
        return PendingCall(index, self.runners[index].call.remote(method.__name__, *args, **kwargs))

    def submit_aside(
        self, index: int, method: Callable[Concatenate[E, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> PendingCall[T]:
        """As `submit`, for a method that runs while another call is out."""
        return PendingCall(index, self.runners[index].call_aside.remote(method.__name__, *args, **kwargs))

    @contextlib.contextmanager
    def beside_a_call(self) -> Iterator[None]:
        """While the hosts wait for the driver in the middle of a call, all that is submitted goes aside."""
        self._is_beside_a_call = True
        try:
            yield
        finally:
            self._is_beside_a_call = False

    def keep(
        self, index: int, method: Callable[Concatenate[E, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> PendingCall[None]:
        """As `submit`, but the result stays in that host's object store."""
        self._address()
        call = self.runners[index].call_and_keep.options(num_returns=2)
        return PendingCall(index, *call.remote(method.__name__, *args, **kwargs))

    def _address(self) -> None:
        """Have the runners' calls go to this team's engines."""

    def submit_everywhere(
        self, method: Callable[Concatenate[E, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[PendingCall[T]]:
        return [self.submit(index, method, *args, **kwargs) for index in range(len(self.hosts))]

    def everywhere(self, method: Callable[Concatenate[E, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return self.gather(self.submit_everywhere(method, *args, **kwargs))

    def aside(self, method: Callable[Concatenate[E, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """As `everywhere`, for a method that runs while another call is out."""
        return self.gather([self.submit_aside(index, method, *args, **kwargs) for index in range(len(self.runners))])

    def on(self, index: int, method: Callable[Concatenate[E, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.gather([self.submit(index, method, *args, **kwargs)])[0]

    def gather(
        self, calls: Sequence[PendingCall[T]], watcher: Watcher | None = None, polls: Sequence[Poll] = ()
    ) -> list[T]:
        """The results, in order. Raises as soon as any runner fails, dies or stalls, with every error that has come."""
        pending = {call.ref: call.host for call in calls}
        results = {}
        watch = _Watch(self, watcher)
        polling = {call.ref: (call, poll) for poll in polls for call in [next(poll)]}
        try:
            while pending:
                ready, _ = ray.wait([*pending, *polling], timeout=_PING_S)
                if ready and ready[0] in polling:
                    call, poll = polling.pop(ready.pop())
                    call = poll.send(self.fetch(call.host, call.ref))
                    polling[call.ref] = call, poll
                for ref in ready:
                    try:
                        results[ref] = self.fetch(pending.pop(ref), ref)
                    except AutodistRayError as error:
                        raise together([error, *self._errors_of(pending)]) from None
                if not ready:
                    watch.check(set(pending.values()))
        finally:
            self._unanswered += [call for call in calls if call.ref in pending]
        return [results[call.ref] for call in calls]

    def open_lines(self, secret: bytes) -> None:
        from autodist_ray.cluster.lines import Lines  # AutoDist's stack lacks the packages that it needs.

        def keep(by_host: Mapping[int, list[ray.ObjectRef]]) -> None:
            self.gather([self.submit(index, FullEngine.keep_refs, refs) for index, refs in by_host.items()])

        self._lines = Lines(self.everywhere(FullEngine.open_line), secret, keep)

    def run_chunk(
        self,
        method: Callable[..., T],
        by_host: Sequence[Arguments],
        watcher: Watcher | None = None,
        polls: Sequence[Poll] = (),
    ) -> list[T]:
        """As `gather`, for a method that takes each host's `Steps`. It takes the direct lines if it can."""
        if polls or not (self._lines and self._lines.can_take()):
            return self.gather([self.submit(at, method, *own) for at, own in enumerate(by_host)], watcher, polls)
        self._address()
        self._lines.send(method.__name__, by_host)
        return cast("list[T]", self._gather_from(self._lines, watcher))

    def _gather_from(self, lines: Lines, watcher: Watcher | None) -> list[Result]:
        pending, watch = set(range(len(self.hosts))), _Watch(self, watcher)
        results: dict[int, Result] = {}
        errors: list[AutodistRayError] = []
        until = math.inf
        while pending and time.monotonic() < until:
            replies = list(lines.replies(pending, _PING_S))
            for index, has_raised, result in replies:
                pending.remove(index)
                results[index] = result
                if has_raised and isinstance(result, AutodistRayError):
                    errors.append(result)
                    until = min(until, time.monotonic() + GRACE_S)
            if not (replies or errors):
                self._check_lines(lines, pending)
                watch.check(pending)
        if errors:
            raise together(errors)
        lines.end_call()
        return [results[index] for index in range(len(self.hosts))]

    def _check_lines(self, lines: Lines, pending: set[int]) -> None:
        index = lines.broken(pending)
        if index is not None:
            # If the runner has died, Ray says why.
            for ref in ray.wait([self.runners[index].ping.remote()], timeout=_ROLL_CALL_S)[0]:
                self.fetch(index, ref)
            raise self.blame(index, "died or was cut off: its connection to the driver has ended.")

    def _errors_of(self, pending: Mapping[ray.ObjectRef, int]) -> Iterator[AutodistRayError]:
        for ref in ray.wait(list(pending), num_returns=len(pending), timeout=GRACE_S)[0] if pending else ():
            try:
                self.fetch(pending[ref], ref)
            except AutodistRayError as error:
                yield error

    def fetch(self, index: int, ref: ray.ObjectRef) -> Any:
        try:
            return ray.get(ref)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, AutodistRayError):
                raise error.cause from None
            if isinstance(error.cause, RayError):
                # This runner has answered, so it is sound. Blaming it would have it replaced.
                raise lost(f"Host {self.hosts[index].name} did not get its input from another host: {error}") from None
            raise self.blame(index, f"failed: {error}", is_loss=False) from None
        except RayError as error:
            raise self.blame(index, f"died: {error}") from None

    def blame(self, index: int, what: str, rank: int | None = None, is_loss: bool = True) -> TrainingError:
        ranks = self.ranks[index] if rank is None else [rank]
        where = f"host {self.hosts[index].name}" + "".join(f", rank {rank}" for rank in ranks)
        error = TrainingError(f"The runner on {where} {what}")
        error.host, error.rank = self.hosts[index].name, ranks[0] if ranks else None
        error.is_loss = is_loss
        return error

    def roll_call(self) -> dict[int, bool]:
        """Whether each runner lives, by its index. Those that are slow to answer are left out."""
        asked = {runner.ping.remote(): index for index, runner in enumerate(self.runners)}
        answers = {}
        for ref in ray.wait(list(asked), num_returns=len(asked), timeout=_ROLL_CALL_S)[0] if asked else ():
            answers[asked[ref]] = False
            with contextlib.suppress(RayError):
                answers[asked[ref]] = ray.get(ref)
        return answers

    def has_lost_a_runner(self) -> bool:
        return not all(self.roll_call().values())

    def release_refs(self) -> None:
        if self._lines:
            self._lines.release_refs()

    def close_lines(self) -> None:
        lines, self._lines = self._lines, None
        if lines:
            lines.close()

    def leave(self) -> None:
        """Before `close`, if the runners are sound. Shared ones then live on."""

    def salvage(self, blamed: str | None = None) -> Survivors:
        """In place of `close`. It ends the runner on the host `blamed`, and any that does not soon come to rest."""
        asked = {}
        for index, runner in enumerate(self.runners):
            if self.hosts[index].name == blamed:
                ray.kill(runner)  # At once, as calls to the others may be waiting for its results.
            else:
                asked[index] = runner.reset.remote()
        # A call that is still out could otherwise reach the runner's next engine.
        out = [call for call in self._unanswered if call.host in asked]
        refs = [*asked.values(), *(call.ref for call in out)]
        ready = set(ray.wait(refs, num_returns=len(refs), timeout=_RESET_S)[0]) if refs else set()
        sound = {}
        for index, ref in asked.items():
            with contextlib.suppress(RayError):
                if ready.issuperset([ref, *(call.ref for call in out if call.host == index)]) and ray.get(ref):
                    sound[index] = self.runners[index]
        runners, self.runners = self.runners, []
        for index in asked.keys() - sound.keys():
            ray.kill(runners[index])
        self.placement, placement = Placement(self.hosts, [], is_ours=False), self.placement
        return Survivors(placement, sound)

    def close(self) -> None:
        runners, self.runners = self.runners, []
        if not self.is_of_an_earlier_ray:
            for runner in runners:
                ray.kill(runner)
            self.placement.release()


class _Watch:
    """Asks every runner for its progress while a call is out, and names whoever holds it up."""

    def __init__(self, team: Team, watcher: Watcher | None) -> None:
        self._team, self._watcher = team, watcher
        self._changed_at = time.monotonic()
        self._pings: dict[int, tuple[ray.ObjectRef, float]] = {}
        self._seen: dict[int, Sequence[Progress]] = {}

    def check(self, working: set[int]) -> None:
        now = time.monotonic()
        for index, runner in enumerate(self._team.runners):
            if index in self._pings:
                ping = self._pings[index][0]
                if not ray.wait([ping], timeout=0)[0]:
                    continue
                progress = self._team.fetch(index, ping)
                if [p.ticks for p in progress] != [p.ticks for p in self._seen.get(index, progress)]:
                    self._changed_at = now
                self._seen[index] = progress
            self._pings[index] = runner.progress.remote(), now
        if self._watcher:
            self._watcher([p for progress in self._seen.values() for p in progress])
        if self._team.times_only_waits and not any(p.waiting_for for each in self._seen.values() for p in each):
            self._changed_at = max(self._changed_at, min(sent_at for _, sent_at in self._pings.values()))
        if now - self._changed_at > self._team.patience_s + 2 * _PING_S:
            raise self._culprit(working, now)
        if now - self._changed_at > _SUSPECT_DEADLOCK_S:
            self._check_for_deadlock(working)

    def _check_for_deadlock(self, working: set[int]) -> None:
        team = self._team
        busy = {p.rank: (index, p) for index, progress in self._seen.items() for p in progress if p.stack}
        if not busy or not all(progress.waiting_for for _, progress in busy.values()):
            return
        asked = [runner.stalls.remote(index not in working) for index, runner in enumerate(team.runners)]
        ready = ray.wait(asked, num_returns=len(asked), timeout=_PING_S)[0]
        stalls = [stall for index, ref in enumerate(asked) if ref in ready for stall in team.fetch(index, ref)]
        names = {stall.number: stall.name for stall in stalls}
        stuck = deadlocks.deadlocked(stalls, [rank for ranks in team.ranks for rank in ranks])
        if stuck and stuck[0].number in busy:
            index, progress = busy[stuck[0].number]
            waits = "; ".join(
                f"{stall.name} waits for {names[stall.waits_for]}"
                for stall in stuck
                if isinstance(stall.waits_for, int)
            )
            raise team.blame(
                index,
                f"is in a deadlock: {waits}, and no message is on its way. All replicas must make the same calls of "
                f"apply, apply_gradients, all_reduce and all_gather, in the same order. It waits at:\n{progress.stack}",
                progress.rank,
                is_loss=False,
            )

    def _culprit(self, working: set[int], now: float) -> TrainingError:
        team = self._team
        late = f"for {team.patience_s:g} s, past the deadline. If that is normal, raise FailureConfig.timeout_s."
        for index, (_, sent_at) in self._pings.items():
            if now - sent_at > team.patience_s / 2:
                return team.blame(index, f"is frozen or cut off: it timed out, not answering {late}")
        busy = [(index, p) for index, progress in sorted(self._seen.items()) for p in progress if p.stack]
        if not busy:
            stacks = self._stacks(min(working))
            return team.blame(min(working), f"timed out: it made no progress {late}{stacks}", is_loss=False)
        index, progress = min(busy, key=lambda entry: (entry[1].waiting_for is not None, entry[1].ticks))
        doing = f"It waits for {progress.waiting_for}" if progress.waiting_for else "It waits for no peer"
        where = f"{doing}, at:\n{progress.stack}{self._stacks(index)}"
        # If all wait for each other, a link is cut. Otherwise the user's code may be what hangs.
        is_cut = progress.waiting_for is not None
        return team.blame(index, f"timed out: it made no progress {late} {where}", progress.rank, is_cut)

    def _stacks(self, index: int) -> str:
        try:
            return f"\nAll of that runner's threads:\n{ray.get(self._team.runners[index].stacks.remote(), timeout=2)}"
        except RayError:
            return ""
