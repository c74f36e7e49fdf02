"""Settles `use_gpu=None`, once for a run: all replicas are on GPUs, or all on CPUs."""

from __future__ import annotations

import dataclasses
from typing import Callable, TypeVar

import ray

from autodist_ray.cluster import connection, placement
from autodist_ray.cluster.config import ScalingConfig
from autodist_ray.cluster.hosts import Wanted, with_devices
from autodist_ray.common.log import logger
from autodist_ray.errors import UnseenGpuError

T = TypeVar("T")
_with_unseen_gpus: set[str | None] = set()
"""The Ray sessions in which TensorFlow did not see a GPU that Ray granted."""


def settled(request: Wanted, quietly: bool = False) -> Wanted:
    if not isinstance(request, ScalingConfig) or request.use_gpu is not None:
        return request
    if not ray.is_initialized() or connection.session() in _with_unseen_gpus:
        return dataclasses.replace(request, use_gpu=False)
    nodes = placement.nodes_in_reach()
    config = with_devices(request, nodes)
    if not (config.use_gpu or quietly) and any(node.gpus for node in nodes):
        logger.warning(
            "The cluster has too few GPUs for the replicas asked for, so all of them use CPUs. "
            "Ask for fewer, or pass use_gpu=True to wait for more GPUs."
        )
    return config


def start_on_usable(request: Wanted, start: Callable[[Wanted], T]) -> tuple[Wanted, T]:
    """The settled request, and what `start` made of it. GPUs that nobody asked for need not work."""
    chosen = settled(request)
    try:
        return chosen, start(chosen)
    except UnseenGpuError as error:
        if chosen is request:
            raise
        logger.warning("Going on with CPUs. %s", error)
        _with_unseen_gpus.add(connection.session())
    return start_on_usable(request, start)
