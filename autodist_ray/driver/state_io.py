"""Moves a run's state between the hosts and the driver, a bounded batch at a time."""

from __future__ import annotations

import tempfile
from typing import Callable, Collection, Iterable, Iterator, Mapping, Protocol, Sequence

import numpy as np
import ray

from autodist_ray.checkpoint import files, state
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.state import Block, Entry
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.driver.startup import Run
from autodist_ray.engine.protocol import Engine
from autodist_ray.errors import CheckpointError

_IN_MEMORY_BYTES = 256 << 20


class Source(Protocol):
    header: Header

    def stream(self, keys: Collection[str]) -> Iterator[list[Block]]: ...


def entries(run: Run) -> list[Entry]:
    if run.entries is None:
        run.entries = list(
            {entry.key: entry for host in run.team.everywhere(Engine.entries) for entry in host}.values()
        )
    return run.entries


def read(run: Run, wanted: Sequence[Entry]) -> Iterator[list[Block]]:
    for spans in state.batches(wanted):
        yield state.assemble(spans, (piece for host in run.team.everywhere(Engine.read, spans) for piece in host))


def write(run: Run, stream: Iterable[list[Block]]) -> None:
    for blocks in stream:
        run.team.everywhere(Engine.write, ray.put(blocks))


def write_tensors(run: Run, tensors: Mapping[str, np.ndarray]) -> None:
    """Whole ones, by key."""
    for spans in state.batches(Entry(key, values.shape, values.dtype.name) for key, values in tensors.items()):
        cut = lambda span: tensors[span.entry.key][slice(span.start, span.stop) if span.shape else ...]
        write(run, [[Block(span.entry.key, span.start, cut(span)) for span in spans]])


def capture(
    run: Run, engine: str, step: int, keep: Callable[[str], bool] | None = None
) -> tuple[Header, Iterator[list[Block]]]:
    """The state, or the tensors for whose key `keep` is true. Read the stream before the run goes on."""
    marks = {rank: mark for host in run.team.everywhere(Engine.metadata) for rank, mark in host.items()}
    own = [entry for entry in entries(run) if keep is None or keep(state.split_replica(entry.key)[1])]
    # A replica that never had data has only its initial statistics.
    counted = [rank for rank, mark in marks.items() if mark["has_trained"]] or list(marks)
    step_info, by_rank = run.description.step, [marks[rank] for rank in sorted(marks)]
    tables = [entry.key for entry in own if state.position_of(entry.key) in step_info.sharded]
    header = Header(engine, step, own + state.shared_entries(own), by_rank, assets=run.assets, tables=tables)
    return header, state.with_shared(
        read(run, own), counted, {step_info.variables[at].key for at in step_info.row_states}
    )


def keys_to_load(run: Run, header: Header) -> set[str]:
    """Raises if the state does not fit the run."""
    _check_assets(run, header)
    same_replicas = len(header.replicas) == sum(map(len, run.team.ranks))
    return state.keys_to_restore(header.entries, entries(run), same_replicas)


def weight_keys(run: Run, header: Header) -> set[str]:
    """As `keys_to_load`, for the model's variables alone."""
    _check_assets(run, header)
    own = [entry for entry in entries(run) if state.split_replica(entry.key)[1].startswith("model/")]
    return state.keys_to_restore([entry for entry in header.entries if entry.key.startswith("model/")], own, False)


def _check_assets(run: Run, header: Header) -> None:
    saved, wanted = ([asset.kind for asset in assets] for assets in (header.assets, run.assets))
    if saved and saved != wanted:
        names = [", ".join(asset.name for asset in assets) or "none" for assets in (header.assets, run.assets)]
        raise CheckpointError(f"it has the vocabularies and tables {names[0]}, but this model has {names[1]}.")


def load(run: Run, source: Source) -> None:
    keys = keys_to_load(run, source.header)
    run.team.everywhere(Engine.resume, source.header.replicas)
    write(run, source.stream(keys))


class Snapshot:
    """A state that outlives the hosts: in the driver's memory, or on its disk if large."""

    def __init__(self, header: Header, stream: Iterator[list[Block]]) -> None:
        self.header = header
        self._batches: list[list[Block]] = []
        self._spill: tempfile.TemporaryDirectory[str] | None = None
        if sum(entry.nbytes for entry in header.entries) > _IN_MEMORY_BYTES:
            try:
                self._spill = tempfile.TemporaryDirectory(prefix="autodist_ray-snapshot-")
            except OSError as error:
                raise CheckpointError(f"A snapshot cannot be written to the temporary folder: {error}") from None
            files.write(Folder.at(self._spill.name), header, stream)
        else:
            self._batches = [[block._replace(values=np.array(block.values)) for block in batch] for batch in stream]

    def stream(self, keys: Collection[str]) -> Iterator[list[Block]]:
        if self._spill is not None:
            yield from files.Reader(self._spill.name).stream(keys)
        for batch in self._batches:
            yield [block for block in batch if block.key in keys]
