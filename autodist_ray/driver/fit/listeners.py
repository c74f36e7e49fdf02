"""Calls a fit's Keras callbacks, once, on the driver. What they change reaches the hosts before the next step."""

from __future__ import annotations

from typing import Mapping, Sequence

import keras

from autodist_ray.compat import keras_loops
from autodist_ray.driver.fit.batch_hooks import needs_batches
from autodist_ray.driver.fit.model_copy import ModelCopy
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.messages import Logs, Phase


class Listeners:
    def __init__(
        self, callbacks: Sequence[keras.callbacks.Callback], copy: ModelCopy, params: Mapping[str, int | None]
    ) -> None:
        self._callbacks, self.copy, self._model = callbacks, copy, copy.model
        per_execution = getattr(self._model, "steps_per_execution", 1)
        self.batch_steps = {phase: per_execution for phase in Phase if needs_batches(callbacks, phase)}
        """For each phase that has batch hooks, how many steps to take between them."""
        self._model.stop_training = False
        copy.holders = [*(held for held in copy.holders if all(held is not new for new in callbacks)), *callbacks]
        for callback in callbacks:
            callback.set_model(self._model)
            callback.set_params(dict(params))

    def stops(self, phase: Phase) -> bool:
        return bool(self._model.stop_training if phase is Phase.TRAIN else self._model.stop_evaluating)

    def begin_training(self) -> int:
        """Returns the epoch to start from, if a callback has restored a backup."""
        self.tell("on_train_begin", {})
        return keras_loops.take_initial_epoch(self._model)

    def begin_validation(self) -> None:
        self._model.stop_evaluating = False
        self.tell("on_test_begin", {})

    def tell(self, hook: str, *args: int | Logs) -> None:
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
        self.copy.push()
