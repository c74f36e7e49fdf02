"""Counts how long a program's steps have taken, to tell when more hosts are worth the seconds of trying them."""

from __future__ import annotations

from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver.distribute.remote_step import Batches
from autodist_ray.protocol.messages import Outcome

WORTH_TUNING_S = 2.0
# Taking hosts back ends the runners, so a program that trains must then start again too.
WORTH_WIDENING_S = 5.0
# No exchange is quick enough for a shorter step to gain from a second host.
LEAST_STEP_S = 0.002


class Workload:
    def __init__(self) -> None:
        self._seen: set[WholeStep] = set()
        self._training_s, self._steps = 0.0, 0
        self._inference_s = self._this_prediction_s = 0.0
        self.has_predicted_long = False
        """In one call."""

    @property
    def step_s(self) -> float:
        """Of training."""
        return self._training_s / max(self._steps, 1)

    @property
    def has_trained_long(self) -> bool:
        return self._training_s >= WORTH_TUNING_S and self.step_s >= LEAST_STEP_S

    @property
    def has_inferred_long(self) -> bool:
        return self._inference_s >= WORTH_TUNING_S

    def note(self, batches: Batches, outcome: Outcome, first: int, seconds: float) -> None:
        """A chunk with a new trace is mostly tracing. A call with one batch to infer is mostly the round trip."""
        traces, how = {item.whole for item in batches.items}, batches.step.how
        if not first:
            self._this_prediction_s = 0.0
        if not traces <= self._seen:
            self._seen |= traces
        elif not how:
            self._training_s += max(effort.seconds for effort in outcome.efforts.values())
            self._steps += max(effort.steps for effort in outcome.efforts.values())
        elif first:
            self._inference_s += seconds
            self._this_prediction_s += seconds * how.predicts
            self.has_predicted_long |= self._this_prediction_s >= WORTH_WIDENING_S
