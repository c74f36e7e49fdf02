"""`Training`: the common core of `TFTrainer`, RaySGD's trainer and Tune's trials."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, Mapping

from autodist_ray.checkpoint import files, uris
from autodist_ray.checkpoint.storage import Folder, Place
from autodist_ray.cluster.config import Failure, FailureConfig, Scaling, Statistics, as_config
from autodist_ray.cluster.hosts import Replicas
from autodist_ray.cluster.pool import Pool
from autodist_ray.common.log import announce
from autodist_ray.driver import arguments, model
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.monitoring import profiles
from autodist_ray.driver.monitoring.reporter import Reporter
from autodist_ray.driver.startup import Setup
from autodist_ray.driver.state import checkpoints
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.protocol.job import Code, Models, shards_itself
from autodist_ray.protocol.messages import Recipe
from autodist_ray.strategy import Auto
from autodist_ray.strategy.builders import names_nccl

if TYPE_CHECKING:
    from ray.data import Dataset

    from autodist_ray.driver.fit.model_copy import ModelCopy

_CODE = ("train_step", "model_creator", "data_creator", "validation_step", "validation_data_creator", "config")


def setup_for(
    engine: str,
    builder: Builder,
    code: Code,
    timeout_s: float,
    pool: Pool | None,
    seed: int | None = None,
    is_shipped: bool = False,
) -> Setup:
    """Packs what the hosts get. With a `pool`, the run takes its runners from that."""
    groups = {"code": code, "builder": {"strategy_builder": builder}}
    job = arguments.make_job(engine, groups, timeout_s, seed, is_shipped=is_shipped)
    setup = Setup(
        dataclasses.replace(job, names_nccl=names_nccl(builder)), builder if isinstance(builder, Auto) else None
    )
    return dataclasses.replace(setup, pool=pool, threads=pool.threads) if pool else setup


class Training:
    """Checks the arguments, reserves the hosts and traces the step. `close` frees them, as does collecting it."""

    def __init__(
        self,
        strategy_builder: Builder,
        code: Code,
        scaling_config: Scaling | Replicas = None,
        failure_config: Failure = None,
        seed: int | None = None,
        datasets: Mapping[str, Dataset] | None = None,
        batch_statistics: Statistics = "global",
        pool: Pool | None = None,
    ) -> None:
        engine, builder, ready = arguments.choose_engine(strategy_builder)
        self._code: dict[str, Any] = {name: code.get(name) for name in _CODE}
        self._code["model_creator"] = arguments.as_creator(engine, self._code["model_creator"])
        arguments.check_code(engine, self._code, datasets)
        request = arguments.as_request(scaling_config, ready)
        failure = as_config("failure_config", failure_config, FailureConfig)
        setup = setup_for(engine, builder, self._code, failure.timeout_s, pool, seed)
        job = dataclasses.replace(setup.job, batch_statistics=arguments.checked_statistics(batch_statistics))
        setup = dataclasses.replace(
            setup, job=job, datasets=dict(datasets or {}), shards_itself=shards_itself(self._code)
        )
        self._seed = job.seed
        self.supervisor = Supervisor(setup, request, ready, failure, arguments.first_patience(failure_config, failure))
        self._copy: ModelCopy | None = None
        self._open, reporter = contextlib.ExitStack(), Reporter(setup.tally)
        self._open.callback(self.supervisor.close)
        self._open.callback(reporter.finish)
        reporter.start()
        # A script that has not imported Keras by now should not have to wait for that.
        if engine == arguments.BUILTIN and "keras" in sys.modules:
            self._open.enter_context(profiles.following())
        self.close = weakref.finalize(self, self._open.close)
        if pool is None:
            announce(self.supervisor.run.layout)

    def model_copy(self) -> ModelCopy:
        """For callbacks. It is the same one in every fit, so its layers keep their names."""
        # Keras is slow to import, and the driver needs it for nothing else.
        from autodist_ray.driver.fit.model_copy import ModelCopy

        if self._copy is None or list(self._copy.assets) != list(self.supervisor.run.assets):
            self._copy = self._open.enter_context(contextlib.closing(ModelCopy(self.supervisor, self._recipe())))
        return self._copy

    def get_model(self) -> Models:
        return model.get_model(self.supervisor, self._recipe())

    def save(self, directory: str | os.PathLike[str], prefix: str | None = None) -> str:
        prefix = files.checked_prefix(files.DEFAULT_PREFIX if prefix is None else prefix)
        place = checkpoints.save(self.supervisor, Folder.at(directory), prefix).folder.given
        return uris.handed_out(place) if "://" in place else place

    def restore(self, place: Place, prefix: str | None = None, weights_only: bool = False) -> None:
        reader = files.Reader(place, None if prefix is None else files.checked_prefix(prefix))
        checkpoints.restore(self.supervisor, reader, weights_only)

    def _recipe(self) -> Recipe:
        run = self.supervisor.run
        return Recipe(self._code, self._seed, len(run.replicas), run.description, run.assets)
