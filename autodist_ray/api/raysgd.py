"""The trainer that `autodist_ray.sgd` offers."""

from __future__ import annotations

import os
from typing import Any, Mapping

from autodist_ray.checkpoint.storage import Place
from autodist_ray.cluster.hosts import Replicas
from autodist_ray.common import checks
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.fit import epochs, loop
from autodist_ray.driver.training import Training
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.job import Config, DataCreator, ModelCreator, Models
from autodist_ray.protocol.messages import Logs

_FIT_KEYS = ("epochs", "steps_per_epoch", "callbacks", "verbose")
_EVALUATE_KEYS = ("steps", "verbose")


class TFTrainer:
    """Trains a compiled Keras model on `num_replicas` replicas, spread over the hosts that have room.

    `model_creator(config)` returns the model, and `data_creator(config)` the training and validation sets.
    `config["fit_config"]` and `config["evaluate_config"]` hold arguments of Keras's `fit` and `evaluate`.
    """

    def __init__(
        self,
        model_creator: ModelCreator,
        data_creator: DataCreator,
        config: Config = None,
        num_replicas: int = 1,
        num_cpus_per_worker: float = 1,
        use_gpu: bool = False,
        verbose: bool = False,
        strategy_builder: Builder = None,
    ) -> None:
        if config is not None and not isinstance(config, Mapping):
            raise ConfigError(f"config must be a dict, not {checks.brief(config)}.")
        self.config = dict(config or {})
        request = replicas_of(num_replicas, num_cpus_per_worker, use_gpu)
        self._epochs = Epochs(strategy_builder, model_creator, data_creator, self.config, request, verbose)

    def train(self) -> Logs:
        """Run an epoch. Returns `train_loss` and the like."""
        return self._epochs.train()

    def validate(self) -> Logs:
        """Returns `validation_loss` and the like."""
        return self._epochs.validate()

    def get_model(self) -> Models:
        return self._epochs.training.get_model()

    def save(self, checkpoint: str | os.PathLike[str]) -> str:
        """Write a checkpoint in the folder `checkpoint`. `restore` takes that path, or the one returned."""
        return self._epochs.training.save(checkpoint)

    def restore(self, checkpoint: Place) -> None:
        self._epochs.training.restore(checkpoint)

    def shutdown(self) -> None:
        self._epochs.training.close()


class Epochs:
    """Trains and validates as RaySGD's config says, and names the metrics as it does."""

    def __init__(
        self,
        builder: Builder,
        model_creator: ModelCreator,
        data_creator: DataCreator,
        config: Mapping[str, object],
        request: Replicas,
        verbose: bool = False,
        is_one_fit: bool = False,
    ) -> None:
        fit = _arguments(config, "fit_config", _FIT_KEYS)
        self._validation_steps = _arguments(config, "evaluate_config", _EVALUATE_KEYS).get("steps")
        shown = bool(fit.get("verbose", verbose))
        options = {"epochs": 1, **fit, "verbose": shown}
        self._options = loop.FitOptions(**options, validates=False, is_last=not is_one_fit)
        code = {"model_creator": model_creator, "data_creator": data_creator, "config": config}
        self.training = Training(builder, code, request)

    def train(self) -> Logs:
        self._options.check(self.training.supervisor)
        logs = loop.fit(self.training, self._options, None)
        return {f"train_{name}": value for name, value in logs.items()}

    def validate(self) -> Logs:
        logs = epochs.validate(self.training.supervisor, self._validation_steps)
        return {f"validation_{name}": value for name, value in logs.items()}


def replicas_of(num_replicas: int, num_cpus_per_worker: float, use_gpu: bool) -> Replicas:
    return Replicas(
        checks.whole_number("num_replicas", num_replicas, 1, 10_000),
        checks.positive_number("num_cpus_per_worker", num_cpus_per_worker),
        checks.flag("use_gpu", use_gpu),
    )


def _arguments(config: Mapping[str, Any], name: str, known: tuple[str, ...]) -> Mapping[str, Any]:
    given = config.get(name) or {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"config[{name!r}] must be a dict, not {checks.brief(given)}.")
    checks.known_keys(f"config[{name!r}]", given, known)
    return given
