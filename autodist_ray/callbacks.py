"""Keras callbacks that log the metrics of each epoch of `fit`."""

from __future__ import annotations

import importlib
import os
import time
from types import ModuleType
from typing import Mapping

import keras
import numpy as np

from autodist_ray.errors import ConfigError
from autodist_ray.protocol.messages import Logs

__all__ = ["MLflowLogger", "TensorBoardLogger"]


class TensorBoardLogger(keras.callbacks.Callback):
    """Writes event files to `log_dir`. The step is the epoch's number, from 1."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        super().__init__()
        self._library, self._log_dir = _extra("tensorboardX", "tensorboard"), os.fspath(log_dir)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._writer = self._library.SummaryWriter(self._log_dir)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        for name, value in _numbers(logs).items():
            self._writer.add_scalar(name, value, epoch + 1)
        self._writer.flush()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._writer.close()


class MLflowLogger(keras.callbacks.Callback):
    """Logs to a new run of an MLflow experiment, which is created if need be. `run_id` then names the run."""

    def __init__(
        self,
        experiment_name: str = "Default",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        parameters: Mapping[str, str | float] | None = None,
    ) -> None:
        super().__init__()
        self.run_id: str | None = None
        self._client = _extra("mlflow", "mlflow").MlflowClient(tracking_uri)
        self._experiment_name, self._run_name, self._parameters = experiment_name, run_name, parameters or {}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        found = self._client.get_experiment_by_name(self._experiment_name)
        experiment = found.experiment_id if found else self._client.create_experiment(self._experiment_name)
        self.run_id = self._client.create_run(experiment, run_name=self._run_name).info.run_id
        for name, value in self._parameters.items():
            self._client.log_param(self.run_id, name, value)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        for name, value in _numbers(logs).items():
            self._client.log_metric(self.run_id, name, value, int(time.time() * 1000), epoch + 1)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._client.set_terminated(self.run_id)


def _extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(f"This logger needs {module}: pip install 'autodist_ray[{extra}]'.") from None


def _numbers(logs: Logs | None) -> dict[str, float]:
    return {name: float(value) for name, value in (logs or {}).items() if np.ndim(value) == 0}
