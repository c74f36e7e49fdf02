"""Brings the trained model to the driver."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from autodist_ray.checkpoint import state
from autodist_ray.driver import state_io
from autodist_ray.driver.startup import Run
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.job import Code


def fetch_tensors(supervisor: Supervisor, *prefixes: str) -> dict[str, np.ndarray]:
    """Whole tensors by key, with moving statistics averaged."""

    def fetch(run: Run) -> dict[str, np.ndarray]:
        header, stream = state_io.capture(run, supervisor.engine, 0, lambda key: key.startswith(prefixes))
        return state.whole_tensors(stream, {e.key: e for e in header.entries if e.key.startswith(prefixes)})

    return supervisor.guarded(fetch)


def get_model(supervisor: Supervisor, code: Code, seed: int | None) -> Any:
    export = importlib.import_module(f"autodist_ray.engine.{supervisor.engine}.export")
    run = supervisor.run
    return export.materialize(
        code,
        seed,
        len(run.replicas),
        run.description,
        run.assets,
        lambda *prefixes: fetch_tensors(supervisor, *prefixes),
    )
