"""Hosts and warm runners that several runs use in turn, each with an engine of its own in the same processes."""

from __future__ import annotations

import itertools
from typing import Callable, Sequence

from autodist_ray.cluster import placement
from autodist_ray.cluster.cores import ThreadChoice
from autodist_ray.cluster.hosts import Request
from autodist_ray.cluster.placement import Held, Patience, Placement
from autodist_ray.cluster.survivors import Survivors
from autodist_ray.cluster.team import PendingCall, Team
from autodist_ray.protocol.engine import FullEngine

_SLOTS = itertools.count(1)


class Pool:
    """A failure of any run's team ends every other run too."""

    def __init__(self) -> None:
        self.team: Team | None = None
        self.selected: PooledTeam | None = None
        self.has_servers = False
        self.threads = ThreadChoice()

    def reserve(
        self, request: Request, patience: Patience, prefer: Sequence[str] = (), held: Held | None = None
    ) -> Placement:
        """As `placement.reserve`, but it has the hosts already if its runners live."""
        if self.team and self.has_servers:
            # TensorFlow's servers start once in a process.
            self.team.renew_runners()
            self.has_servers = False
        return self.team.placement if self.team else placement.reserve(request, patience, prefer, held)

    def hold(self, request: Request, patience_s: float) -> Team:
        """The runners, before any run has loaded an engine."""
        self.team = self.team or Team(self.reserve(request, Patience(0)), patience_s)
        return self.team

    def lend(self, make_team: Callable[[], Team]) -> Team:
        self.team = self.team or make_team()
        self.selected = PooledTeam(self, self.team)
        return self.selected

    def drop_if_broken(self) -> None:
        """Between runs' calls, when none has a state that is only on the hosts."""
        if self.team and self.team.has_lost_a_runner():
            self.close()

    def close(self) -> None:
        team, self.team, self.selected, self.has_servers = self.team, None, None, False
        if team:
            team.close()


class PooledTeam(Team):
    """One run's view of the pool's runners."""

    def __init__(self, pool: Pool, team: Team) -> None:
        vars(self).update(vars(team), slot=next(_SLOTS), ranks=[[] for _ in team.hosts])
        self._pool, self._team = pool, team

    @property
    def is_alive(self) -> bool:
        """Servers that another run starts leave the earlier runs' variables unusable."""
        is_displaced = self._pool.has_servers and self._pool.selected is not self
        return self._pool.team is self._team and self.runners is self._team.runners and not is_displaced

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
