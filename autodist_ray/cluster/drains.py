"""Nodes that Ray is draining, as it does before a spot instance goes."""

from __future__ import annotations

import time

import ray

from autodist_ray.compat.registry import private

_STATE = private("ray._private.state:state")
_ASKED_EVERY_S = 1.0


def draining_ids() -> set[str]:
    """Through Ray Client there is no telling."""
    return set() if ray.util.client.ray.is_connected() else set(_STATE.get_draining_nodes())


class Drains:
    """For asking at every step."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._asked_at = time.monotonic()

    def ids(self) -> set[str]:
        if time.monotonic() - self._asked_at > _ASKED_EVERY_S:
            self._ids, self._asked_at = draining_ids(), time.monotonic()
        return self._ids
