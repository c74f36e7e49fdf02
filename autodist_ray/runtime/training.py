"""A chunk of training steps on one replica: what comes before the loop, and what after."""

from __future__ import annotations

import contextlib
import time

import numpy as np
import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.data.batch import BatchSource
from autodist_ray.protocol.messages import Effort, Outcome, Steps
from autodist_ray.runtime.loop import run_steps
from autodist_ray.runtime.replica import Replica

_STEPS_A_COMPARISON = 100


def train(replica: Replica, feed: BatchSource, steps: Steps) -> Outcome:
    """All replicas call it together."""
    collectives, gate, metrics = replica.links.collectives, replica.gate, replica.metrics
    replica.end_validation()
    replica.begin(steps, metrics)
    if steps.fresh:
        replica.status.steps = 0
        if steps.measured or replica.program.is_compiled:
            metrics.reset()
        if steps.to_end:
            feed.rewind(collectives)
    traces = replica.training_for(steps.is_waited_for)
    traces.follow(steps.balance)
    if steps.shares:
        feed.coming()  # Fetching a call's arrays is the links' time, and not this replica's.
    rows_before, waited_before, start = replica.status.rows, replica.links.waited_s, time.monotonic()
    input_before, traces_before = replica.status.input_s, traces.used
    if traces is replica.training:
        metrics.open(replica.rank)
    gate.begin()
    if steps.hashes_rows:
        replica.inputs.training.mark_rows(replica.backup)
    with replica.backup.for_one_call(steps.backs_up_hashes) if steps.hashes_rows else contextlib.nullcontext():
        last = run_steps(replica, feed, replica.profiling if steps.profiled else traces, metrics, steps, gate)
    seconds, rows = time.monotonic() - start, replica.status.rows - rows_before
    busy_s, input_s = seconds - (replica.links.waited_s - waited_before), replica.status.input_s - input_before
    effort = Effort(gate.done, rows, seconds, busy_s, input_s, gate.done == 1 and traces.used != traces_before)
    gate.end()
    replica.status.step_number = None
    intervals = {replica.rank: replica.timeline.take() if steps.profiled else []}
    done, ended = gate.done, steps.to_end and gate.done < steps.length and not gate.has_stopped
    for position, shard, values in replica.links.client.leave():
        replica.variables.refresh(position, shard, values)
    if replica.plan.is_lockstep:
        replica.take_first_ranks_bits(_to_compare(replica, done, ended))
    else:
        done, ended = _catch_up(replica, done, ended)
    metrics.close(collectives)
    is_wanted = not steps.shares or (steps.takes_value and not replica.rank)
    value = last.outputs.join(last.tensors) if last and is_wanted else None
    if ended:
        feed.rewind(collectives)
    marks = {replica.rank: replica.inputs.training.take_marks()} if steps.hashes_rows else {}
    outcome = Outcome(done, value, ended, rows, intervals=intervals, compile_s=tuple(traces.compile_s), marks=marks)
    outcome = replica.report(outcome, metrics, steps)
    return outcome._replace(efforts={replica.rank: effort._replace(closing_s=time.monotonic() - start - seconds)})


def _to_compare(replica: Replica, done: int, ended: bool) -> list[tf.Variable]:
    """What each replica computes for itself. Comparing all takes as long as a step, so short chunks share that."""
    plan, always = replica.plan, replica.written_alike
    replica.steps_uncompared += done
    if replica.steps_uncompared < _STEPS_A_COMPARISON and not ended:
        return always
    replica.steps_uncompared = 0
    due = [
        *(at for at in plan.rounded_apart if len(plan.shards[at]) == 1),
        *sorted(plan.step.moving - plan.own_state - plan.sharded),
    ]
    return [*always, *map(replica.variables.at, due)]


def _catch_up(replica: Replica, done: int, ended: bool) -> tuple[int, bool]:
    """Replicas that did not wait for each other may have taken different numbers of steps."""
    counters = [keras_internals.counter(keras_internals.inner(each)) for each in replica.analysis.optimizers]
    own = np.array([done, not ended, *(int(counter.numpy()) for counter in counters)], np.int64)
    most, goes_on, *counts = np.max([sent[0] for sent in replica.links.collectives.all_gather([own]).wait()], axis=0)
    for counter, count in zip(counters, counts):
        counter.assign(count)
    return int(most), not goes_on
