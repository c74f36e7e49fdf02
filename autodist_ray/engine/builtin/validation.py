"""The loop that a replica runs over batches that it does not train on."""

from __future__ import annotations

import contextlib

import numpy as np

from autodist_ray.checkpoint.state import mean_of
from autodist_ray.engine.builtin.data.dealing import Feed
from autodist_ray.engine.builtin.data.sent import Dealt
from autodist_ray.engine.builtin.metrics import Metrics, preserved
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.builtin.sync.weights import NO_BATCH, weight_of
from autodist_ray.engine.builtin.traces import Traces
from autodist_ray.engine.protocol import Outcome, Steps
from autodist_ray.errors import ConfigError


def validate(replica: Replica, steps: Steps, keeps_row_states: bool) -> Outcome | Exception | None:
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
        kept = {id(replica.variables.at(position)) for position in replica.plan.step.row_states if keeps_row_states}
        replica.validating = contextlib.ExitStack()
        replica.validating.enter_context(preserved([v for v in replica.analysis.changed if id(v) not in kept]))
        average_moving_statistics(replica)
        metrics.reset()
    done = run_batches(replica, feed, traces, metrics, steps)
    result = replica.report(Outcome(done, ended=done < steps.length), metrics, steps) if isinstance(done, int) else done
    if not (steps.pauses and isinstance(result, Outcome)):
        replica.end_validation()
    return result


def run_batches(
    replica: Replica, feed: Feed | Dealt, traces: Traces, metrics: Metrics, steps: Steps
) -> int | Exception | None:
    """The most that any replica ran; or this one's error, or None for another's. Training can go on in any case."""
    collectives, error, done = replica.links.collectives, None, 0
    try:
        while done < steps.length and _step(replica, feed, traces, metrics, steps.first + done):
            done += 1
    except Exception as raised:
        error = None if collectives.was_abandoned else raised
        feed.abandon()
        if error and traces.in_lockstep and replica.size > 1:
            collectives.give_up()
    collectives.was_abandoned = False
    sent = collectives.all_gather([np.array([error is not None, done], np.int64)]).wait()
    has_failed, most = np.max([arrays[0] for arrays in sent], axis=0)
    return error if has_failed else int(most)


def _step(replica: Replica, feed: Feed | Dealt, traces: Traces, metrics: Metrics, number: int) -> bool:
    """Whether there was a batch."""
    replica.status.begin_step(number)
    batch = replica.prefetch.next(feed, wrap_around=False)
    own = weight_of(batch, traces.joins)
    in_lockstep = traces.in_lockstep and replica.size > 1
    weights = replica.links.peers.weights_of_all(own).wait() if in_lockstep else [own]
    if max(weights) <= 0:
        return max(weights) != NO_BATCH
    if in_lockstep:
        replica.links.weights.set_all([max(weight, 0.0) for weight in weights])
    if batch is None or not own:
        traces.run_idle()
        metrics.add_idle_step()
    else:
        replica.summaries.batch = number, batch.rows
        traced, outputs = traces.run(batch)
        metrics.add(traced.outputs, outputs, batch.rows)
    return True


def average_moving_statistics(replica: Replica) -> None:
    moving = map(replica.variables.at, sorted(replica.plan.step.moving - replica.plan.step.row_states))
    variables = [variable for variable in moving if variable.dtype.is_floating]
    own = [np.array(replica.has_trained, np.int32), *(np.asarray(variable.numpy()) for variable in variables)]
    sent = replica.links.collectives.all_gather(own).wait()
    counted = [arrays[1:] for arrays in sent if arrays[0]] or [arrays[1:] for arrays in sent]
    for variable, values in zip(variables, zip(*counted)):
        variable.assign(np.array(mean_of(values)))
