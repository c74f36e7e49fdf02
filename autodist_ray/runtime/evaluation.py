"""Chunks of steps that do not train: a trainer's validation, and `evaluate` and `predict` under `distribute()`."""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import mean_of
from autodist_ray.comm.collectives import Collectives
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.data.batch import BatchSource
from autodist_ray.errors import ConfigError, TrainingError
from autodist_ray.model.values import preserved
from autodist_ray.protocol.messages import InferenceOptions, Outcome, Steps
from autodist_ray.runtime.gate import Gate
from autodist_ray.runtime.loop import run_steps
from autodist_ray.runtime.replica import Replica
from autodist_ray.runtime.steps.global_traces import GlobalTraces
from autodist_ray.runtime.steps.local_traces import LocalTraces
from autodist_ray.runtime.steps.logs import KerasLogs, StepLogs
from autodist_ray.runtime.steps.lowering import Result
from autodist_ray.runtime.steps.sent import SentSteps
from autodist_ray.runtime.steps.sums import Sums
from autodist_ray.runtime.steps.traces import Traces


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
    result = _run(replica, feed, traces, metrics, steps, Gate())
    if not (steps.pauses and isinstance(result, Outcome)):
        replica.end_validation()
    return result


class InferenceStep:
    """A `test_step` or `predict_step` that the driver has traced, on a replica that already holds its variables."""

    def __init__(self, replica: Replica, provider: SentSteps, first: WholeStep, options: InferenceOptions) -> None:
        sums = Sums(first.step, replica.analysis.model.metric_variables(), True)
        self._replica, self._predicts, self._logs = replica, options.predicts, KerasLogs(None, first.outputs, sums)
        self._traces: Traces = LocalTraces(replica.context, provider, options.jit_compile, None)
        self._returns_outputs = True
        # Sharded variables need every replica in every step.
        if (options.is_global or replica.plan.sharded) and replica.size > 1:
            self._traces = GlobalTraces(replica.context, provider, options.jit_compile, None, sums.ids)
            self._returns_outputs = not replica.rank

    def run(self, source: BatchSource, steps: Steps) -> Outcome | Exception | None:
        replica, gate = self._replica, Gate()
        logs = _Predictions(self._logs, gate, self._returns_outputs) if self._predicts else self._logs
        replica.begin(steps, logs)
        if not steps.first:
            average_moving_statistics(replica)
        return _run(replica, source, self._traces, logs, steps, gate)


class _Predictions(KerasLogs):
    """Keeps each batch's outputs in place of logs."""

    def __init__(self, logs: KerasLogs, gate: Gate, is_wanted: bool) -> None:
        super().__init__(None, logs.outputs, logs.sums)
        self.by_batch: dict[int, Nest] = {}
        self._gate, self._is_wanted = gate, is_wanted

    def add(self, result: Result, rows: int) -> None:
        values = [tensor.numpy() if isinstance(tensor, tf.Tensor) else tensor for tensor in result.tensors]
        if self._is_wanted:
            self.by_batch[self._gate.done] = result.outputs.with_values(values)


def _run(
    replica: Replica, feed: BatchSource, traces: Traces, metrics: StepLogs, steps: Steps, gate: Gate
) -> Outcome | Exception | None:
    """This replica's error is returned, and None stands for another's. Training can go on in any case."""
    collectives, error = replica.links.collectives, None
    metrics.open(replica.rank)
    try:
        run_steps(replica, feed, traces, metrics, steps, gate)
    except Exception as raised:
        error = None if collectives.was_abandoned else raised
        feed.abandon()
        if error and traces.in_lockstep and replica.size > 1:
            collectives.give_up()
    has_failed, done = _agreed_end(collectives, error is not None, gate.done)
    metrics.close(collectives, has_failed)
    if has_failed:
        return error
    if isinstance(metrics, _Predictions):
        return Outcome(done, predictions=metrics.by_batch, summaries=replica.summaries.take())
    return replica.report(Outcome(done, ended=done < steps.length), metrics, steps)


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
