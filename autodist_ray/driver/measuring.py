"""Collects what `Auto` wants to know from the hosts."""

from __future__ import annotations

import dataclasses
import statistics
from typing import Any, Sequence

import numpy as np

from autodist_ray.cluster.team import Team
from autodist_ray.engine.protocol import Description
from autodist_ray.strategy.costs import ClusterCosts, StepCosts


def known_of_step(description: Description) -> StepCosts:
    """What the trace alone tells."""
    step_info = description.step_info
    if step_info is None:
        return StepCosts()
    recipes = step_info.recipes
    name = lambda position: step_info.variables[position].name
    slots: dict[str, int] = {}
    for recipe in recipes:
        for position in recipe.positions:
            slots[name(position)] = slots.get(name(position), 0) + recipe.slots
    return StepCosts(
        slots=slots,
        unsplittable={name(position) for recipe in recipes for position in recipe.needs_whole},
        unservable={name(position) for recipe in recipes if recipe.stays_home for position in recipe.positions},
        updated_whole={name(at) for recipe in recipes if not recipe.touches_only_rows for at in recipe.positions},
        read_whole={name(position) for position in step_info.read_whole},
        constant={entry.name for position, entry in enumerate(step_info.variables) if position not in step_info.kinds},
    )


def measure(team: Team, description: Description) -> tuple[ClusterCosts, StepCosts]:
    rows = [tables for host in team.everywhere("measure_rows") for tables in host]
    compute_s = max(seconds for host in team.everywhere("measure_step") for seconds in host)
    contacts = team.gather({index: team.submit(index, "open_gauge", index) for index in range(len(team.hosts))})
    hosts = team.everywhere("measure_host", dict(enumerate(contacts)), description)

    def typical(name: str) -> float:
        return statistics.median(host[name] for host in hosts)

    cluster = ClusterCosts(
        latency_s=typical("latency_s"),
        bandwidth=min(host["bandwidth"] for host in hosts),
        memory={host.name: own["memory"] for host, own in zip(team.hosts, hosts)},
        add_s_per_byte=hosts[0]["add_s_per_byte"],
        crowding=max(typical("crowded_s") / hosts[0]["alone_s"], 1.0),
    )
    step = dataclasses.replace(
        known_of_step(description),
        compute_s=compute_s,
        update_s_per_byte=hosts[0]["update_s_per_byte"],
        rows={name: _rows([tables[name] for tables in rows]) for name in rows[0]},
    )
    return cluster, step


def _rows(by_replica: Sequence[Sequence[Any]]) -> tuple[float, float]:
    """The distinct rows in one replica's batch, and in all replicas' batches of one step."""
    own = statistics.mean(len(ids) for batches in by_replica for ids in batches)
    return own, statistics.mean(len(np.unique(np.concatenate(step))) for step in zip(*by_replica))
