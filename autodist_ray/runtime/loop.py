"""The one loop in which a replica runs steps: for training, validation, evaluation and prediction."""

from __future__ import annotations

from typing import Sequence

from autodist_ray.comm.work import Work, ready
from autodist_ray.compat import tf_internals
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.messages import Activity, Steps
from autodist_ray.runtime.data.batch import Batch
from autodist_ray.runtime.data.feed import Feed
from autodist_ray.runtime.data.sent import Shares
from autodist_ray.runtime.gate import Gate
from autodist_ray.runtime.metrics import Result
from autodist_ray.runtime.replica import AnyMetrics, AnyTraces, Replica
from autodist_ray.runtime.steps.joined import JoinedTraces
from autodist_ray.runtime.steps.logs import KerasLogs
from autodist_ray.runtime.sync.weights import NO_BATCH, weight_of


def run_steps(
    replica: Replica, feed: Feed | Shares, traces: AnyTraces, metrics: AnyMetrics, steps: Steps, gate: Gate
) -> Result | None:
    """Returns the last step's result, and counts the steps in `gate.done`. All replicas call it together.

    It trains if the gate is the replica's own, which is the one that the driver can close.
    """
    links, trains = replica.links, gate is replica.gate
    to_end = steps.to_end or not trains
    # The shards of a Ray dataset start each pass together, so none can start again by itself.
    passes_together = trains and bool(replica.inputs.datasets)
    in_lockstep = replica.plan.is_lockstep if trains else traces.in_lockstep
    may_differ = to_end or traces.weighs_rows or replica.has_empty_peer
    compares = replica.size > 1 and not traces.joins and (passes_together or (may_differ and in_lockstep))
    mark = replica.timeline.mark if steps.profiled else lambda activity: None
    links.weights.set_all([1.0] * replica.size)
    # A chunk's length follows the clock, and a sum's last bits follow from where it is folded.
    folds_each_step = traces.joins and tf_internals.is_deterministic()
    last, restarted = None, False
    while gate.done < steps.length and gate.passes():
        replica.status.begin_step(steps.first + gate.done)
        if trains:
            replica.undo.remember(gate.done)
        mark(Activity.INPUT)
        batch = replica.prefetch.next(feed, wrap_around=not to_end and not passes_together)
        most = own = weight_of(batch, traces.weighs_rows)
        weights: Work[Sequence[float]] | None = None
        if isinstance(traces, JoinedTraces) and traces.joins:
            mark(Activity.WAITING)
            batch, most = traces.agree(batch)
        elif compares:
            weights = ready(feed.rows[gate.done]) if isinstance(feed, Shares) else links.peers.weights_of_all(own)
            links.weights.expect(max(own, 0.0), weights)
            # A replica that has rows knows that there will be a step, and begins to train without waiting.
            if own <= 0 or not trains:
                mark(Activity.WAITING)
                most = max(weights.wait())
        else:
            links.weights.set_own(own)
        if most > 0:
            mark(Activity.COMPUTE)
            last = _step(replica, traces, metrics, batch, steps, gate) or last
            if weights:
                weights.wait()
            if folds_each_step and isinstance(metrics, KerasLogs):
                metrics.sums.fold_so_far(links.collectives)
            gate.done, restarted = gate.done + 1, False
        elif most != NO_BATCH:
            gate.done += not trains  # A batch with no rows is no training step.
        elif to_end or (replica.has_empty_peer and not (compares or traces.joins)):
            break
        elif restarted or not passes_together:
            raise ConfigError("The data has ended, and calling data_creator again gave none.")
        else:
            feed.rewind(links.collectives)
            restarted = True
    return last


def _step(
    replica: Replica, traces: AnyTraces, metrics: AnyMetrics, batch: Batch | None, steps: Steps, gate: Gate
) -> Result | None:
    trains = gate is replica.gate
    replica.status.steps += trains
    if batch is None or not replica.links.weights.own:
        traces.run_idle()
        return None
    replica.summaries.batch = gate.done, batch.sharding.rows if traces.joins and batch.sharding else batch.rows
    result = traces.run(batch)
    if trains:
        replica.status.rows += batch.rows
        replica.has_trained |= batch.rows > 0 or not traces.joins
    if steps.measured or traces.weighs_rows:
        metrics.add(result, batch.rows)
    return result
