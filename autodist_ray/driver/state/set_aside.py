"""Values that wait in the hosts' object stores, on their way from one run to the next, past the driver."""

from __future__ import annotations

import functools
from typing import Collection, Mapping, Sequence

import numpy as np
import ray

from autodist_ray.checkpoint import mapped
from autodist_ray.checkpoint.state import Block, Span
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state import state_io
from autodist_ray.driver.state.routes import Routes, in_rounds
from autodist_ray.errors import CheckpointError
from autodist_ray.protocol.engine import StateEngine

_FETCH_S = 60.0


class SetAside:
    """Those of the `keys` of which the run has one value. The driver owns the objects, so they outlive the runners."""

    def __init__(self, run: Run, keys: Collection[str]) -> None:
        self.entries = {entry.key: entry for entry in state_io.entries(run) if entry.key in keys}
        routes = state_io.routes(run)
        batches = list(routes.batches(self.entries.values()))
        jobs = [(routes.home(spans), functools.partial(state_io.set_aside, run, spans)) for spans in batches]
        self._batches = [(spans, call.value) for spans, (call, _) in zip(batches, in_rounds(run.team, jobs))]

    def write_to(self, routes: Routes, keys: Mapping[str, str]) -> None:
        """`keys` gives the other run's key for each tensor that it is to get."""
        for spans, blocks in self._batches:
            renamed = [span._replace(entry=span.entry._replace(key=keys[span.entry.key])) for span in _of(spans, keys)]
            hosts = routes.holders(renamed) if renamed else []
            routes.team.gather([routes.team.submit(host, StateEngine.write_as, keys, blocks) for host in hosts])

    def fetch(self, keys: Collection[str]) -> dict[str, np.ndarray]:
        stream = (_fetched(blocks) for spans, blocks in self._batches if _of(spans, keys))
        return mapped.whole_tensors(stream, {key: self.entries[key] for key in keys}, (), maps_all=True)


def _of(spans: Sequence[Span], keys: Collection[str]) -> list[Span]:
    return [span for span in spans if span.entry.key in keys]


def _fetched(blocks: ray.ObjectRef) -> list[Block]:
    try:
        return ray.get(blocks, timeout=_FETCH_S)
    except ray.exceptions.RayError as error:
        raise CheckpointError(f"A host that kept weights does not give them: {error}") from None
