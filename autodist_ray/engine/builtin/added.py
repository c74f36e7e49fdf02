"""A Keras model's `test_step` or `predict_step`, added to a replica that already holds the model's variables."""

from __future__ import annotations

import pickle

import keras
import tensorflow as tf

from autodist_ray.engine.builtin import validation
from autodist_ray.engine.builtin.compat.keras_internals import raw
from autodist_ray.engine.builtin.data.sent import Dealt
from autodist_ray.engine.builtin.model import randomness
from autodist_ray.engine.builtin.model.sending import SentModel
from autodist_ray.engine.builtin.model.user_code import UserCode
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.builtin.trace.analysis import StepAnalysis
from autodist_ray.engine.builtin.trace.merging import merges_for, metrics_for
from autodist_ray.engine.builtin.traces import Traces
from autodist_ray.engine.protocol import Added, Dealing, Outcome, Steps
from autodist_ray.errors import UnsupportedError

_NO_INPUTS = pickle.dumps(())


class AddedStep:
    """It has a new copy of the model's Python objects, as a new trace in Keras would see them as they are now.

    Make it, and call its methods, on the replica's own thread.
    """

    def __init__(self, replica: Replica, sent: SentModel, predicts: bool, types: bytes, splits: bool) -> None:
        self._replica, self._predicts, self._types = replica, predicts, types
        self._reached = sent.open(replica.code.models[0])
        dealing = Dealing.ONE_REPLICA if not splits else Dealing.IN_TURN if predicts else Dealing.BY_ROWS
        code, analysis = self._analyse(dealing)
        if dealing is not Dealing.ONE_REPLICA and _needs_one_replica(analysis):
            dealing = Dealing.ONE_REPLICA
            code, analysis = self._analyse(dealing)
        step = analysis.steps[-1]
        step.jit_compile = step.jit_compile or bool(self._reached.model.jit_compile)
        written = [member for member in analysis.model.members if id(member.variable) in step.usage.written]
        for member in written:
            if randomness.is_seed(member.variable) and member.position not in replica.plan.step.moving:
                member.variable.assign(randomness.for_rank(member.variable.numpy(), replica.rank))
        can_run = not analysis.info.read_whole & replica.plan.remote
        self.added = Added(dealing, frozenset(member.position for member in written), can_run)
        self._traces = Traces(analysis, step, replica.plan, replica.synced, replica.links, replica.summaries)
        self._metrics = metrics_for(code, analysis, step)

    def run(self, steps: Steps) -> Outcome | Exception | None:
        """All replicas call it together. An error is returned, and None stands for another replica's."""
        replica = self._replica
        feed = Dealt(steps.shares[replica.rank])
        replica.begin(steps, self._metrics)
        if not steps.first:
            validation.average_moving_statistics(replica)
        if self._predicts:
            return self._predict(feed, steps)
        self._metrics.add_idle_step()
        done = validation.run_batches(replica, feed, self._traces, self._metrics, steps)
        return replica.report(Outcome(done), self._metrics, steps) if isinstance(done, int) else done

    def _predict(self, feed: Dealt, steps: Steps) -> Outcome | Exception:
        outputs, status = {}, self._replica.status
        try:
            for number in range(steps.length):
                status.begin_step(steps.first + number)
                batch = self._replica.prefetch.next(feed, wrap_around=False)
                if batch and batch.flat:
                    traced, tensors = self._traces.run(batch)
                    values = [tensor.numpy() if isinstance(tensor, tf.Tensor) else tensor for tensor in tensors]
                    outputs[number] = traced.outputs.with_values(values)
        except Exception as error:
            return error
        return Outcome(steps.length, predictions=outputs)

    def _analyse(self, dealing: Dealing) -> tuple[UserCode, StepAnalysis]:
        replica, model = self._replica, self._reached.model
        # The replica's variables come first, and so keep their positions.
        models = ([member.wrapper for member in replica.analysis.model.members], self._reached.parts, model)
        given = {
            "model_creator": lambda: models,
            "train_step": lambda *_: None,
            "validation_step": (lambda *inputs: model.predict_step(inputs[-1])) if self._predicts else None,
            "config": None,
        }
        code = UserCode(given, replica.rank, replica.size if dealing is Dealing.BY_ROWS else 1, None)
        analysis = StepAnalysis(code, replica.analysis.tracer, _NO_INPUTS, self._types)
        for member in analysis.model.members[len(replica.analysis.model.members) :]:
            raise UnsupportedError(f"The step makes the variable {member.name}. Build the whole model first.")
        return code, analysis


def _needs_one_replica(analysis: StepAnalysis) -> bool:
    """Whether each batch leaves state for the next, or the metrics cannot be merged."""
    step = analysis.steps[-1]
    metrics: list[keras.Metric] = list(analysis.metrics_of(step).values()) if step.joins else []
    merged = {id(raw(variable)) for metric in metrics for variable in metric.variables}
    carried = [variable for variable in analysis.changed if id(variable) not in merged]
    has_state = any(not randomness.is_seed(variable) and "step_randomness" not in variable.name for variable in carried)
    return has_state or merges_for(analysis, step)[1] is not None
