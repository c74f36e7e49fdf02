"""Has the hosts run a chunk of steps, which is one Ray call on each, and can stop it early at a whole step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable, Sequence

from autodist_ray.cluster.team import Poll, Watcher
from autodist_ray.common.log import logger
from autodist_ray.driver import interrupts
from autodist_ray.driver.monitoring import profiles
from autodist_ray.driver.startup import Run
from autodist_ray.errors import AutodistRayError
from autodist_ray.protocol.engine import Engine, FullEngine
from autodist_ray.protocol.frames import Arguments, Result
from autodist_ray.protocol.messages import Outcome, Progress, Steps, joined

if TYPE_CHECKING:
    from autodist_ray.driver.distribute.remote_step import Batches


@dataclass
class TrainingChunk:
    """What one call asks the hosts to train on. It is kept until the next snapshot, to be run again after a failure."""

    steps: Steps
    batches: Batches | None
    """None if the replicas read their own."""
    watcher: Watcher | None
    is_repeat: bool = False

    @property
    def nbytes(self) -> int:
        return self.batches.nbytes if self.batches else 0

    def run(self, run: Run, must_stop: Callable[[], bool]) -> dict[str, Outcome]:
        steps, batches = self.steps, self.batches
        by_host = batches.by_host(run, steps) if batches else [steps] * len(run.team.hosts)
        outcomes = train(
            run, by_host, self.watcher, bool if self.is_repeat else must_stop, batches.polls(run) if batches else ()
        )
        if batches and not self.is_repeat:
            batches.rebalance(run, joined(list(outcomes.values())))
        # If it was stopped early, a repeat must end at the same step.
        lead = outcomes[run.team.hosts[run.lead].name]
        self.steps, self.is_repeat = steps if lead.ended and not batches else steps._replace(length=lead.steps), True
        return outcomes


def train(
    run: Run, steps: Sequence[Steps], watcher: Watcher | None, must_stop: Callable[[], bool], polls: Sequence[Poll]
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

    results = team.run_chunk(Engine.train, [(own,) for own in steps], watch, polls)
    if is_stopping:
        team.aside(FullEngine.release, None)
    return {host.name: result for host, result in zip(team.hosts, results) if result is not None}


def answer(
    run: Run, method: Callable[..., Result], by_host: Sequence[Arguments], polls: Sequence[Poll] = ()
) -> Outcome | AutodistRayError:
    """For steps that do not train: the first error that one raised, or what all hosts did."""
    profiles.before_steps(run.team)
    results = run.team.run_chunk(method, by_host, polls=polls)
    error = next((result for result in results if isinstance(result, AutodistRayError)), None)
    return error or joined([result for result in results if isinstance(result, Outcome)])


def roll_back(run: Run, done: int) -> bool:
    """After a replica's error in the step that followed `done` whole ones. Returns whether the state is whole."""
    run.team.aside(FullEngine.halt, done)
    return all(run.team.everywhere(FullEngine.roll_back, done))


def in_sequence(before: Outcome | None, after: Outcome) -> Outcome:
    """One host's two chunks as one."""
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
