"""Saves a supervised run, and restores one."""

from __future__ import annotations

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, NamedTuple, Sequence

from autodist_ray.checkpoint import files, state
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.driver.recovery import snapshots
from autodist_ray.driver.recovery.changes import Load
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state import averages, host_storage, state_io
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.errors import CheckpointError
from autodist_ray.protocol.messages import Logs


class Saved(NamedTuple):
    folder: Folder
    writing: Future[None] | None = None
    """If it is still being written. It raises `TrainingError` if a host was lost meanwhile."""


def save(
    supervisor: Supervisor,
    parent: Folder,
    prefix: str,
    history: Sequence[Logs] = (),
    averaged: bool = False,
    epoch_steps: int = 0,
    may_go_on: bool = False,
) -> Saved:
    """With `averaged`, the weights are saved as they would be at the end of a `fit`.

    With `may_go_on`, a large state that the hosts write is set aside first, and written in the background.
    """

    def write(run: Run) -> Saved:
        step, folder = supervisor.step_count, parent.child(f"{prefix}-{supervisor.step_count}")
        is_replaced = averaged and bool(averages.prefixes(run))
        by_hosts = not is_replaced and host_storage.can_write(run, parent)
        header, bulk, stream = state_io.capture_apart(run, supervisor.engine, step, _stays_on_hosts(by_hosts))
        header = dataclasses.replace(header, history=list(history), epoch_steps=epoch_steps)
        if by_hosts and may_go_on and state_io.is_bulky(run):
            supervisor.writing = _in_background(folder, header, list(stream), host_storage.SetAside(run, bulk))
            return Saved(folder, supervisor.writing)
        with files.writing(folder, header) as writer:
            host_storage.write(run, writer, bulk)
            writer.add(averages.in_place_of_weights(run, stream) if is_replaced else stream)
        return Saved(folder)

    if supervisor.kept and not averaged:
        header = dataclasses.replace(supervisor.kept.header, history=list(history), epoch_steps=epoch_steps)
        folder = parent.child(f"{prefix}-{header.step}")
        files.write(folder, header, supervisor.kept.stream({entry.key for entry in header.entries}))
        return Saved(folder)
    return supervisor.guarded(write)


def _stays_on_hosts(by_hosts: bool) -> Callable[[str], bool]:
    """The driver needs the replicas' moving statistics, to average them."""

    def stays(key: str) -> bool:
        rank, rest = state.split_replica(key)
        return by_hosts and (rank is None or not rest.startswith("model/"))

    return stays


def _in_background(
    folder: Folder, header: Header, batches: list[list[state.Block]], set_aside: host_storage.SetAside
) -> Future[None]:
    def write() -> None:
        with files.writing(folder, header) as writer:
            set_aside.write(writer)
            writer.add(batches)

    thread = ThreadPoolExecutor(1, "autodist-save")
    writing = thread.submit(write)
    thread.shutdown(wait=False)
    return writing


def restore(supervisor: Supervisor, reader: files.Reader, weights_only: bool = False) -> None:
    """If the checkpoint is refused, nothing changes."""
    try:
        keys = _keys_that_fit(supervisor, reader.header, weights_only)
    except CheckpointError as error:
        raise reader.refusal(error) from None
    stored = host_storage.Stored(reader)
    is_verified = supervisor.guarded(stored.verify_on_hosts, needs_state=weights_only)
    if not weights_only:
        if not is_verified:
            reader.verify()
        supervisor.restore(stored, reader.stream)
    elif is_verified:
        supervisor.use_assets(reader.header.assets)
        supervisor.overwrite(Load(stored, keys))
    else:
        # A copy: after a failure they are written again, when the files may be gone.
        header = dataclasses.replace(reader.header, entries=[e for e in reader.header.entries if e.key in keys])
        weights = snapshots.OnDriver(header, reader.stream(keys))
        supervisor.use_assets(header.assets)
        supervisor.change(Load(weights, keys, sum(each.nbytes for each in header.entries)))


def _keys_that_fit(supervisor: Supervisor, header: Header, weights_only: bool) -> set[str]:
    if header.engine != supervisor.engine:
        raise CheckpointError(
            f"it was written by the {header.engine} engine, and this run is on the {supervisor.engine} one."
        )
    if not header.replicas:
        raise CheckpointError("it lists no replica.")
    choose = state_io.weight_keys if weights_only else state_io.keys_to_load
    return supervisor.guarded(lambda run: choose(run, header), needs_state=False)
