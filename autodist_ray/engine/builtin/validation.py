"""The loop that a replica runs over batches that it does not train on."""

from __future__ import annotations

import contextlib
from typing import Callable

import numpy as np

from autodist_ray.checkpoint.state import mean_of
from autodist_ray.comm.collectives import Collectives
from autodist_ray.engine.builtin.data.dealing import Feed
from autodist_ray.engine.builtin.data.sent import Dealt
from autodist_ray.engine.builtin.joined.traces import JoinedTraces
from autodist_ray.engine.builtin.metrics import Result, preserved
from autodist_ray.engine.builtin.replica import AnyMetrics, AnyTraces, Replica
from autodist_ray.engine.builtin.sync.weights import NO_BATCH, weight_of
from autodist_ray.engine.protocol import Outcome, Steps
from autodist_ray.errors import ConfigError, TrainingError


def validate(replica: Replica, steps: Steps, in_fit: bool) -> Outcome | Exception | None:
    """A pass over the replica's own validation data, or with `Steps.pauses`, the next part of one."""
    feed = replica.inputs.validation
    assert feed is not None and replica.validation is not None
    traces, metrics = replica.validation
    replica.begin(steps, metrics)
    if steps.fresh or replica.validating is None:
        replica.end_validation()
        if feed.is_endless and steps.to_end:
            return ConfigError("The validation data never ends. Pass the number of steps to validate on.")
        feed.rewind(replica.links.collectives)
        analysis, step = replica.analysis, replica.plan.step
        kept = set(map(id, analysis.kept_by_validation(step.row_states) if in_fit else ()))
        assigned = map(replica.variables.at, sorted(step.assigned & (step.validation_writes or frozenset())))
        replica.validating = contextlib.ExitStack()
        replica.validating.enter_context(preserved([v for v in (*analysis.changed, *assigned) if id(v) not in kept]))
        average_moving_statistics(replica)
        metrics.reset()
    done = run_batches(replica, feed, traces, metrics, steps)
    result = replica.report(Outcome(done, ended=done < steps.length), metrics, steps) if isinstance(done, int) else done
    if not (steps.pauses and isinstance(result, Outcome)):
        replica.end_validation()
    return result


def run_batches(
    replica: Replica,
    feed: Feed | Dealt,
    traces: AnyTraces,
    metrics: AnyMetrics,
    steps: Steps,
    keep: Callable[[int, Result], None] | None = None,
) -> int | Exception | None:
    """The most that any replica ran; or this one's error, or None for another's. Training can go on in any case.

    With `keep`, that gets each batch's number and result, in place of the metrics.
    """
    collectives, error, done = replica.links.collectives, None, 0
    metrics.open(replica.rank)
    try:
        while done < steps.length:
            had_batch, result, rows = _step(replica, feed, traces, steps.first + done)
            if not had_batch:
                break
            if result and keep:
                keep(steps.first + done, result)
            elif result:
                metrics.add(result, rows)
            done += 1
    except Exception as raised:
        error = None if collectives.was_abandoned else raised
        feed.abandon()
        if error and traces.in_lockstep and replica.size > 1:
            collectives.give_up()
    has_failed, most = _agreed_end(collectives, error is not None, done)
    metrics.close(collectives, has_failed)
    return error if has_failed else most


def _agreed_end(collectives: Collectives, has_failed: bool, done: int) -> tuple[bool, int]:
    own = [np.array([has_failed, done], np.int64)]
    collectives.was_abandoned = False
    try:
        sent = collectives.all_gather(own).wait()
    except TrainingError:
        if not collectives.was_abandoned:
            raise
        # Another replica failed after the last exchange of its last step, so this was the wait that it gave up.
        collectives.was_abandoned = False
        sent = collectives.all_gather(own).wait()
    failures, most = np.max([arrays[0] for arrays in sent], axis=0)
    return bool(failures), int(most)


def _step(replica: Replica, feed: Feed | Dealt, traces: AnyTraces, number: int) -> tuple[bool, Result | None, int]:
    """Whether there was a batch; what the step returned here; and for how many rows."""
    replica.status.begin_step(number)
    batch = replica.prefetch.next(feed, wrap_around=False)
    if isinstance(traces, JoinedTraces) and traces.joins:
        batch, rows = traces.agree(batch)
        replica.summaries.batch = number, rows
        return rows != NO_BATCH, traces.run(batch) if batch else None, rows
    own = weight_of(batch, traces.weighs_rows)
    in_lockstep = traces.in_lockstep and replica.size > 1
    weights = replica.links.peers.weights_of_all(own).wait() if in_lockstep else [own]
    if max(weights) <= 0:
        return max(weights) != NO_BATCH, None, 0
    if in_lockstep:
        replica.links.weights.set_all([max(weight, 0.0) for weight in weights])
    if batch is None or not own:
        traces.run_idle()
        return True, None, 0
    replica.summaries.batch = number, batch.rows
    return True, traces.run(batch), batch.rows


def average_moving_statistics(replica: Replica) -> None:
    moving = map(replica.variables.at, sorted(replica.plan.own_state - replica.plan.step.row_states))
    variables = [variable for variable in moving if variable.dtype.is_floating and variable.shape.is_fully_defined()]
    if not variables:
        return
    own = [np.array(replica.has_trained, np.int32), *(np.asarray(variable.numpy()) for variable in variables)]
    sent = replica.links.collectives.all_gather(own).wait()
    counted = [arrays[1:] for arrays in sent if arrays[0]] or [arrays[1:] for arrays in sent]
    for variable, values in zip(variables, zip(*counted)):
        variable.assign(np.array(mean_of(values)))
