"""The loops that a replica runs: training and validation."""

from __future__ import annotations

import itertools
from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import mean_of
from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.data.dealing import Feed
from autodist_ray.engine.builtin.data.sources import Batch
from autodist_ray.engine.builtin.metrics import Metrics, preserved
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.builtin.trace.tracer import Traced
from autodist_ray.engine.builtin.traces import Traces
from autodist_ray.engine.protocol import Activity, Logs, Outcome, Steps
from autodist_ray.errors import ConfigError

_NO_BATCH = -1.0


def train(replica: Replica, steps: Steps) -> Outcome:
    """All replicas call it together."""
    feed, collectives = replica.inputs.training, replica.links.collectives
    if steps.fresh and (steps.measured or replica.code.is_compiled):
        replica.metrics.reset()
    if steps.fresh and steps.to_end:
        feed.rewind(collectives)
    if steps.fresh:
        replica.status.steps = 0
    rows_before = replica.status.rows
    done, value = _run(replica, steps)
    intervals = replica.timeline.take() if steps.profiled else []
    ended = steps.to_end and done < steps.length
    for position, shard, values in replica.links.client.leave():
        replica.variables.refresh(position, shard, values)
    if not replica.plan.is_lockstep:
        done, ended = _catch_up(replica, done, ended)
    if ended:
        feed.rewind(collectives)
    metrics = replica.metrics.merged(collectives) if steps.measured else {}
    return Outcome(done, value, ended, replica.status.rows - rows_before, metrics, {replica.rank: intervals})


def _run(replica: Replica, steps: Steps) -> tuple[int, object]:
    feed, links, by_rows = replica.inputs.training, replica.links, replica.code.is_compiled
    traces = replica.profiling if steps.profiled else replica.training
    # The shards of a Ray dataset start each pass together, so none can start again by itself.
    passes_together = bool(replica.inputs.datasets)
    may_differ = steps.to_end or by_rows or replica.has_empty_peer
    compares = replica.size > 1 and (passes_together or (may_differ and replica.plan.is_lockstep))
    mark = replica.timeline.mark if steps.profiled else lambda activity: None
    links.weights.set_all([1.0] * replica.size)
    done, last, restarted = 0, None, False
    while done < steps.length:
        mark(Activity.INPUT)
        batch = feed.next(wrap_around=not steps.to_end and not passes_together)
        weights = [_weight(batch, by_rows)]
        if compares:
            mark(Activity.WAITING)
            weights = _everyones(replica, weights[0])
        if max(weights) == _NO_BATCH:
            if steps.to_end or (replica.has_empty_peer and not compares):
                break
            if restarted or not passes_together:
                raise ConfigError("The data has ended, and calling data_creator again gave none.")
            feed.rewind(links.collectives)
            restarted = True
        elif max(weights) > 0:
            if compares:
                links.weights.set_all([max(weight, 0.0) for weight in weights])
            else:
                links.weights.set_own(weights[0])
            mark(Activity.COMPUTE)
            last = _step(replica, traces, batch, steps.measured) or last
            done, restarted = done + 1, False
    return done, last[0].outputs.join(last[1]) if last else None


def _step(
    replica: Replica, traces: Traces, batch: Batch | None, measured: bool
) -> tuple[Traced, Sequence[tf.Tensor]] | None:
    replica.status.ticks += 1
    replica.status.steps += 1
    if batch is None or not replica.links.weights.own:
        traces.run_idle()
        replica.metrics.add_idle_step()
        return None
    traced, outputs = traces.run(batch)
    replica.status.rows += batch.rows
    replica.has_trained = True
    if measured:
        replica.metrics.add(traced.outputs, outputs, batch.rows)
    return traced, outputs


def _catch_up(replica: Replica, done: int, ended: bool) -> tuple[int, bool]:
    """Replicas that did not wait for each other may have taken different numbers of steps."""
    counters = [keras_internals.counter(keras_internals.inner(each)) for each in replica.analysis.optimizers]
    own = np.array([done, not ended, *(int(counter.numpy()) for counter in counters)], np.int64)
    most, goes_on, *counts = np.max([sent[0] for sent in replica.links.collectives.all_gather([own]).wait()], axis=0)
    for counter, count in zip(counters, counts):
        counter.assign(count)
    return int(most), not goes_on


def validate(replica: Replica, limit: int | None, keeps_row_states: bool) -> Logs | Exception | None:
    """The metrics; or this replica's error, or None for another's. Training can go on in any case."""
    feed, collectives, error = replica.inputs.validation, replica.links.collectives, None
    assert feed is not None and replica.validation is not None
    traces, metrics = replica.validation
    if feed.is_endless and limit is None:
        return ConfigError("The validation data never ends. Pass the number of steps to validate on.")
    feed.rewind(collectives)
    kept = {id(replica.variables.at(position)) for position in replica.plan.step.row_states if keeps_row_states}
    with preserved([variable for variable in replica.analysis.changed if id(variable) not in kept]):
        _average_moving_statistics(replica)
        metrics.reset()
        in_lockstep = traces.in_lockstep and replica.size > 1
        try:
            _validation_pass(replica, feed, traces, metrics, limit, in_lockstep)
        except Exception as raised:
            error = None if collectives.was_abandoned else raised
            feed.abandon()
            if error and in_lockstep:
                collectives.give_up()
        collectives.was_abandoned = False
        if any(sent[0] for sent in collectives.all_gather([np.array(error is not None, np.int32)]).wait()):
            return error
        return metrics.merged(collectives)


def _validation_pass(
    replica: Replica, feed: Feed, traces: Traces, metrics: Metrics, limit: int | None, in_lockstep: bool
) -> None:
    links, by_rows = replica.links, replica.analysis.steps[-1].joins
    for done in itertools.count():
        batch = None if limit is not None and done >= limit else feed.next(wrap_around=False)
        weights = [_weight(batch, by_rows)]
        if in_lockstep:
            weights = _everyones(replica, weights[0])
        if max(weights) == _NO_BATCH:
            return
        replica.status.tick()
        if max(weights) == 0:
            continue
        if in_lockstep:
            links.weights.set_all([max(weight, 0.0) for weight in weights])
        if batch is None or not _weight(batch, by_rows):
            traces.run_idle()
            metrics.add_idle_step()
        else:
            traced, outputs = traces.run(batch)
            metrics.add(traced.outputs, outputs, batch.rows)


def _weight(batch: Batch | None, by_rows: bool) -> float:
    return _NO_BATCH if batch is None else float(batch.rows) if by_rows else 1.0


def _everyones(replica: Replica, weight: float) -> list[float]:
    return [float(sent[0]) for sent in replica.links.collectives.all_gather([np.array(weight)]).wait()]


def _average_moving_statistics(replica: Replica) -> None:
    moving = map(replica.variables.at, sorted(replica.plan.step.moving - replica.plan.step.row_states))
    variables = [variable for variable in moving if variable.dtype.is_floating]
    own = [np.array(replica.has_trained, np.int32), *(np.asarray(variable.numpy()) for variable in variables)]
    sent = replica.links.collectives.all_gather(own).wait()
    counted = [arrays[1:] for arrays in sent if arrays[0]] or [arrays[1:] for arrays in sent]
    for variable, values in zip(variables, zip(*counted)):
        variable.assign(np.array(mean_of(values)))
