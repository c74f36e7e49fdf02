"""Runs Keras callbacks once, on the driver, against stand-ins for the distributed model and its optimizer."""

from __future__ import annotations

import logging
from typing import Any, Callable, Mapping, Sequence

import keras
import numpy as np

from autodist_ray.checkpoint import state
from autodist_ray.checkpoint.state import Block
from autodist_ray.driver import state_io
from autodist_ray.driver.startup import Run
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.engine.builtin.model.randomness import is_seed
from autodist_ray.engine.builtin.model.variables import ModelVariables
from autodist_ray.engine.protocol import FullEngine, Logs
from autodist_ray.errors import ConfigError
from autodist_ray.job import as_arguments

logger = logging.getLogger("autodist_ray")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class Listeners:
    def __init__(
        self, callbacks: Sequence[Any], supervisor: Supervisor, get_model: Callable[[], Any], params: Mapping[str, Any]
    ) -> None:
        self._callbacks, self._model = callbacks, _Model(supervisor, get_model)
        for callback in callbacks:
            by_batch = any(
                getattr(type(callback), n, None) is not getattr(keras.callbacks.Callback, n) for n in _BATCH_HOOKS
            )
            if by_batch and not isinstance(callback, (keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard)):
                logger.warning(
                    "Steps run on the hosts, so the batch hooks of %s are not called.", type(callback).__name__
                )
            callback.set_model(self._model)
            callback.set_params({**params, "verbose": 0})
        self._tell("on_train_begin", {})

    def begin_epoch(self, index: int) -> None:
        self._tell("on_epoch_begin", index, {})

    def end_epoch(self, index: int, logs: Logs) -> bool:
        """Whether to stop."""
        self._tell("on_epoch_end", index, logs)
        return self._model.stop_training

    def end(self, logs: Logs) -> bool:
        """Whether the weights were changed."""
        before = self._model.times_set
        self._tell("on_train_end", logs)
        return self._model.times_set != before

    def _tell(self, hook: str, *args: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*args)


class _Optimizer:
    """The step's first optimizer."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @property
    def learning_rate(self) -> Any:
        return keras.ops.convert_to_tensor(
            self._supervisor.guarded(lambda run: run.team.on(run.lead, FullEngine.learning_rate))
        )

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        infos, value = self._supervisor.run.description.step.optimizers, float(rate)
        if not infos or not infos[0].has_rate_variable:
            raise ConfigError(
                "A callback sets the learning rate, but the optimizer's rate is a schedule. Use one of the two."
            )
        self._supervisor.change(lambda run: run.team.everywhere(FullEngine.set_learning_rate, value))

    @property
    def iterations(self) -> int:
        return self._supervisor.step_count


class _Model:
    """What is not defined here is asked of a copy of the trained model."""

    def __init__(self, supervisor: Supervisor, get_model: Callable[[], Any]) -> None:
        self.stop_training = False
        self.optimizer = _Optimizer(supervisor)
        self.times_set = 0
        self._supervisor, self._get_model = supervisor, get_model
        self._copy: tuple[Any, Sequence[Any]] = (None, ())

    def get_weights(self) -> list[np.ndarray]:
        return [member.variable.numpy() for member in self._members()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        members = self._members()
        if [member.entry.shape for member in members] != [np.shape(values) for values in weights]:
            raise ConfigError("set_weights needs a list like the one that get_weights returns.")
        tensors = {
            m.entry.key: np.array(values, state.numpy_dtype(m.entry.dtype)) for m, values in zip(members, weights)
        }
        entries = [member.entry for member in members]

        def write(run: Run) -> None:
            for spans in state.batches(entries):
                cut = lambda span: tensors[span.entry.key][slice(span.start, span.stop) if span.shape else ...]
                state_io.write(run, [[Block(span.entry.key, span.start, cut(span)) for span in spans]])

        self._supervisor.change(write)
        self.times_set += 1

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._models()[0], name)

    def _members(self) -> list[Any]:
        return [member for member in ModelVariables(self._models()).members if not is_seed(member.variable)]

    def _models(self) -> Sequence[Any]:
        version = self._supervisor.step_count, self.times_set
        if self._copy[0] != version:
            self._copy = version, as_arguments(self._get_model())
        return self._copy[1]
