"""Calls a fit's Keras callbacks, once, on the driver. What they change reaches the hosts before the next step."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from autodist_ray.engine.builtin import summaries
from autodist_ray.engine.builtin.compat import keras_loops, watching
from autodist_ray.engine.protocol import Outcome, Steps
from autodist_ray.errors import ConfigError
from autodist_ray.fit.hooks import Phase, needs_batches
from autodist_ray.fit.model_copy import ModelCopy


class Listeners:
    def __init__(self, callbacks: Sequence[Any], copy: ModelCopy, params: Mapping[str, Any]) -> None:
        self._callbacks, self._copy, self._model = callbacks, copy, copy.model
        per_execution = getattr(self._model, "steps_per_execution", 1)
        self.training_steps = per_execution if needs_batches(callbacks, Phase.TRAIN) else None
        """How many to take between batch hooks, if there are any."""
        self.validation_steps = per_execution if needs_batches(callbacks, Phase.TEST) else None
        self._model.stop_training = False
        copy.holders = [*(held for held in copy.holders if all(held is not new for new in callbacks)), *callbacks]
        for callback in callbacks:
            callback.set_model(self._model)
            callback.set_params(dict(params))

    @property
    def stop_training(self) -> bool:
        return bool(self._model.stop_training)

    @property
    def stop_evaluating(self) -> bool:
        return bool(self._model.stop_evaluating)

    def begin_training(self) -> int:
        """Returns the epoch to start from, if a callback has restored a backup."""
        self.tell("on_train_begin", {})
        return keras_loops.take_initial_epoch(self._model)

    def begin_validation(self) -> None:
        self._model.stop_evaluating = False
        self.tell("on_test_begin", {})

    def tell(self, hook: str, *args: Any) -> None:
        try:
            for callback in self._callbacks:
                if hasattr(callback, hook):
                    getattr(callback, hook)(*args)
        except TypeError as error:
            if "LearningRateSchedule" not in str(error):
                raise
            raise ConfigError(
                "A callback sets the learning rate, but the optimizer's rate is a schedule. Use one of the two."
            ) from None
        self._copy.push()

    def ask(self, steps: Steps) -> Steps:
        """Add what the callbacks give to a stretch, and want from it."""
        state = self._copy.mirror.take_metric_state()
        return steps._replace(
            takes_summaries=watching.has_summary_writer(), takes_metric_state=True, metric_state=state
        )

    def take(self, outcome: Outcome, changed: Sequence[str] | None = None) -> None:
        """`changed` are the keys that the stretch may have written. Default: those of training."""
        self._copy.mirror.note(self._copy.trained if changed is None else changed, outcome.metric_state)
        summaries.write(outcome.summaries)
