"""RaySGD's TensorFlow API, on the built-in engine."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from autodist_ray import checks, trainer
from autodist_ray.cluster.hosts import Replicas
from autodist_ray.errors import ConfigError
from autodist_ray.fit import loop

__all__ = ["TFTrainable", "TFTrainer"]  # noqa: F822

_FIT_KEYS = ("epochs", "steps_per_epoch", "callbacks", "verbose")
_EVALUATE_KEYS = ("steps", "verbose")


class TFTrainer:
    """Trains a compiled Keras model on `num_replicas` replicas, spread over the hosts that have room.

    `model_creator(config)` returns the model, and `data_creator(config)` the training and validation sets.
    `config["fit_config"]` and `config["evaluate_config"]` hold arguments of Keras's `fit` and `evaluate`.
    """

    def __init__(
        self,
        model_creator: Callable[..., Any],
        data_creator: Callable[..., Any],
        config: Mapping[str, Any] | None = None,
        num_replicas: int = 1,
        num_cpus_per_worker: float = 1,
        use_gpu: bool = False,
        verbose: bool = False,
        strategy_builder: Any = None,
    ) -> None:
        if config is not None and not isinstance(config, Mapping):
            raise ConfigError(f"config must be a dict, not {checks.brief(config)}.")
        self.config = dict(config or {})
        fit = _arguments(self.config, "fit_config", _FIT_KEYS)
        self._validation_steps = _arguments(self.config, "evaluate_config", _EVALUATE_KEYS).get("steps")
        shown = bool(fit.get("verbose", verbose))
        self._plan = loop.FitOptions(
            fit.get("epochs", 1), fit.get("steps_per_epoch"), None, fit.get("callbacks"), shown, False
        )
        request = _request(num_replicas, num_cpus_per_worker, use_gpu)
        self._trainer = trainer.TFTrainer(
            strategy_builder, None, model_creator, data_creator, config=self.config, scaling_config=request
        )

    def train(self) -> dict[str, Any]:
        """Run an epoch. Returns `train_loss` and the like."""
        supervisor = self._trainer._supervisor
        self._plan.check(supervisor)
        logs = loop.fit(supervisor, self._plan, self.get_model, None)
        return {f"train_{name}": value for name, value in logs.items()}

    def validate(self) -> dict[str, Any]:
        """Returns `validation_loss` and the like."""
        return {f"validation_{name}": value for name, value in self._trainer.validate(self._validation_steps).items()}

    def get_model(self) -> Any:
        return self._trainer.get_model()

    def save(self, checkpoint: Any) -> str:
        """Write a checkpoint in the folder `checkpoint`. `restore` takes that path, or the one returned."""
        return self._trainer.save(checkpoint)

    def restore(self, checkpoint: Any) -> None:
        self._trainer.restore(checkpoint)

    def shutdown(self) -> None:
        self._trainer.shutdown()


def _request(num_replicas: Any, num_cpus_per_worker: Any, use_gpu: Any) -> Replicas:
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


def __getattr__(name: str) -> Any:
    """Tune is an extra, so it is imported only for those who ask for the trainable."""
    if name != "TFTrainable":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from autodist_ray.tune import TFTrainable

    return TFTrainable
