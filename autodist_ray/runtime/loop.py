"""The one loop in which a replica runs steps: for training, validation, evaluation and prediction."""

from __future__ import annotations

import functools
import time
from typing import Callable

from autodist_ray.compat import tf_internals
from autodist_ray.data.batch import Batch, BatchSource
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.messages import Activity, Steps
from autodist_ray.runtime.agreement import NO_BATCH, Agreement, OnGlobalBatch, OnWeights
from autodist_ray.runtime.gate import Gate
from autodist_ray.runtime.replica import Replica
from autodist_ray.runtime.steps.global_traces import GlobalTraces
from autodist_ray.runtime.steps.logs import StepLogs
from autodist_ray.runtime.steps.lowering import Result
from autodist_ray.runtime.steps.traces import Traces


def run_steps(
    replica: Replica, source: BatchSource, traces: Traces, logs: StepLogs, steps: Steps, gate: Gate
) -> Result | None:
    """Returns the last step's result, and counts the steps in `gate.done`. All replicas call it together.

    It trains if the gate is the replica's own, which is the one that the driver can close.
    """
    trains = gate is replica.gate
    to_end = steps.to_end or not trains
    mark = replica.timeline.mark if steps.profiled else lambda activity: None
    agreement = _agreement(replica, source, traces, logs, trains, to_end, functools.partial(mark, Activity.WAITING))
    last, restarted = None, False
    while gate.done < steps.length and gate.passes():
        replica.status.begin_step(steps.first + gate.done)
        if trains:
            replica.undo.remember(gate.done)
        mark(Activity.INPUT)
        start, waited_before = time.monotonic(), replica.links.waited_s
        batch = replica.prefetch.next(source, wrap_around=not (to_end or replica.starts_passes_together))
        replica.status.input_s += max(time.monotonic() - start - (replica.links.waited_s - waited_before), 0)
        batch, most = agreement.begin(batch, gate.done)
        if most > 0:
            mark(Activity.COMPUTE)
            last = _step(replica, traces, logs, batch, steps, gate) or last
            agreement.end()
            gate.done, restarted = gate.done + 1, False
        elif most != NO_BATCH:
            gate.done += not trains  # A batch with no rows is no training step.
        elif to_end or (replica.has_empty_peer and not agreement.knows_the_others):
            break
        elif restarted or not replica.starts_passes_together:
            raise ConfigError("The data has ended, and calling data_creator again gave none.")
        else:
            source.rewind(replica.links.collectives)
            restarted = True
    return last


def _agreement(
    replica: Replica,
    source: BatchSource,
    traces: Traces,
    logs: StepLogs,
    trains: bool,
    to_end: bool,
    on_wait: Callable[[], None],
) -> Agreement:
    links = replica.links
    if isinstance(traces, GlobalTraces):
        # A chunk's length follows the clock, and a sum's last bits follow from where it is folded.
        fold = functools.partial(logs.sums.fold_so_far, links.collectives)
        return OnGlobalBatch(links, traces, on_wait, fold if tf_internals.is_deterministic() else lambda: None)
    in_lockstep = replica.plan.is_lockstep if trains else traces.in_lockstep
    weights_may_differ = to_end or replica.has_empty_peer or not traces.is_own
    if replica.size > 1 and ((trains and replica.starts_passes_together) or (in_lockstep and weights_may_differ)):
        return OnWeights(links, traces, source, trains, on_wait)
    return Agreement(links, traces)


def _step(
    replica: Replica, traces: Traces, logs: StepLogs, batch: Batch | None, steps: Steps, gate: Gate
) -> Result | None:
    rows = batch.rows if batch else 0
    global_rows = batch.sharding.rows if batch and batch.sharding else 0
    replica.summaries.batch = gate.done, global_rows or rows
    trains = gate is replica.gate
    replica.status.steps += trains
    result = traces.run(batch)
    if result is None:
        return None
    if trains:
        replica.status.rows += rows
        replica.has_trained |= rows > 0 or traces.is_own
    # Reading an own step's numbers takes time, so they are summed only if they are wanted.
    if steps.measured or not traces.is_own:
        logs.add(result, rows)
    return result
