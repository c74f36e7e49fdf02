"""`TFTrainer`, which builds the model and reads the data on the hosts."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np

from autodist_ray.checkpoint.storage import Place
from autodist_ray.cluster.config import Failure, Scaling, Statistics
from autodist_ray.common import checks
from autodist_ray.driver import arguments, model
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.fit import epochs as epoch_steps
from autodist_ray.driver.report.explain import explain_run
from autodist_ray.driver.report.profile import Profile
from autodist_ray.driver.training import Training
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.job import Config, DataCreator, ModelCreator, Models, StepFunction
from autodist_ray.protocol.messages import Logs, Returned, Steps
from autodist_ray.strategy import Strategy

if TYPE_CHECKING:
    import keras
    from ray.data import Dataset
    from ray.train import CheckpointConfig, Result


class TFTrainer:
    """Trains a TensorFlow model on the hosts of a Ray cluster. docs/api.md describes every argument.

        with TFTrainer(Auto(), None, model_creator, data_creator) as trainer:
            trainer.fit(epochs=3)
            model = trainer.get_model()

    The hosts are reserved, and the step traced, when it is made. Use it in a `with`, or call `shutdown`.
    """

    def __init__(
        self,
        strategy_builder: Builder,
        train_step: StepFunction | None,
        model_creator: ModelCreator,
        data_creator: DataCreator | None = None,
        *,
        config: Config = None,
        scaling_config: Scaling = None,
        failure_config: Failure = None,
        seed: int | None = None,
        datasets: Mapping[str, Dataset] | None = None,
        validation_step: StepFunction | None = None,
        validation_data_creator: DataCreator | None = None,
        batch_statistics: Statistics = "global",
    ) -> None:
        code = {
            "train_step": train_step,
            "model_creator": model_creator,
            "data_creator": data_creator,
            "validation_step": validation_step,
            "validation_data_creator": validation_data_creator,
            "config": config,
        }
        self._training = Training(
            strategy_builder, code, scaling_config, failure_config, seed, datasets, batch_statistics=batch_statistics
        )
        self._supervisor = self._training.supervisor

    @property
    def strategy(self) -> Strategy:
        """The strategy in use."""
        return self._supervisor.run.strategy.copy()

    @property
    def step_count(self) -> int:
        """The steps taken, those of a restored checkpoint included."""
        return self._supervisor.step_count

    def train(self, steps: int = 1) -> dict[str, Returned]:
        """Take `steps` steps, and return what `train_step` last returned on each host, as NumPy."""
        outcomes = self._supervisor.train(Steps(checks.whole_number("steps", steps, 1), first=self.step_count))
        return {host: outcome.value for host, outcome in outcomes.items()}

    def fit(
        self,
        epochs: int = 1,
        *,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        storage_path: str | os.PathLike[str] | None = None,
        name: str | None = None,
        checkpoint_frequency: int | None = None,
        checkpoint_config: CheckpointConfig | None = None,
        resume_from_checkpoint: Place | None = None,
        verbose: bool = True,
        checkpoint_every_steps: int | None = None,
    ) -> Result:
        """Train by epochs, validating after each if there is validation data."""
        self._require_builtin("fit")
        from autodist_ray.driver.fit import loop, records

        plan = loop.FitOptions(
            epochs, steps_per_epoch, validation_steps, callbacks, bool(verbose), checkpoint_every_steps
        )
        plan.check(self._supervisor)
        record = records.Record(self._supervisor, storage_path, name, checkpoint_frequency, checkpoint_config)
        record.begin(resume_from_checkpoint)
        try:
            loop.fit(self._training, plan, record)
        finally:
            record.wait()
        return record.result()

    def validate(self, steps: int | None = None) -> Logs:
        """The metrics over all replicas' validation rows, or over `steps` batches on each. Changes nothing."""
        self._require_builtin("validate")
        return epoch_steps.validate(self._supervisor, steps)

    def get_model(self) -> Models:
        """What `model_creator` returns, made on the driver and holding the trained values."""
        return self._training.get_model()

    def set_weights(self, arrays: Sequence[np.ndarray]) -> None:
        """Give every replica these weights, listed as Keras's `get_weights` does. The optimizers' state stays."""
        self._require_builtin("set_weights")
        model.set_weights(self._supervisor, arrays)

    def save(self, directory: str | os.PathLike[str], checkpoint_prefix: str | None = None) -> str:
        """Write the checkpoint `<prefix>-<step>` in a driver path or a storage URI, and return its path."""
        return self._training.save(directory, checkpoint_prefix)

    def restore(self, directory: Place, checkpoint_prefix: str | None = None, *, weights_only: bool = False) -> None:
        """Go on from a checkpoint, or from the newest in a folder of them. If it is refused, nothing changes.

        With `weights_only`, the optimizers, the step count and the place in the data stay as they are.
        """
        if checks.flag("weights_only", weights_only):
            self._require_builtin("restore with weights_only")
        self._training.restore(directory, checkpoint_prefix, weights_only)

    def explain(self) -> str:
        """Where each variable lives, the bytes and memory that follow, the step's exchanges, and `Auto`'s reasons."""
        return explain_run(self._supervisor.run)

    def profile(self, steps: int = 20) -> Profile:
        """Train for `steps` steps, and report where each replica's time went."""
        self._require_builtin("profile")
        supervisor, steps = self._supervisor, checks.whole_number("steps", steps, 1)
        supervisor.guarded(lambda run: run.team.everywhere(FullEngine.prepare_profile))
        outcomes = supervisor.train(Steps(steps, profiled=True, first=self.step_count))
        spans = {rank: own for outcome in outcomes.values() for rank, own in outcome.intervals.items()}
        run = supervisor.run
        sent = supervisor.guarded(lambda run: run.team.everywhere(FullEngine.bytes_profiled))
        by_host = {host.name: count for host, count in zip(run.team.hosts, sent)}
        return Profile(steps, spans, [device.host_address for device in run.replicas], by_host)

    def shutdown(self) -> None:
        """End the runners and free the hosts. Calling it again does nothing."""
        self._training.close()

    def __enter__(self) -> TFTrainer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _require_builtin(self, method: str) -> None:
        if self._supervisor.engine != arguments.BUILTIN:
            raise UnsupportedError(
                f"{method}() needs the built-in engine. On AutoDist, use train() or autodist_ray.run."
            )
