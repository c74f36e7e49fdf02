"""Trainers as Tune trials. Each iteration is an epoch, and the runners live in the trial's placement group."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ray import tune

from autodist_ray.api import raysgd
from autodist_ray.api.trainer import TFTrainer
from autodist_ray.checkpoint import files
from autodist_ray.checkpoint.storage import Folder, Place
from autodist_ray.cluster import devices
from autodist_ray.cluster.config import as_scaling
from autodist_ray.cluster.hosts import Replicas, Wanted
from autodist_ray.cluster.placement import bundles_wanted
from autodist_ray.common import checks
from autodist_ray.compat import tune_storage
from autodist_ray.driver import arguments
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.fit import loop
from autodist_ray.driver.hosting import State
from autodist_ray.driver.state import averages, checkpoints
from autodist_ray.driver.training import Training
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.job import DataCreator, ModelCreator, StepFunction
from autodist_ray.protocol.messages import Logs
from autodist_ray.shipping.packing import pack
from autodist_ray.shipping.parcel import Parcel
from autodist_ray.shipping.settings import Settings

if TYPE_CHECKING:
    import keras

_IN_TRAINING = "in-training"
_ENDLESS = 10**9


class _Trial(tune.Trainable):
    _training: Training | None = None
    _settings = Settings()
    """For a trial whose resources the user has given."""

    @classmethod
    def _request(cls, config: Mapping[str, Any]) -> Wanted:
        """The hosts that a trial with this config needs."""
        return as_scaling(None)

    @classmethod
    def default_resource_request(cls, config: Mapping[str, Any]) -> tune.PlacementGroupFactory:
        # The first bundle is for the trial's own process, which only waits for the runners.
        bundles = bundles_wanted(devices.settled(cls._request(config)))
        request = tune.PlacementGroupFactory([{}, *bundles], strategy="SPREAD")
        tune_storage.note_whether_it_saves(request)
        # Of all that is made on the driver, only the request reaches the trial's process.
        request.settings = Settings.of_this_process()
        return request

    def _adopt_settings(self) -> None:
        settings = getattr(self.trial_resources, "settings", self._settings)
        settings.adopt_environment()
        settings.adopt()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        assert self._training is not None
        supervisor, folder = self._training.supervisor, Folder.at(checkpoint_dir)
        # What users load has the weights that a fit ends with. The trial goes on from those that are being trained.
        averaged = bool(averages.prefixes(supervisor.run))
        if averaged:
            checkpoints.save(supervisor, folder.child(_IN_TRAINING), files.DEFAULT_PREFIX)
        checkpoints.save(supervisor, folder, files.DEFAULT_PREFIX, averaged=averaged)

    def load_checkpoint(self, checkpoint: Place) -> None:
        assert self._training is not None
        folder = Folder.at(checkpoint)
        self._training.restore(folder.child(_IN_TRAINING) if folder.has(_IN_TRAINING) else folder)

    def cleanup(self) -> None:
        if self._training is not None:
            self._training.close()


class TFTrainable(_Trial):
    """RaySGD's trainable. Its config has the keys `model_creator`, `data_creator`, `trainer_config`,
    `num_replicas`, `use_gpu`, `num_cpus_per_worker` and `strategy_builder`."""

    @classmethod
    def _request(cls, config: Mapping[str, Any]) -> Replicas:
        for name in ("model_creator", "data_creator"):
            checks.function(f"config[{name!r}]", config.get(name))
        return raysgd.replicas_of(
            config.get("num_replicas", 1), config.get("num_cpus_per_worker", 1), config.get("use_gpu", False)
        )

    def setup(self, config: Mapping[str, Any]) -> None:
        tune_storage.check(self)
        self._adopt_settings()
        builder, own = arguments.as_builder(config.get("strategy_builder")), config.get("trainer_config") or {}
        if not isinstance(own, Mapping):
            raise ConfigError(f"config['trainer_config'] must be a dict, not {checks.brief(own)}.")
        creators = config["model_creator"], config["data_creator"]
        self._epochs = raysgd.Epochs(builder, *creators, dict(own), self._request(config), is_one_fit=True)
        self._training = self._epochs.training

    def step(self) -> Logs:
        metrics = self._epochs.train()
        has_validation = self._epochs.training.supervisor.run.description.has_validation
        return {**metrics, **(self._epochs.validate() if has_validation else {})}


def to_tune_trainable(
    strategy_builder: Builder,
    train_step: StepFunction | None,
    model_creator: ModelCreator,
    data_creator: DataCreator | None = None,
    *,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    **options: Any,
) -> type[tune.Trainable]:
    """A trainable that makes `TFTrainer(strategy_builder, ..., **options)` for each trial.

    A trial's `strategy_builder` and `scaling_config` replace the ones given here, and a builder may be given by
    its name. The trial's other keys are added to `config`.
    """
    parameters = inspect.signature(TFTrainer).parameters
    checks.known_keys("to_tune_trainable", options, [n for n, p in parameters.items() if p.kind is p.KEYWORD_ONLY])
    creator = arguments.as_creator(arguments.BUILTIN, model_creator)
    code = {"train_step": train_step, "model_creator": creator, "data_creator": data_creator}
    code.update({name: options.pop(name, None) for name in ("validation_step", "validation_data_creator")})
    arguments.check_code(arguments.BUILTIN, code, options.get("datasets"))
    if not isinstance(options.get("config") or {}, Mapping):
        raise ConfigError("Under Tune, config must be a dict, so that a trial's keys can be added to it.")
    statistics = arguments.checked_statistics(options.pop("batch_statistics", "global"))
    scaling = as_scaling(options.pop("scaling_config", None))
    parcel: Parcel = pack({"code": {**code, "strategy_builder": strategy_builder, "callbacks": callbacks}})

    class TFTrainerTrial(_Trial):
        _fit: loop.Fit | None = None
        _settings = Settings.of_this_process()

        @classmethod
        def _request(cls, config: Mapping[str, Any]) -> Wanted:
            return as_scaling(config.get("scaling_config", scaling))

        def setup(self, config: Mapping[str, Any]) -> None:
            tune_storage.check(self)
            parcel.install()
            self._adopt_settings()
            own = {key: value for key, value in config.items() if key not in ("strategy_builder", "scaling_config")}
            given = {**parcel.load("code"), "config": {**(options.get("config") or {}), **own}}
            builder = arguments.as_builder(config.get("strategy_builder", given["strategy_builder"]))
            others = {name: options.get(name) for name in ("failure_config", "seed", "datasets")}
            self._training = Training(builder, given, self._request(config), batch_statistics=statistics, **others)
            # Tune decides how many epochs there are.
            self._plan = loop.FitOptions(_ENDLESS, steps_per_epoch, validation_steps, given["callbacks"], is_last=False)
            self._plan.check(self._training.supervisor)

        def step(self) -> Logs:
            assert self._training is not None
            self._fit = self._fit or loop.Fit(self._training, self._plan, None, self.iteration)
            metrics = {**self._fit.epoch(), "step": self._training.supervisor.step_count}
            if self._fit.is_over:
                self._end_fit()
                metrics["done"] = True
            return metrics

        def cleanup(self) -> None:
            try:
                self._end_fit()
            finally:
                super().cleanup()

        def _end_fit(self) -> None:
            fit, self._fit = self._fit, None
            if fit and self._training and self._training.supervisor.state is State.RUNNING:
                fit.end()

    return TFTrainerTrial
