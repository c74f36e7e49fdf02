"""Starts and stops a trainer's runners, and after a failure starts them again on the hosts that are left."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from typing import Sequence

from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.cluster import devices, placement
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.drains import Drains
from autodist_ray.cluster.hosts import Wanted
from autodist_ray.cluster.placement import Patience
from autodist_ray.cluster.survivors import Survivors
from autodist_ray.driver import layout, startup
from autodist_ray.driver.arguments import BUILTIN
from autodist_ray.driver.monitoring import profiles
from autodist_ray.driver.recovery import policy
from autodist_ray.driver.recovery.policy import Hosts
from autodist_ray.driver.startup import Run, Setup
from autodist_ray.errors import TrainingError
from autodist_ray.strategy.message import Strategy


class State(enum.Enum):
    """DOWN -> LOADING -> RUNNING. A retry, more hosts, or parking leads back to DOWN. Any state can lead to ENDED."""

    DOWN = enum.auto()
    """No runners."""
    LOADING = enum.auto()
    """Runners that do not have the run's state yet."""
    RUNNING = enum.auto()
    ENDED = enum.auto()


class Hosting:
    """The hosts of one trainer. Making it connects to Ray, and `start` reserves them."""

    def __init__(self, setup: Setup, request: Wanted, strategy: Strategy | None, patience: Patience) -> None:
        self.setup, self.state = setup, State.DOWN
        self._request, self._strategy = request, strategy
        self._run: Run | None = None
        is_sharded = setup.shards_itself and not setup.datasets
        self._after_failure = policy.hosts_after_failure(request, not strategy, setup.job.is_shipped, is_sharded)
        self._next_hosts, self._first_hosts = self._after_failure, 0
        self._survivors: Survivors | None = None
        self._drains = Drains()
        self._connection, self._patience = Connection(request), patience

    @property
    def run(self) -> Run:
        """The latest run. It stays readable after the end."""
        assert self._run is not None
        return self._run

    @property
    def has_runners(self) -> bool:
        return self.state in (State.LOADING, State.RUNNING)

    def start(self) -> None:
        if self._run is None:
            self._request, self._run = devices.start_on_usable(self._request, self._start_first)
            self.setup = dataclasses.replace(self.setup, assets=self._run.assets)
            self._first_hosts = len(self._run.team.hosts)
        else:
            wanted, self._next_hosts = self._next_hosts, self._after_failure
            survivors, self._survivors = self._survivors, None
            self._run = startup.start_again(self._run, wanted, self._request, self.setup, survivors)
        self.state = State.LOADING
        if self.setup.job.engine == BUILTIN:
            self._run.team.open_lines(self.setup.job.secret)

    def stop(self, gently: bool = False) -> None:
        """`gently` leaves a pool's runners alive."""
        if self.has_runners:
            self.state, self.run.kept_tables = State.DOWN, None
            self.run.team.close_lines()
            try:
                if gently or self.setup.pool is None:
                    profiles.before_leaving(self.run.team)
                with contextlib.suppress(TrainingError):
                    if gently:
                        self.run.team.leave()
            finally:
                self.run.team.close()

    def stop_but_keep_runners(self, blamed: str | None = None) -> None:
        if self.has_runners and self.setup.job.engine == BUILTIN:
            self.run.team.close_lines()
            self._survivors, self.state = self.run.team.salvage(blamed), State.DOWN
        self.stop()

    def stop_for_more_hosts(self) -> bool:
        """If the run could use more than it has, and they have room."""
        hosts, is_elastic = self.run.team.hosts, getattr(self._request, "min_hosts", None) is not None
        if not (is_elastic or len(hosts) < self._first_hosts) or not placement.has_room_beside(self._request, hosts):
            return False
        self.stop_but_keep_runners()
        self._next_hosts = Hosts.ANY
        return True

    def adopt(self, assets: Sequence[Asset]) -> None:
        if assets and list(assets) != list(self.run.assets):
            # They are constants of the traced step.
            self.setup = dataclasses.replace(self.setup, assets=assets)
            self.stop()

    def leaving(self) -> set[str]:
        """The run's nodes that Ray is draining, if it can move."""
        is_running = self.setup.job.engine == BUILTIN and self.state is State.RUNNING
        can_move = is_running and self.run.team.placement.is_ours
        return self._drains.ids() & {host.node.id for host in self.run.team.hosts} if can_move else set()

    def free(self, gently: bool) -> None:
        """All but the connection."""
        self.stop(gently)
        if self._survivors:
            self._survivors.close()
        if self.setup.shared_datasets:
            self.setup.shared_datasets.close()

    def disconnect(self) -> None:
        self.state = State.ENDED
        self._connection.close()

    def _start_first(self, request: Wanted) -> Run:
        return layout.start(request, self.setup, self._strategy, self._patience)
