"""The model that a trainer's callbacks see: a copy on the driver, kept in step with the hosts by a `Mirror`."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.driver.mirror import Mirror, changed_by_training
from autodist_ray.driver.monitoring import profiles
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.errors import ConfigError, UnsupportedError
from autodist_ray.protocol.job import Models
from autodist_ray.protocol.messages import Recipe
from autodist_ray.runtime import export


class ModelCopy:
    """It follows the run until it is closed. The callbacks that hold it then let go, as it has fallen behind."""

    def __init__(self, supervisor: Supervisor, recipe: Recipe) -> None:
        run, step = supervisor.run, recipe.description.step
        program, inventory, optimizers = export.make_copy(recipe, with_steps_optimizers=True)
        by_key = export.variables_by_key(inventory, optimizers, step)
        self.assets, self.trained = run.assets, changed_by_training(step, by_key)
        self.holders: list[keras.callbacks.Callback] = []
        weights = [inventory.members[position].variable for position in run.description.weights]
        self.model: keras.Model = program.compiled or program.models[0]
        if not isinstance(self.model, keras.Model) or len(weights) != len(self.model.weights):
            self.model = _Several(self.model, weights)
        if 0 in optimizers and not program.is_compiled:
            self.model.optimizer = optimizers[0]
        self._optimizer = getattr(self.model, "optimizer", None)
        self.mirror = Mirror(supervisor, by_key, inventory.metric_variables())
        self.mirror.mark_stale()
        self._watch = contextlib.ExitStack()
        self._watch.enter_context(self.mirror.watching())
        self._watch.enter_context(profiles.following())

    def push(self) -> None:
        if getattr(self.model, "optimizer", None) is not self._optimizer:
            raise UnsupportedError(
                "A callback compiled the model again, but a trainer's step is traced once. "
                "Use autodist_ray.distribute(), or a new trainer and set_weights."
            )
        self.mirror.push()

    def close(self) -> None:
        self._watch.close()
        for callback in self.holders:
            if isinstance(callback, keras.callbacks.Callback) and callback.model is self.model:
                keras.callbacks.Callback.set_model(callback, None)


class _Several:
    """For what is not one Keras model. What is not defined here is asked of the first thing that was created."""

    optimizer: keras.Optimizer | None = None

    def __init__(self, first: Models, weights: Sequence[tf.Variable]) -> None:
        self._first, self._weights = first, weights

    def get_weights(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self._weights]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        if [tuple(variable.shape) for variable in self._weights] != [np.shape(values) for values in weights]:
            raise ConfigError("set_weights needs a list like the one that get_weights returns.")
        for variable, values in zip(self._weights, weights):
            variable.assign(np.asarray(values, variable.dtype.as_numpy_dtype))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._first, name)
