"""Trainers as Tune trials. Each iteration is an epoch, and the runners live in the trial's placement group."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from ray import tune

from autodist_ray import checks, sgd, strategy
from autodist_ray.cluster.hosts import Request
from autodist_ray.cluster.placement import bundles_wanted
from autodist_ray.cluster.shipping import pack
from autodist_ray.config import as_scaling
from autodist_ray.driver import arguments
from autodist_ray.errors import ConfigError
from autodist_ray.fit import loop
from autodist_ray.parcel import Parcel
from autodist_ray.trainer import TFTrainer


class _Trial(tune.Trainable):
    _trainer: Any = None

    @classmethod
    def _request(cls, config: Mapping[str, Any]) -> Request:
        """The hosts that a trial with this config needs."""
        return as_scaling(None)

    @classmethod
    def default_resource_request(cls, config: Mapping[str, Any]) -> Any:
        # The first bundle is for the trial's own process, which only waits for the runners.
        return tune.PlacementGroupFactory([{}, *bundles_wanted(cls._request(config))], strategy="SPREAD")

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._trainer.save(checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._trainer.restore(checkpoint)

    def cleanup(self) -> None:
        if self._trainer is not None:
            self._trainer.shutdown()


class TFTrainable(_Trial):
    """RaySGD's trainable. Its config has the keys `model_creator`, `data_creator`, `trainer_config`,
    `num_replicas`, `use_gpu`, `num_cpus_per_worker` and `strategy_builder`."""

    @classmethod
    def _request(cls, config: Mapping[str, Any]) -> Any:
        for name in ("model_creator", "data_creator"):
            checks.function(f"config[{name!r}]", config.get(name))
        return sgd._request(
            config.get("num_replicas", 1), config.get("num_cpus_per_worker", 1), config.get("use_gpu", False)
        )

    def setup(self, config: Mapping[str, Any]) -> None:
        request = self._request(config)
        self._trainer = sgd.TFTrainer(
            config["model_creator"],
            config["data_creator"],
            config.get("trainer_config"),
            request.count,
            request.cpus_per_replica,
            request.use_gpu,
            strategy_builder=_builder(config.get("strategy_builder")),
        )

    def step(self) -> dict[str, Any]:
        metrics = self._trainer.train()
        has_validation = self._trainer._trainer._supervisor.run.description.has_validation
        return {**metrics, **(self._trainer.validate() if has_validation else {})}


def to_tune_trainable(
    strategy_builder: Any,
    train_step: Callable[..., Any] | None,
    model_creator: Callable[..., Any],
    data_creator: Callable[..., Any] | None = None,
    *,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    **options: Any,
) -> type:
    """A trainable that makes `TFTrainer(strategy_builder, ..., **options)` for each trial.

    A trial's `strategy_builder` and `scaling_config` replace the ones given here, and a builder may be given by
    its name. The trial's other keys are added to `config`.
    """
    known = (
        "config",
        "scaling_config",
        "failure_config",
        "seed",
        "datasets",
        "validation_step",
        "validation_data_creator",
    )
    checks.known_keys("to_tune_trainable", options, known)
    code = {"train_step": train_step, "model_creator": model_creator, "data_creator": data_creator}
    code.update({name: options.pop(name, None) for name in ("validation_step", "validation_data_creator")})
    arguments.check_code(arguments.BUILTIN, code, options.get("datasets"))
    if not isinstance(options.get("config") or {}, Mapping):
        raise ConfigError("Under Tune, config must be a dict, so that a trial's keys can be added to it.")
    scaling = as_scaling(options.pop("scaling_config", None))
    parcel: Parcel = pack({"code": {**code, "strategy_builder": strategy_builder}})
    plan = loop.FitOptions(1, steps_per_epoch, validation_steps)

    class TFTrainerTrial(_Trial):
        @classmethod
        def _request(cls, config: Mapping[str, Any]) -> Request:
            return as_scaling(config.get("scaling_config", scaling))

        def setup(self, config: Mapping[str, Any]) -> None:
            parcel.install()
            given = {**parcel.load("code"), **options, "scaling_config": self._request(config)}
            own = {key: value for key, value in config.items() if key not in ("strategy_builder", "scaling_config")}
            given["config"] = {**(options.get("config") or {}), **own}
            given["strategy_builder"] = _builder(config.get("strategy_builder", given["strategy_builder"]))
            self._trainer = TFTrainer(**given)
            plan.check(self._trainer._supervisor)

        def step(self) -> dict[str, Any]:
            metrics = loop.fit(self._trainer._supervisor, plan, self._trainer.get_model, None)
            return {**metrics, "step": self._trainer.step_count}

    return TFTrainerTrial


def _builder(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    kinds = {name: getattr(strategy, name) for name in strategy.__all__}
    names = [n for n, kind in kinds.items() if kind is not strategy.StrategyBuilder and hasattr(kind, "build")]
    if value not in names:
        raise ConfigError(f"Unknown strategy_builder {value!r}. {checks.suggestion(value, names)}")
    return kinds[value]()
