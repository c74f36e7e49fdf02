"""A `test_step` or `predict_step` that the driver has traced, added to a replica that already holds its variables."""

from __future__ import annotations

import tensorflow as tf

from autodist_ray.engine.builtin import validation
from autodist_ray.engine.builtin.data.sent import Dealt
from autodist_ray.engine.builtin.joined.logs import KerasLogs
from autodist_ray.engine.builtin.joined.shipping import SentSteps
from autodist_ray.engine.builtin.joined.sums import Sums
from autodist_ray.engine.builtin.joined.traces import JoinedTraces
from autodist_ray.engine.builtin.joined.whole import WholeStep
from autodist_ray.engine.builtin.metrics import Result
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.protocol import Adding, Outcome, Steps


class AddedStep:
    """Make it, and call its methods, on the replica's own thread."""

    def __init__(self, replica: Replica, source: SentSteps, first: WholeStep, how: Adding) -> None:
        self._replica, self._predicts = replica, how.predicts
        sums = Sums(first.step, replica.analysis.model.metric_variables(), True)
        self._traces = JoinedTraces(replica.rig, source, how.joins, sums.ids, how.jit_compile, None)
        self._logs = KerasLogs(None, first.outputs, sums)

    def run(self, steps: Steps) -> Outcome | Exception | None:
        """All replicas call it together. An error is returned, and None stands for another replica's."""
        replica = self._replica
        feed = Dealt(steps.shares[replica.rank], steps.forms[replica.rank])
        replica.begin(steps, self._logs)
        if not steps.first:
            validation.average_moving_statistics(replica)
        if not self._predicts:
            done = validation.run_batches(replica, feed, self._traces, self._logs, steps)
            return replica.report(Outcome(done), self._logs, steps) if isinstance(done, int) else done
        outputs = {}

        def keep(number: int, result: Result) -> None:
            values = [tensor.numpy() if isinstance(tensor, tf.Tensor) else tensor for tensor in result.tensors]
            if not (self._traces.joins and replica.rank):
                outputs[number - steps.first] = result.outputs.with_values(values)

        done = validation.run_batches(replica, feed, self._traces, self._logs, steps, keep)
        return Outcome(done, predictions=outputs, summaries=replica.summaries.take()) if isinstance(done, int) else done
