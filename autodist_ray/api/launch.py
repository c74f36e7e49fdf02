"""Runs a whole AutoDist program, a function or a script, on every host."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import TYPE_CHECKING, Any, Callable, Sequence, TypeVar

import ray

from autodist_ray.autodist_engine import script
from autodist_ray.cluster import devices, placement
from autodist_ray.cluster.config import Failure, FailureConfig, Scaling, as_config, as_scaling
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.hosts import resources_of
from autodist_ray.cluster.placement import Patience
from autodist_ray.cluster.team import Team
from autodist_ray.common import checks
from autodist_ray.common.log import announce, logger
from autodist_ray.driver import arguments, layout, startup
from autodist_ray.driver.arguments import Builder
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.engine import ProgramEngine
from autodist_ray.protocol.job import Job

if TYPE_CHECKING:
    from autodist import AutoDist

T = TypeVar("T")
_MAX_FILE_BYTES = 100 << 20


def run(
    main: Callable[[AutoDist], T],
    strategy_builder: Builder = None,
    scaling_config: Scaling = None,
    failure_config: Failure = None,
) -> dict[str, T]:
    """Call `main(autodist)` on every host, and return each host's result by its address.

    `autodist` is an `AutoDist` for `strategy_builder`, which comes from `autodist.strategy`.
    Of `failure_config`, only `timeout_s` applies: a program that fails is not started again.
    """
    checks.function("main", main)
    arguments.require_autodist()
    _, builder, ready = arguments.choose_engine(strategy_builder)
    if ready is not None:
        raise ConfigError("run takes a strategy builder, not a ready strategy.")
    failure = as_config("failure_config", failure_config, FailureConfig)
    if failure.max_failures:
        raise ConfigError("run cannot go back to a snapshot, so max_failures must be 0. TFTrainer can.")
    job = arguments.make_job(
        arguments.AUTODIST, {"code": {"main": main, "strategy_builder": builder}}, failure.timeout_s, None
    )
    return _on_every_host(
        job, ProgramEngine.run_main, scaling_config, arguments.first_patience(failure_config, failure)
    )


def run_script(path: str, words: Sequence[str], scaling: Scaling, timeout_s: float) -> None:
    """With no `scaling`, the hosts are those of the resource file that the script names."""
    arguments.require_autodist()
    path = os.path.abspath(path)
    files = {path: checks.read_file(path, _MAX_FILE_BYTES, ConfigError)}
    scaling = script.find_resource_file(path, words) if scaling is None else scaling
    beside = [os.path.join(os.path.dirname(path), name) for name in os.listdir(os.path.dirname(path))]
    # The script may open its resource file itself, even when the hosts come from Ray.
    wanted = [name for name in (*beside, *words) if name.lower().endswith((".yml", ".yaml")) and os.path.isfile(name)]
    for name in wanted + ([scaling] if isinstance(scaling, str) else []):
        files[os.path.abspath(name)] = checks.read_file(name, _MAX_FILE_BYTES, ConfigError)
    groups = {"code": {"script": script.Script(path, list(words), os.getcwd(), files)}}
    job = arguments.make_job(arguments.AUTODIST, groups, timeout_s, None, [path])
    _on_every_host(job, ProgramEngine.run_script, scaling, Patience(timeout_s, gives_up_early=True))


def _on_every_host(
    job: Job, method: Callable[[ProgramEngine, Sequence[Any]], object], scaling: Scaling, patience: Patience
) -> dict[str, Any]:
    request = as_scaling(scaling)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(Connection(request)))
        job = dataclasses.replace(job, is_program=True)
        start = lambda settled: startup.start_runners(placement.reserve(settled, patience), startup.Setup(job))
        team = stack.enter_context(contextlib.closing(devices.start_on_usable(request, start)[1]))
        announce(layout.in_a_line(team, layout.why_all(request)))
        startup.join_servers(team)
        team.patience_s, team.times_only_waits = job.timeout_s, True
        relay = _Relay(team)
        stack.callback(relay.finish)
        chief = team.runners[startup.host_index(team, resources_of(team.hosts).chief)]
        results = team.gather(team.submit_everywhere(method, [chief]), lambda progress: relay.poll(0))
        return {host.name: result for host, result in zip(team.hosts, results)}


class _Relay:
    """Prints what the hosts print, each line under its host's name, and logs their warnings."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._asked = [runner.call_aside.remote("news") for runner in team.runners]
        self._unfinished = [""] * len(team.runners)

    def poll(self, wait_s: float) -> None:
        ready, _ = ray.wait(self._asked, num_returns=len(self._asked), timeout=wait_s)
        for index, ref in enumerate(self._asked):
            if ref in ready:
                with contextlib.suppress(ray.exceptions.RayError):  # The team reports a death.
                    self._show(index, *ray.get(ref))
                self._asked[index] = self._team.runners[index].call_aside.remote("news")

    def finish(self) -> None:
        for _ in range(2):  # The first answers may be from before the end.
            self.poll(2)
        for index, text in enumerate(self._unfinished):
            self._show(index, ["\n"] if text else [], [])

    def _show(self, index: int, pieces: Sequence[str], warnings: Sequence[str]) -> None:
        *lines, self._unfinished[index] = "".join([self._unfinished[index], *pieces]).split("\n")
        for line in lines:
            print(f"[{self._team.hosts[index].name}] {line}", flush=True)
        for warning in warnings:
            logger.warning(warning)
