"""The loop in which a replica trains."""

from __future__ import annotations

import zlib
from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.work import Work, ready
from autodist_ray.engine.builtin.compat import keras_internals
from autodist_ray.engine.builtin.data.dealing import Feed
from autodist_ray.engine.builtin.data.sent import Dealt
from autodist_ray.engine.builtin.data.sources import Batch
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.builtin.sync.weights import NO_BATCH, weight_of
from autodist_ray.engine.builtin.trace.tracer import Traced
from autodist_ray.engine.builtin.traces import Traces
from autodist_ray.engine.protocol import Activity, Outcome, Steps
from autodist_ray.errors import ConfigError

_STEPS_A_COMPARISON = 100


def train(replica: Replica, steps: Steps) -> Outcome:
    """All replicas call it together."""
    collectives, gate = replica.links.collectives, replica.gate
    feed = Dealt(steps.shares[replica.rank]) if steps.shares else replica.inputs.training
    replica.end_validation()
    replica.begin(steps, replica.metrics)
    if steps.fresh and (steps.measured or replica.code.is_compiled):
        replica.metrics.reset()
    if steps.fresh and steps.to_end:
        feed.rewind(collectives)
    if steps.fresh:
        replica.status.steps = 0
    rows_before = replica.status.rows
    gate.begin()
    value = _run(replica, feed, steps)
    gate.end()
    replica.status.step_number = None
    intervals = replica.timeline.take() if steps.profiled else []
    done, ended = gate.done, steps.to_end and gate.done < steps.length and not gate.has_stopped
    for position, shard, values in replica.links.client.leave():
        replica.variables.refresh(position, shard, values)
    if not replica.plan.is_lockstep:
        done, ended = _catch_up(replica, done, ended)
    else:
        _take_first_ranks_bits(replica, [*replica.training.assigned, *_multiplied_if_due(replica, done)])
    if ended:
        feed.rewind(collectives)
    outcome = Outcome(done, value, ended, replica.status.rows - rows_before, intervals={replica.rank: intervals})
    return replica.report(outcome._replace(compile_s=tuple(replica.training.compile_s)), replica.metrics, steps)


def _run(replica: Replica, feed: Feed | Dealt, steps: Steps) -> object:
    links, gate, by_rows = replica.links, replica.gate, replica.code.is_compiled
    traces = replica.profiling if steps.profiled else replica.training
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
        if compares:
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
            if compares:
                links.weights.expect(max(own, 0.0), weights)
            else:
                links.weights.set_own(own)
            mark(Activity.COMPUTE)
            last = _step(replica, traces, batch, steps.measured) or last
            if compares:
                weights.wait()
            gate.done, restarted = gate.done + 1, False
    # Sent batches are Keras's, whose logs are all that it wants.
    return last[0].outputs.join(last[1]) if last and not steps.shares else None


def _step(
    replica: Replica, traces: Traces, batch: Batch | None, measured: bool
) -> tuple[Traced, Sequence[tf.Tensor]] | None:
    replica.status.steps += 1
    if batch is None or not replica.links.weights.own:
        traces.run_idle()
        replica.metrics.add_idle_step()
        return None
    replica.summaries.batch = replica.gate.done, batch.rows
    traced, outputs = traces.run(batch)
    replica.status.rows += batch.rows
    replica.has_trained = True
    if measured:
        replica.metrics.add(traced.outputs, outputs, batch.rows)
    return traced, outputs


def _multiplied_if_due(replica: Replica, done: int) -> list[tf.Variable]:
    """Comparing them takes about as long as a step, so short stretches share one comparison."""
    replica.steps_uncompared += done
    if replica.steps_uncompared < _STEPS_A_COMPARISON:
        return []
    replica.steps_uncompared = 0
    return [replica.variables.at(at) for at in replica.plan.multiplied if len(replica.plan.shards[at]) == 1]


def _take_first_ranks_bits(replica: Replica, variables: Sequence[tf.Variable]) -> None:
    """Hosts with other processors or numbers of threads round differently, which must not add up."""
    if not variables:
        return
    gather = lambda arrays: replica.links.collectives.all_gather(arrays).wait()
    own = [np.asarray(variable.numpy()) for variable in variables]
    sums = np.array([sent[0] for sent in gather([np.array([zlib.crc32(values.tobytes()) for values in own])])])
    differing = np.flatnonzero((sums != sums[0]).any(axis=0)).tolist()
    if differing:
        first = gather([] if replica.rank else [np.frombuffer(own[at].tobytes(), np.uint8) for at in differing])[0]
        for at, data in zip(differing, first):
            variables[at].assign(np.array(data.view(own[at].dtype).reshape(own[at].shape)))


def _catch_up(replica: Replica, done: int, ended: bool) -> tuple[int, bool]:
    """Replicas that did not wait for each other may have taken different numbers of steps."""
    counters = [keras_internals.counter(keras_internals.inner(each)) for each in replica.analysis.optimizers]
    own = np.array([done, not ended, *(int(counter.numpy()) for counter in counters)], np.int64)
    most, goes_on, *counts = np.max([sent[0] for sent in replica.links.collectives.all_gather([own]).wait()], axis=0)
    for counter, count in zip(counters, counts):
        counter.assign(count)
    return int(most), not goes_on
