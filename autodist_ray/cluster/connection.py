"""Joins a Ray cluster, or starts a local one for as long as it is needed."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import signal
import sys
import threading
from collections import Counter
from typing import Iterator

import psutil
import ray

from autodist_ray.cluster.cores import cpu_quota
from autodist_ray.cluster.hosts import Request, shapes_wanted
from autodist_ray.common import process
from autodist_ray.compat.registry import private
from autodist_ray.errors import PlacementError

_PRIVATE_LABEL = "autodist-ray-private"
_RAYS_NOTES = rb"\[[-\d]+ [\d:,]+ [IW] \d+ \d+\] "
"""What Ray's native code prints before it has a log file."""
# Collecting an old trainer closes its connection, which can happen while a new one is being opened.
_lock = threading.RLock()
_users: Counter[str | None] = Counter()
"""Of the local Rays that we started, by session."""


class Connection:
    """Keeps Ray available until closed. A local Ray that we started ends with its last user."""

    def __init__(self, request: Request) -> None:
        with _lock, _script_left_alone():
            starts = not ray.is_initialized() and not join_running_cluster()
            if starts:
                with process.without_lines(_RAYS_NOTES):
                    _start_local(sum(cpus for cpus, _ in shapes_wanted(request)))
            self._session = session()
            self.is_local = self._open = starts or _users[self._session] > 0
            _users[self._session] += self._open

    def close(self) -> None:
        with _lock:
            if self._open:
                self._open = False
                _users[self._session] -= 1
                if not _users[self._session] and self._session == session():
                    ray.shutdown()


@contextlib.contextmanager
def _script_left_alone() -> Iterator[None]:
    """As it connects, Ray takes over SIGTERM, and draws from Python's generator, from which Keras seeds layers."""
    state, handler = random.getstate(), signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        random.setstate(state)
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)


def is_ours() -> bool:
    """Whether this Ray is a local one that we started."""
    return _users[session()] > 0


def session() -> str | None:
    """Tells this connection to Ray from earlier and later ones, whose actors and groups are not ours to touch."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def join_running_cluster() -> bool:
    address = os.environ.get("RAY_ADDRESS") or _cluster_on_this_machine()
    if address is None:
        return False
    try:
        with process.without_lines(_RAYS_NOTES):
            ray.init(address=address, logging_level=logging.WARNING)
    except ConnectionError as error:
        if os.environ.get("RAY_ADDRESS"):
            raise PlacementError(f"No Ray cluster answers at {os.environ['RAY_ADDRESS']}: {error}") from None
        return False
    return True


def _cluster_on_this_machine() -> str | None:
    """As Ray's own "auto" finds one, but never the local Ray of another script, which would end with that script."""
    addresses = []
    for each in psutil.process_iter(["cmdline"]):
        words = each.info["cmdline"] or [""]
        if os.path.basename(words[0]) == "raylet" and not any(_PRIVATE_LABEL in word for word in words):
            addresses += [word.partition("=")[2] for word in words if word.startswith("--gcs-address=")]
    last_started = private("ray._private.utils:read_ray_address")()
    return addresses[0] if addresses and last_started not in addresses else last_started


def _start_local(cpus_needed: float) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On Linux, Ray swaps 127.0.0.1 for the machine's outside address, but leaves the rest of loopback alone.
    address = ray.util.get_node_ip_address()
    if not address.startswith("127.") and sys.platform == "linux":
        address = "127.0.0.2"
    ray.init(
        address="local",
        _node_ip_address=address,
        num_cpus=max(cpu_quota(), math.ceil(cpus_needed)),
        labels={_PRIVATE_LABEL: "true"},
        include_dashboard=False,
        logging_level=logging.WARNING,
    )
