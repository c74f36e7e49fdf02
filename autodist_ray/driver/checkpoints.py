"""Saves a supervised run, and restores one."""

from __future__ import annotations

import dataclasses
from typing import Sequence

from autodist_ray.checkpoint import files
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.driver import averages, state_io
from autodist_ray.driver.startup import Run
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.engine.protocol import Logs
from autodist_ray.errors import CheckpointError


def save(
    supervisor: Supervisor, parent: Folder, prefix: str, history: Sequence[Logs] = (), averaged: bool = False
) -> Folder:
    """With `averaged`, the weights are saved as they would be at the end of a `fit`."""

    def write(run: Run) -> Folder:
        folder = parent.child(f"{prefix}-{supervisor.step_count}")
        header, stream = state_io.capture(run, supervisor.engine, supervisor.step_count)
        if averaged:
            stream = averages.in_place_of_weights(run, stream)
        files.write(folder, dataclasses.replace(header, history=history), stream)
        return folder

    return supervisor.guarded(write)


def restore(supervisor: Supervisor, reader: files.Reader) -> None:
    """If the checkpoint is refused, nothing changes."""
    try:
        _check_fit(supervisor, reader.header)
    except CheckpointError as error:
        raise reader.refusal(error) from None
    reader.verify()
    supervisor.restore(reader)


def _check_fit(supervisor: Supervisor, header: Header) -> None:
    if header.engine != supervisor.engine:
        raise CheckpointError(
            f"it was written by the {header.engine} engine, and this run is on the {supervisor.engine} one."
        )
    if not header.replicas:
        raise CheckpointError("it lists no replica.")
    supervisor.guarded(lambda run: state_io.keys_to_load(run, header), needs_state=False)
