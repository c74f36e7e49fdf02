"""The loops that a replica runs: training and validation."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from autodist_ray.checkpoint.state import mean_of
from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.data.dealing import Batch, Feed
from autodist_ray.engine.builtin.metrics import preserved
from autodist_ray.engine.builtin.profiling import COMPUTE, INPUT, WAITING
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.protocol import Outcome, Steps
from autodist_ray.errors import ConfigError

_NO_BATCH = -1.0


def train(replica: Replica, steps: Steps) -> Outcome:
    if steps.fresh and (steps.measured or replica.program.is_compiled):
        replica.tally.reset()
    if steps.fresh and steps.to_end:
        rewind(replica, replica.feed)
    if steps.fresh:
        replica.steps_taken = 0
    rows_before = replica.rows
    done, value = _run(replica, steps)
    spans = replica.timeline.take() if steps.profiled else []
    ended = steps.to_end and done < steps.length
    for position, shard, values in replica.client.leave():
        replica.holdings.refresh(position, shard, values)
    if not replica.routes.is_lockstep:
        done, ended = _catch_up(replica, done, ended)
    if ended:
        rewind(replica, replica.feed)
    metrics = replica.tally.merged(replica.group) if steps.measured else {}
    return Outcome(done, value, ended, replica.rows - rows_before, metrics, {replica.rank: spans})


def _run(replica: Replica, steps: Steps) -> tuple[int, Any]:
    feed, by_rows, variants = replica.feed, replica.program.is_compiled, replica.steps[steps.profiled]
    # The shards of a Ray dataset start each pass together, so none can start again by itself.
    passes_together = bool(replica.datasets)
    may_differ = steps.to_end or by_rows or replica.has_empty
    compares = replica.size > 1 and (passes_together or (may_differ and replica.routes.is_lockstep))
    mark = replica.timeline.mark if steps.profiled else None
    _weigh(replica, [1.0] * replica.size)
    done, last, restarted = 0, None, False
    while done < steps.length:
        if mark:
            mark(INPUT)
        batch = feed.next(wrap_around=not steps.to_end and not passes_together)
        weights = [_NO_BATCH if batch is None else float(batch.rows) if by_rows else 1.0]
        if compares:
            if mark:
                mark(WAITING)
            weights = [float(sent[0]) for sent in replica.group.gather([np.array(weights[0])])]
        if max(weights) == _NO_BATCH:
            if steps.to_end or (replica.has_empty and not compares):
                break
            if restarted or not passes_together:
                raise ConfigError("The data has ended, and calling data_creator again gave none.")
            rewind(replica, feed)
            restarted = True
        elif max(weights) > 0:
            if compares or by_rows:
                _weigh(replica, [max(weight, 0.0) for weight in weights])
            if mark:
                mark(COMPUTE)
            last = _step(replica, steps, variants, batch) or last
            done, restarted = done + 1, False
    return done, last and last[0].results.join(last[1])


def _step(replica: Replica, steps: Steps, variants: Any, batch: Batch | None) -> Any:
    replica.ticks += 1
    replica.steps_taken += 1
    if batch is None or not replica.client.weight:
        replica.idle_step(steps.profiled).run([])
        return None
    traced = variants.for_batch(batch)
    outputs = traced.run(batch.flat) or ()
    replica.rows += batch.rows
    replica.has_trained = True
    if steps.measured:
        replica.tally.add(traced.results.scalars, outputs, batch.rows)
    return traced, outputs


def _weigh(replica: Replica, weights: Sequence[float]) -> None:
    """`weights` are everyone's by rank, or only this replica's where it waits for no other."""
    own = weights[replica.rank] if len(weights) == replica.size else weights[0]
    replica.client.weight = own
    if len(weights) == replica.size:
        replica.group.weights = weights
        if replica.reducer.collectives:
            replica.reducer.collectives.set_share(own / sum(weights))


def _catch_up(replica: Replica, done: int, ended: bool) -> tuple[int, bool]:
    """Replicas that did not wait for each other may have taken different numbers of steps."""
    counters = [keras_internals.counter(keras_internals.inner(o)) for o in replica.probe.optimizers]
    own = np.array([done, not ended, *(int(counter.numpy()) for counter in counters)], np.int64)
    most, goes_on, *counts = np.max([sent[0] for sent in replica.group.gather([own])], axis=0)
    for counter, count in zip(counters, counts):
        counter.assign(count)
    return int(most), not goes_on


def rewind(replica: Replica, feed: Feed) -> None:
    """Move all replicas to the start of the same pass."""
    sent = replica.group.gather([np.array(feed.next_whole_passes(), np.int64)])
    feed.begin(np.max([arrays[0] for arrays in sent], axis=0))


def validate(replica: Replica, limit: int | None) -> dict[str, Any] | Exception | None:
    """The metrics; or this replica's error, or None for another's. Training can go on in any case."""
    feed, group, error = replica.validation_feed, replica.group, None
    assert feed is not None
    if feed.is_endless and limit is None:
        return ConfigError("The validation data never ends. Pass the number of steps to validate on.")
    rewind(replica, feed)
    with preserved(replica.probe.changed):
        _average_moving_statistics(replica)
        replica.validation_tally.reset()
        try:
            _validation_pass(replica, feed, limit)
        except Exception as raised:
            error = raised
        if any(sent[0] for sent in group.gather([np.array(error is not None, np.int32)])):
            return error
        return replica.validation_tally.merged(group)


def _validation_pass(replica: Replica, feed: Feed, limit: int | None) -> None:
    done = 0
    while done != limit and (batch := feed.next(wrap_around=False)) is not None:
        traced = replica.validation_steps.for_batch(batch)
        replica.validation_tally.add(traced.results.scalars, traced.run(batch.flat), batch.rows)
        replica.ticks += 1
        done += 1


def _average_moving_statistics(replica: Replica) -> None:
    moving = map(replica.holdings.variable_at, sorted(replica.routes.step_info.moving))
    variables = [variable for variable in moving if variable.dtype.is_floating]
    sent = replica.group.gather([np.array(replica.has_trained, np.int32), *(np.asarray(v.numpy()) for v in variables)])
    counted = [arrays[1:] for arrays in sent if arrays[0]] or [arrays[1:] for arrays in sent]
    for variable, values in zip(variables, zip(*counted)):
        variable.assign(np.array(mean_of(values)))
