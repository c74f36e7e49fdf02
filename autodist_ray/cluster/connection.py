"""Joins a Ray cluster, or starts a local one for as long as it is needed."""

from __future__ import annotations

import logging
import math
import os
import sys
import threading

import ray

from autodist_ray.errors import PlacementError

_lock = threading.Lock()
_users = 0
_local_node: str | None = None


class Connection:
    """Keeps Ray available until closed. A local Ray that we started ends with its last user."""

    def __init__(self, cpus_needed: float) -> None:
        global _users, _local_node
        with _lock:
            if not ray.is_initialized():
                _users, _local_node = 0, None
                if not join_running_cluster():
                    _start_local(cpus_needed)
                    _local_node = _node_id()
            self.is_local = _local_node is not None and _local_node == _node_id()
            self._open = self.is_local
            _users += self._open

    def close(self) -> None:
        global _users, _local_node
        with _lock:
            if self._open:
                self._open = False
                _users -= 1
                if not _users and ray.is_initialized() and _local_node == _node_id():
                    _local_node = None
                    ray.shutdown()


def join_running_cluster() -> bool:
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.WARNING)
    except ConnectionError as error:
        if os.environ.get("RAY_ADDRESS"):
            raise PlacementError(f"No Ray cluster answers at {os.environ['RAY_ADDRESS']}: {error}") from None
        return False
    return True


def _node_id() -> str:
    """Tells our local Ray from one that the user started after ending ours."""
    return ray.get_runtime_context().get_node_id()


def _start_local(cpus_needed: float) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On Linux, Ray swaps 127.0.0.1 for the machine's outside address, but leaves the rest of loopback alone.
    address = ray.util.get_node_ip_address()
    if not address.startswith("127.") and sys.platform == "linux":
        address = "127.0.0.2"
    ray.init(
        address="local",
        _node_ip_address=address,
        num_cpus=max(os.cpu_count() or 1, math.ceil(cpus_needed)),
        include_dashboard=False,
        logging_level=logging.WARNING,
    )
