"""Counts how long a program's steps have taken, to tell when another layout is worth the seconds of trying it."""

from __future__ import annotations

from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver.distribute.remote_step import Batches
from autodist_ray.protocol.messages import Outcome

WORTH_TUNING_S = 2.0
# Taking hosts back ends the runners, so a program that trains must then start again too.
WORTH_WIDENING_S = 5.0
# No exchange is quick enough for a shorter step to gain from a second host.
LEAST_STEP_S = 0.002
# A call takes this long with nothing to send. Delays beyond it count once there have been so many.
CALL_S, _LEAST_DELAYS = 0.05, 3


class Workload:
    def __init__(self) -> None:
        self._seen: set[WholeStep] = set()
        self._training_s, self._steps = 0.0, 0
        self._delays_s, self._delays = 0.0, 0
        self._inference_s = self._this_prediction_s = 0.0
        self.has_predicted_long = False
        """In one call."""

    @property
    def step_s(self) -> float:
        """Of training."""
        return self._training_s / max(self._steps, 1)

    @property
    def whole_step_s(self) -> float:
        """With the time in which its data and the weights were on their way."""
        return (self._training_s + self._delays_s) / max(self._steps, 1)

    def is_held_up(self, fraction: float) -> bool:
        """Whether the links have taken seconds, and that fraction of what the steps have."""
        is_long = self._delays >= _LEAST_DELAYS and self._delays_s >= max(WORTH_TUNING_S, fraction * self._training_s)
        return is_long and self.step_s >= LEAST_STEP_S

    def forget_traces(self) -> None:
        self._seen.clear()

    def note_sending(self, seconds: float) -> None:
        if seconds > CALL_S:
            self._delays_s, self._delays = self._delays_s + seconds - CALL_S, self._delays + 1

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
            longest = max(outcome.efforts.values(), key=lambda effort: effort.seconds)
            self._training_s, self._steps = self._training_s + longest.seconds, self._steps + longest.steps
            if longest.steps == outcome.steps:  # Otherwise a snapshot has cut it, and these are of its last part.
                self.note_sending(seconds - longest.seconds)
        elif first:
            self._inference_s += seconds
            self._this_prediction_s += seconds * how.predicts
            self.has_predicted_long |= self._this_prediction_s >= WORTH_WIDENING_S
