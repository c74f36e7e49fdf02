"""Hosts and warm runners that several runs use in turn, each with an engine of its own in the same processes."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Callable, Sequence

from autodist_ray.cluster import placement
from autodist_ray.cluster.config import ScalingConfig
from autodist_ray.cluster.cores import ThreadChoice
from autodist_ray.cluster.hosts import Request, choose_hosts
from autodist_ray.cluster.placement import Held, Patience, Placement
from autodist_ray.cluster.survivors import Survivors
from autodist_ray.cluster.team import PendingCall, Team
from autodist_ray.protocol.engine import FullEngine

_SLOTS = itertools.count(1)


class Pool:
    """Each run has the first few hosts, or all. A failure of any run's team ends every other run too.

    If it `can_narrow`, the hosts that no run uses can be freed.
    """

    def __init__(self, can_narrow: bool = False) -> None:
        self.can_narrow = can_narrow
        self._lent: list[PooledTeam] = []
        self.team: Team | None = None
        self.selected: PooledTeam | None = None
        self.has_servers = False
        self.threads = ThreadChoice()
        self.has_passed_over_hosts = False
        """Whether it has asked for only one of several."""

    def reserve(
        self, request: Request, patience: Patience, prefer: Sequence[str] = (), held: Held | None = None
    ) -> Placement:
        """As `placement.reserve`, but it has the hosts already if its runners live."""
        if self.team and self.has_servers:
            # TensorFlow's servers start once in a process.
            self.team.renew_runners()
            self.has_servers = False
        count = len(request) if isinstance(request, tuple) else None
        if self.team and count and count > len(self.team.hosts):
            self.close()
        if self.team:
            return self.team.placement.first(count or len(self.team.hosts))
        self.has_passed_over_hosts = False
        return placement.reserve(request, patience, prefer, held, self.can_narrow)

    def reserve_first(self, request: Request, patience: Patience) -> Placement:
        if self.team:
            return self.reserve(request, patience).first(1)
        assert isinstance(request, ScalingConfig)
        reserved = self.reserve(dataclasses.replace(request, num_hosts=1), patience)
        self.has_passed_over_hosts = len(choose_hosts(request, placement.nodes_in_reach())) > 1
        return reserved

    def lend(self, make_team: Callable[[], Team], count: int) -> Team:
        self.team = self.team or make_team()
        self.selected = PooledTeam(self, self.team, count)
        self._lent = [*self.in_use, self.selected]
        return self.selected

    @property
    def in_use(self) -> list[PooledTeam]:
        return [team for team in self._lent if team.is_alive]

    def free_unused(self) -> None:
        count = max(len(team.hosts) for team in self.in_use)
        if self.team and count < len(self.team.hosts):
            self.team.keep_first(count)

    def drop_if_broken(self) -> None:
        """Between runs' calls, when none has a state that is only on the hosts."""
        if self.team and (self.team.is_of_an_earlier_ray or self.team.has_lost_a_runner()):
            self.close()

    def close(self) -> None:
        team, self.team, self.selected, self.has_servers = self.team, None, None, False
        if team:
            team.close()


class PooledTeam(Team):
    """One run's view of the pool's runners."""

    def __init__(self, pool: Pool, team: Team, count: int) -> None:
        vars(self).update(vars(team), slot=next(_SLOTS), ranks=[[] for _ in range(count)])
        self.placement, self.hosts, self.runners = team.placement.first(count), team.hosts[:count], team.runners[:count]
        self._pool, self._team = pool, team

    @property
    def is_alive(self) -> bool:
        """Servers that another run starts leave the earlier runs' variables unusable."""
        is_displaced = self._pool.has_servers and self._pool.selected is not self
        has_runners = bool(self.runners) and set(map(id, self.runners)) <= set(map(id, self._team.runners))
        return self._pool.team is self._team and has_runners and not is_displaced

    def note_servers(self) -> None:
        self._pool.has_servers = True

    def _address(self) -> None:
        if self._pool.selected is not self:
            self.gather([PendingCall(i, runner.select.remote(self.slot)) for i, runner in enumerate(self.runners)])
            self._pool.selected = self

    def leave(self) -> None:
        if self.is_alive:
            self.everywhere(FullEngine.close)
            self.gather([PendingCall(i, runner.forget.remote(self.slot)) for i, runner in enumerate(self.runners)])
            self.runners = []

    def salvage(self, blamed: str | None = None) -> Survivors:
        if not self.is_alive:
            return Survivors(Placement([], [], is_ours=False), {})
        survivors = self._team.salvage(blamed)
        self._pool.close()
        return survivors

    def close(self) -> None:
        if self.is_alive:
            self._pool.close()
