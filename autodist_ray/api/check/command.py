"""Runs the checks in turn on one set of runners, and prints a line for each."""

import contextlib
import dataclasses
import tempfile
from typing import Iterator, cast

import numpy as np
import tensorflow as tf

from autodist_ray.api.check.cases import LARGE, LINE, Case
from autodist_ray.cluster import devices, placement, versions
from autodist_ray.cluster.config import FailureConfig, ScalingConfig
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.hosts import Wanted, layout_of
from autodist_ray.cluster.pool import Pool
from autodist_ray.driver import startup
from autodist_ray.driver.training import Training
from autodist_ray.errors import AutodistRayError, PlacementError, UnseenGpuError
from autodist_ray.protocol.messages import Steps
from autodist_ray.strategy import PS, AllReduce, Auto, PartitionedPS, StrategyBuilder

_STEPS = 6
# The largest error allowed in weights of about 1: for float64, for float32, and for gradients sent as bfloat16.
_DOUBLE, _SINGLE, _HALF = 1e-9, 1e-5, 2e-2


class Failed(AutodistRayError):
    """A check ran, and found something wrong."""


def run(request: Wanted, failure: FailureConfig) -> None:
    """Raises if any check fails."""
    with contextlib.closing(Connection(request)) as connection:
        with contextlib.closing(Checks(request, failure, connection.is_local)) as checks:
            each = {
                "versions": checks.versions,
                "devices": checks.devices,
                "links": checks.links,
                "c11": checks.line,
                "large tensors": checks.large_tensors,
                "compressor": checks.compressor,
                "save and restore": checks.save_and_restore,
            }
            failed = []
            for name, check in each.items():
                try:
                    verdict, text = "ok", check()
                except AutodistRayError as error:
                    verdict, text = "FAILED", " ".join(str(error).split())
                    failed.append(name)
                print(f"{verdict:6}  {name:16}  {text}", flush=True)
    if failed:
        raise Failed(f"{len(failed)} of {len(each)} checks failed: {', '.join(failed)}.")


class Checks:
    """Each returns what it found, in words."""

    def __init__(self, request: Wanted, failure: FailureConfig, is_local: bool) -> None:
        self._request, self._failure, self._is_local = devices.settled(request), failure, is_local
        hosts = placement.preview(self._request)
        if request in (ScalingConfig(), ScalingConfig(use_gpu=False)) and len(hosts) == 1 and not hosts[0].gpus:
            # One replica would exchange nothing.
            self._request = ScalingConfig(replicas_per_host=2, use_gpu=False, cpus_per_replica=0.5)
        self._pool = Pool()

    def close(self) -> None:
        self._pool.close()

    def versions(self) -> str:
        found = startup.versions_of(startup.hold(self._pool, self._request))
        if versions.differences(found):
            raise Failed(f"{versions.differences(found)}.")
        own = ", ".join(f"{name} {version}" for name, version in versions.installed().items())
        return f"{own}, on the driver and every host."

    def devices(self) -> str:
        try:
            with self._training(LINE, PS()) as training:
                layout = layout_of(training.supervisor.run.team.hosts)
        except UnseenGpuError as error:
            if not isinstance(self._request, ScalingConfig):
                raise
            self._request = dataclasses.replace(self._request, use_gpu=False)
            raise PlacementError(f"{error} (Here that is --no-gpu.) The other checks use CPUs.") from None
        return f"{layout}." + " No cluster is running, so this is a local Ray." * self._is_local

    def links(self) -> str:
        with self._training(LINE, Auto()) as training:
            run = training.supervisor.run
        assert run.measurements is not None
        cluster, found = run.measurements.cluster, "One host, so no network."
        if len(run.team.hosts) > 1:
            found = (
                f"{cluster.bandwidth * 8e-6:,.0f} Mbit/s at the slowest; {cluster.latency_s * 1e3:.2f} ms a message."
            )
        if any(host.gpus for host in run.team.hosts):
            found += f" {cluster.gpus.host_bandwidth * 8e-6:,.0f} Mbit/s between a GPU and its host."
        return found

    def line(self) -> str:
        return self._trained(LINE, _DOUBLE, PS(), AllReduce())

    def large_tensors(self) -> str:
        return self._trained(LARGE, _SINGLE, PartitionedPS(), AllReduce())

    def compressor(self) -> str:
        return self._trained(LARGE, _HALF, AllReduce(compressor="HorovodCompressorEF"))

    def save_and_restore(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            with self._training(LARGE, PartitionedPS()) as training:
                training.supervisor.train(Steps(_STEPS // 2))
                path = training.save(folder)
            with self._training(LARGE, AllReduce()) as training:
                training.restore(path)
                error = _error(training, LARGE, _SINGLE, "After a restore")
        return f"Saved under PartitionedPS and went on under AllReduce, within {error:.0e} of one process."

    def _trained(self, case: Case, tolerance: float, *builders: StrategyBuilder) -> str:
        names, errors = [type(builder).__name__ for builder in builders], []
        for name, builder in zip(names, builders):
            with self._training(case, builder) as training:
                errors.append(_error(training, case, tolerance, f"Under {name}"))
        return f"Within {max(errors):.0e} of one process, under {' and '.join(names)}."

    @contextlib.contextmanager
    def _training(self, case: Case, builder: StrategyBuilder) -> Iterator[Training]:
        training = Training(builder, case._asdict(), self._request, self._failure, pool=self._pool)
        try:
            yield training
        finally:
            training.supervisor.close(gently=True)


def _error(training: Training, case: Case, tolerance: float, when: str) -> float:
    """The largest in any weight, after training to the last step."""
    supervisor = training.supervisor
    supervisor.train(Steps(_STEPS - supervisor.step_count, first=supervisor.step_count))
    pairs = zip(cast(tf.Module, training.get_model()).all, case.expected(len(supervisor.run.replicas), _STEPS))
    error = float(np.max([np.max(np.abs(weight.numpy() - expected)) for weight, expected in pairs]))
    if not error <= tolerance:
        raise Failed(f"{when}, a weight is {error:.1e} away from that of one process; {tolerance:.0e} is allowed.")
    return error
