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
    supervisor: Supervisor,
    parent: Folder,
    prefix: str,
    history: Sequence[Logs] = (),
    averaged: bool = False,
    epoch_steps: int = 0,
) -> Folder:
    """With `averaged`, the weights are saved as they would be at the end of a `fit`."""

    def write(run: Run) -> Folder:
        folder = parent.child(f"{prefix}-{supervisor.step_count}")
        header, stream = state_io.capture(run, supervisor.engine, supervisor.step_count)
        if averaged:
            stream = averages.in_place_of_weights(run, stream)
        files.write(folder, dataclasses.replace(header, history=history, epoch_steps=epoch_steps), stream)
        return folder

    return supervisor.guarded(write)


def restore(supervisor: Supervisor, reader: files.Reader, weights_only: bool = False) -> None:
    """If the checkpoint is refused, nothing changes."""
    try:
        keys = _keys_that_fit(supervisor, reader.header, weights_only)
    except CheckpointError as error:
        raise reader.refusal(error) from None
    if weights_only:
        # A copy: after a failure they are written again, when the files may be gone.
        header = dataclasses.replace(reader.header, entries=[e for e in reader.header.entries if e.key in keys])
        weights = state_io.Snapshot(header, reader.stream(keys))
        supervisor.use_assets(header.assets)
        supervisor.change(lambda run: state_io.write(run, weights.stream(keys)))
    else:
        reader.verify()
        supervisor.restore(reader)


def _keys_that_fit(supervisor: Supervisor, header: Header, weights_only: bool) -> set[str]:
    if header.engine != supervisor.engine:
        raise CheckpointError(
            f"it was written by the {header.engine} engine, and this run is on the {supervisor.engine} one."
        )
    if not header.replicas:
        raise CheckpointError("it lists no replica.")
    choose = state_io.weight_keys if weights_only else state_io.keys_to_load
    return supervisor.guarded(lambda run: choose(run, header), needs_state=False)
