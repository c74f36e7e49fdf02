"""The reservations and the sound runners that are kept after a failure, for the restart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping

import ray

from autodist_ray.cluster import connection
from autodist_ray.cluster.placement import Held, Placement

if TYPE_CHECKING:
    from ray.actor import ActorHandle


class Survivors:
    """`runners` are by their host's index in `placement`. Whatever is not claimed ends with `close`."""

    def __init__(self, placement: Placement, runners: Mapping[int, ActorHandle]) -> None:
        self.held = Held(placement, set(runners))
        self.were_used = False
        self._runners = {_kind(placement, index): runner for index, runner in runners.items()}
        self._session = connection.session()

    def claim(self, placement: Placement) -> dict[int, ActorHandle]:
        """The runners that suit a placement that was made with `held`, by their host's index in it."""
        kinds = {index: _kind(placement, index) for index in range(len(placement.hosts))}
        claimed = {index: self._runners.pop(kind) for index, kind in kinds.items() if kind in self._runners}
        self.were_used = bool(claimed)
        self.close(placement)
        return claimed

    def close(self, but_for: Placement | None = None) -> None:
        runners, self._runners = self._runners, {}
        if self._session == connection.session():
            for runner in runners.values():
                ray.kill(runner)
            self.held.release(but_for)


def _kind(placement: Placement, index: int) -> tuple[object, ...]:
    """TensorFlow fixes its devices and threads once for each process."""
    host, seat = placement.hosts[index], placement.seats[index]
    return seat.group.id, seat.bundle, host.cpus, len(host.spec.cpus), host.gpus
