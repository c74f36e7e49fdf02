"""The loop in which a replica trains."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.work import Work, ready
from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.data.dealing import Feed
from autodist_ray.engine.builtin.data.sent import Dealt
from autodist_ray.engine.builtin.data.sources import Batch
from autodist_ray.engine.builtin.joined.traces import JoinedTraces
from autodist_ray.engine.builtin.metrics import Result
from autodist_ray.engine.builtin.replica import AnyTraces, Replica
from autodist_ray.engine.builtin.sync.weights import NO_BATCH, weight_of
from autodist_ray.engine.builtin.traces import Traces
from autodist_ray.engine.protocol import Activity, Outcome, Steps
from autodist_ray.errors import ConfigError

_STEPS_A_COMPARISON = 100


def train(replica: Replica, steps: Steps) -> Outcome:
    """All replicas call it together."""
    collectives, gate = replica.links.collectives, replica.gate
    feed = Dealt(steps.shares[replica.rank], steps.forms[replica.rank]) if steps.shares else replica.inputs.training
    replica.end_validation()
    if steps.hashes_rows:
        replica.backup.clear()
        replica.inputs.training.mark_rows(replica.backup)
    replica.begin(steps, replica.metrics)
    if steps.fresh and (steps.measured or replica.code.is_compiled):
        replica.metrics.reset()
    if steps.fresh and steps.to_end:
        feed.rewind(collectives)
    if steps.fresh:
        replica.status.steps = 0
    rows_before = replica.status.rows
    replica.metrics.open(replica.rank)
    gate.begin()
    try:
        last = _run(replica, feed, steps)
    finally:
        if steps.hashes_rows:
            replica.backup.remove_file()
    gate.end()
    replica.status.step_number = None
    intervals = replica.timeline.take() if steps.profiled else []
    done, ended = gate.done, steps.to_end and gate.done < steps.length and not gate.has_stopped
    for position, shard, values in replica.links.client.leave():
        replica.variables.refresh(position, shard, values)
    if not replica.plan.is_lockstep:
        done, ended = _catch_up(replica, done, ended)
    else:
        replica.take_first_ranks_bits(_to_compare(replica, done, ended))
    replica.metrics.close(collectives)
    # Sent batches are Keras's, whose logs are all that it wants.
    value = last.outputs.join(last.tensors) if last and not steps.shares else None
    if ended:
        feed.rewind(collectives)
    outcome = Outcome(done, value, ended, replica.status.rows - rows_before, intervals={replica.rank: intervals})
    marks = {replica.rank: replica.inputs.training.take_marks()} if steps.hashes_rows else {}
    outcome = outcome._replace(compile_s=tuple(replica.training.compile_s), marks=marks)
    return replica.report(outcome, replica.metrics, steps)


def _run(replica: Replica, feed: Feed | Dealt, steps: Steps) -> Result | None:
    links, gate = replica.links, replica.gate
    traces = replica.profiling if steps.profiled else replica.training
    by_rows = traces.weighs_rows
    # The shards of a Ray dataset start each pass together, so none can start again by itself.
    passes_together = bool(replica.inputs.datasets)
    may_differ = steps.to_end or by_rows or replica.has_empty_peer
    compares = replica.size > 1 and (passes_together or (may_differ and replica.plan.is_lockstep))
    mark = replica.timeline.mark if steps.profiled else lambda activity: None
    links.weights.set_all([1.0] * replica.size)
    last, restarted = None, False
    while gate.done < steps.length and gate.passes():
        replica.status.begin_step(steps.first + gate.done)
        replica.undo.remember(gate.done)
        mark(Activity.INPUT)
        batch = replica.prefetch.next(feed, wrap_around=not steps.to_end and not passes_together)
        most = own = weight_of(batch, by_rows)
        weights: Work[Sequence[float]]
        if isinstance(traces, JoinedTraces) and traces.joins:
            mark(Activity.WAITING)
            batch, most = traces.agree(batch)
        elif compares:
            if steps.rows:
                own, weights = float(steps.rows[gate.done][replica.rank]), ready(steps.rows[gate.done])
            else:
                weights = links.peers.weights_of_all(own)
            # A replica that has rows knows that there will be a step, and begins it without waiting.
            if own <= 0:
                mark(Activity.WAITING)
            most = own if own > 0 else max(weights.wait())
        if most == NO_BATCH:
            if steps.to_end or (replica.has_empty_peer and not compares):
                break
            if restarted or not passes_together:
                raise ConfigError("The data has ended, and calling data_creator again gave none.")
            feed.rewind(links.collectives)
            restarted = True
        elif most > 0:
            if compares and not traces.joins:
                links.weights.expect(max(own, 0.0), weights)
            elif not traces.joins:
                links.weights.set_own(own)
            mark(Activity.COMPUTE)
            last = _step(replica, traces, batch, steps.measured) or last
            if compares and not traces.joins:
                weights.wait()
            gate.done, restarted = gate.done + 1, False
    return last


def _step(replica: Replica, traces: AnyTraces, batch: Batch | None, measured: bool) -> Result | None:
    replica.status.steps += 1
    if batch is None or not replica.links.weights.own:
        traces.run_idle()
        return None
    replica.summaries.batch = replica.gate.done, batch.form.rows if traces.joins and batch.form else batch.rows
    result = traces.run(batch)
    replica.status.rows += batch.rows
    replica.has_trained |= batch.rows > 0 or not traces.joins
    if measured or traces.weighs_rows:
        replica.metrics.add(result, batch.rows)
    return result


def _to_compare(replica: Replica, done: int, ended: bool) -> list[tf.Variable]:
    """What each replica computes for itself. Comparing all takes as long as a step, so short stretches share that."""
    plan, training = replica.plan, replica.training
    always = (
        training.assigned
        if isinstance(training, Traces)
        else list(map(replica.variables.at, sorted(plan.step.assigned)))
    )
    replica.steps_uncompared += done
    if replica.steps_uncompared < _STEPS_A_COMPARISON and not ended:
        return always
    replica.steps_uncompared = 0
    due = [*(at for at in plan.multiplied if len(plan.shards[at]) == 1), *sorted(plan.step.moving - plan.own_state)]
    return [*always, *map(replica.variables.at, due)]


def _catch_up(replica: Replica, done: int, ended: bool) -> tuple[int, bool]:
    """Replicas that did not wait for each other may have taken different numbers of steps."""
    counters = [keras_internals.counter(keras_internals.inner(each)) for each in replica.analysis.optimizers]
    own = np.array([done, not ended, *(int(counter.numpy()) for counter in counters)], np.int64)
    most, goes_on, *counts = np.max([sent[0] for sent in replica.links.collectives.all_gather([own]).wait()], axis=0)
    for counter, count in zip(counters, counts):
        counter.assign(count)
    return int(most), not goes_on
