"""Has the hosts run a stretch of steps, and ends one early at a whole step."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Callable, Protocol, Sequence

from ray import cloudpickle

from autodist_ray.cluster.team import Call, Chat, Team, Watcher
from autodist_ray.driver import interrupts
from autodist_ray.driver.startup import Run
from autodist_ray.engine.protocol import Answer, Engine, FullEngine, Outcome, Progress, Steps, joined
from autodist_ray.errors import AutodistRayError

if TYPE_CHECKING:
    from autodist_ray.keras_calls.remote_step import TracedBatch

logger = logging.getLogger("autodist_ray")
# Ray sends an argument of over 100 kB through the object store, which costs a batch hook several ms a step.
_PIECE_BYTES, _MAX_INLINE_BYTES = 90_000, 2 << 20


class Dealer(Protocol):
    """Gives the hosts the batches that the driver has chosen."""

    def by_host(self, run: Run, steps: Steps, batches: Sequence[TracedBatch]) -> list[Steps]: ...

    def chats(self, run: Run, answers: dict[tuple[int, int], Answer]) -> Sequence[Chat]:
        """What the hosts need of the driver in the middle of their steps."""


def train(
    run: Run, steps: Sequence[Steps], watcher: Watcher | None, must_stop: Callable[[], bool], chats: Sequence[Chat]
) -> dict[str, Outcome]:
    """`steps` and the result are by host. It ends early if it `must_stop`."""
    team, is_stopping = run.team, False

    def watch(progress: Sequence[Progress]) -> None:
        nonlocal is_stopping
        if not is_stopping and must_stop():
            is_stopping = True
            if interrupts.is_ctrl_c():
                logger.warning("Finishing this step, to keep the weights. Ctrl-C again does not wait.")
            team.aside(FullEngine.release, max(team.aside(FullEngine.hold)))
        if watcher:
            watcher(progress)

    results = team.gather([_submit(team, index, own) for index, own in enumerate(steps)], watch, chats)
    if is_stopping:
        team.aside(FullEngine.release, None)
    return {host.name: result for host, result in zip(team.hosts, results) if result is not None}


def _submit(team: Team, index: int, steps: Steps) -> Call[Outcome | None]:
    shares = [share for own in steps.shares.values() for share in own if share]
    fits = _PIECE_BYTES < sum(share.nbytes for share in shares) <= _MAX_INLINE_BYTES
    if not fits or any(share.refers_to_store for share in shares):
        return team.submit(index, Engine.train, steps)
    data = cloudpickle.dumps(steps)
    pieces = [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
    return team.submit(index, FullEngine.train_pickled, *pieces)


def answer(
    run: Run, calls: Sequence[Call[Outcome | AutodistRayError | None]], chats: Sequence[Chat] = ()
) -> Outcome | AutodistRayError:
    """For steps that do not train: the first error that one raised, or what all hosts did."""
    results = run.team.gather(calls, chats=chats)
    error = next((result for result in results if isinstance(result, AutodistRayError)), None)
    outcome = error or joined([result for result in results if isinstance(result, Outcome)])
    assert outcome is not None
    return outcome


def roll_back(run: Run, done: int) -> bool:
    """After a replica's error in the step that followed `done` whole ones. Returns whether the state is whole."""
    run.team.aside(FullEngine.halt, done)
    return all(run.team.everywhere(FullEngine.roll_back, done))


def in_sequence(before: Outcome | None, after: Outcome) -> Outcome:
    """One host's two stretches as one."""
    if before is None:
        return after
    later = [summary._replace(batch=summary.batch + before.steps) for summary in after.summaries]
    return after._replace(
        steps=before.steps + after.steps,
        value=before.value if after.value is None else after.value,
        rows=before.rows + after.rows,
        intervals={rank: [*before.intervals.get(rank, ()), *own] for rank, own in after.intervals.items()},
        summaries=[*before.summaries, *later],
    )
