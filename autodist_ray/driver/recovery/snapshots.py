"""Snapshots of the state: on the driver, or if they are large, in the object stores of the hosts."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from typing import Callable, Collection, Iterator, Mapping, Sequence, Union

import numpy as np
import ray

from autodist_ray.checkpoint import files, state
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.state import Block, Entry, Piece, Span
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.cluster.team import PendingCall
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state import state_io
from autodist_ray.driver.state.routes import KeptBatch, KeptTables, in_rounds
from autodist_ray.errors import CheckpointError
from autodist_ray.protocol.engine import Engine, StateEngine

_IN_MEMORY_BYTES, _FETCH_S = 256 << 20, 60.0


class OnDriver:
    """A snapshot in the driver's memory, or on its disk if large."""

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
            if wanted := [block for block in batch if block.key in keys]:
                yield wanted

    def load_into(self, run: Run, keys: Collection[str]) -> None:
        state_io.write(run, self.stream(keys))


class InModel(OnDriver):
    """A snapshot that copies nothing which the driver's model has already. `value_of` gives those values."""

    def __init__(
        self, run: Run, engine: str, step: int, keys: Collection[str], value_of: Callable[[str], np.ndarray]
    ) -> None:
        header, self._shared, stream = state_io.capture_apart(run, engine, step, keys.__contains__)
        super().__init__(_without(header, self._shared), stream)
        self.header, self._value_of = header, value_of

    def stream(self, keys: Collection[str]) -> Iterator[list[Block]]:
        yield from state_io.blocks_of({e.key: self._value_of(e.key) for e in self._shared if e.key in keys})
        yield from super().stream(keys)


class OnHosts:
    """A snapshot with each batch on two nodes: its own, and the next one that is not among the `leaving`.

    Of a table whose owners know which rows have changed since the run's last snapshot, only those are added.
    """

    def __init__(self, run: Run, engine: str, step: int, leaving: Collection[str]) -> None:
        self._nodes = [host.node.id for host in run.team.hosts]
        self._staying = [index for index, node in enumerate(self._nodes) if node not in leaving]
        # What belongs to one replica is small, and is not loaded under another layout.
        self.header, bulk, stream = state_io.capture_apart(
            run, engine, step, lambda key: not key.startswith("replica/")
        )
        self._on_driver = OnDriver(_without(self.header, bulk), stream)
        before, run.kept_tables = run.kept_tables, None
        counts = run.team.everywhere(StateEngine.take_changes)
        tables = {entry.key: entry for entry in bulk if any(entry.key in own for own in counts)}
        changed = [[_with_rows(tables[key], count or 0) for key, count in own.items()] for own in counts]
        added_bytes = sum(entry.nbytes for own in changed for entry in own)
        added_bytes += before.added_bytes if before else 0
        # Changes are loaded one after another, so they may not pile up.
        is_small = 2 * added_bytes < sum(entry.nbytes for entry in tables.values())
        if before and is_small and all(None not in own.values() for own in counts):
            self._tables = KeptTables(before.batches + self._keep_changes(run, changed, tables), added_bytes)
        else:
            self._tables = KeptTables(self._keep_whole(run, list(tables.values())), 0)
        self._others = self._keep_whole(run, [entry for entry in bulk if entry.key not in tables])
        run.kept_tables = self._tables

    def load_into(self, run: Run, keys: Collection[str]) -> None:
        team, jobs = run.team, []
        for kept, copy in self._live_copies([host.node.id for host in team.hosts]):
            method = StateEngine.write_rows if kept.are_changes else Engine.write
            start = lambda host, method=method, copy=copy: [team.submit(host, method, copy)]
            jobs += [(host, functools.partial(start, host)) for host in state_io.routes(run).holders(kept.spans)]
        in_rounds(team, jobs)
        self._on_driver.load_into(run, keys)

    def fetched(self, answering: Sequence[str]) -> OnDriver:
        """It needs no runner. `answering` are the ids of nodes that are known to be alive."""
        copies = self._live_copies(answering)

        def stream() -> Iterator[list[Block]]:
            changes = [piece for kept, copy in copies if kept.are_changes for piece in _fetch(kept, copy)]
            for kept, copy in copies:
                if not kept.are_changes:
                    yield [_changed(block, changes) for block in _fetch(kept, copy)]
            yield from self._on_driver.stream({entry.key for entry in self._on_driver.header.entries})

        return OnDriver(self.header, stream())

    def _live_copies(self, answering: Sequence[str]) -> list[tuple[KeptBatch, ray.ObjectRef]]:
        # Ray takes a while to find that a node is dead.
        alive, found = [*answering, *(node["NodeID"] for node in ray.nodes() if node["Alive"])], []
        for kept in (*self._tables.batches, *self._others):
            copy = next((kept.copies[node] for node in alive if node in kept.copies), None)
            if copy is None:
                raise CheckpointError(f"The hosts that kept {kept.spans[0].entry.name} are all gone.")
            found.append((kept, copy))
        return found

    def _keep_whole(self, run: Run, entries: Sequence[Entry]) -> list[KeptBatch]:
        routes = state_io.routes(run)
        jobs = [(routes.home(spans), spans, spans) for spans in routes.batches(entries)]
        return self._keep(run, jobs, lambda _, spans: state_io.set_aside(run, spans), False)

    def _keep_changes(
        self, run: Run, changed: Sequence[Sequence[Entry]], tables: Mapping[str, Entry]
    ) -> list[KeptBatch]:
        whole = lambda spans: [Span(tables[each.entry.key], 0, tables[each.entry.key].shape[0]) for each in spans]
        jobs = [(home, spans, whole(spans)) for home, own in enumerate(changed) for spans in state.batches(own)]
        return self._keep(run, jobs, lambda home, spans: [run.team.keep(home, StateEngine.changed_rows, spans)], True)

    def _keep(
        self,
        run: Run,
        jobs: Sequence[tuple[int, Sequence[Span], Sequence[Span]]],
        read: Callable[[int, Sequence[Span]], list[PendingCall]],
        are_changes: bool,
    ) -> list[KeptBatch]:
        """A job has a host, what `read` is asked for, and where in the tensors that lies."""
        kept = [KeptBatch(place, are_changes, {}) for _, _, place in jobs]

        def start(number: int) -> list[PendingCall]:
            home, spans, _ = jobs[number]
            calls = read(home, spans)
            others = sorted(set(self._staying) - {home}, key=lambda index: (index - home) % len(self._nodes))
            both = [calls[-1], *(run.team.keep(index, StateEngine.copy, calls[-1].value) for index in others[:1])]
            kept[number] = kept[number]._replace(copies={self._nodes[call.host]: call.value for call in both})
            return calls + both[1:]

        in_rounds(run.team, [(home, functools.partial(start, number)) for number, (home, _, _) in enumerate(jobs)])
        return kept


Snapshot = Union[OnDriver, OnHosts]


def _without(header: Header, entries: Sequence[Entry]) -> Header:
    keys = {entry.key for entry in entries}
    return dataclasses.replace(header, entries=[entry for entry in header.entries if entry.key not in keys])


def _fetch(kept: KeptBatch, copy: ray.ObjectRef) -> list:
    try:
        return ray.get(copy, timeout=_FETCH_S)
    except ray.exceptions.RayError as error:
        raise CheckpointError(f"The hosts that kept {kept.spans[0].entry.name} do not give it: {error}") from None


def _changed(block: Block, changes: Sequence[Piece]) -> Block:
    own = [piece for piece in changes if piece.key == block.key]
    values = np.array(block.values) if own else block.values
    for piece in own:
        assert piece.indices is not None
        is_inside = (piece.indices >= block.start) & (piece.indices < block.stop)
        values[piece.indices[is_inside] - block.start] = piece.values[is_inside]
    return block._replace(values=values)


def _with_rows(entry: Entry, count: int) -> Entry:
    return entry._replace(shape=(count, *entry.shape[1:]))


def go_on_hosts(run: Run, leaving: Collection[str] = ()) -> bool:
    hosts = run.team.hosts
    return len(hosts) > 1 and any(host.node.id not in leaving for host in hosts) and state_io.is_bulky(run)


def on_driver(run: Run, engine: str, step: int) -> OnDriver:
    return OnDriver(*state_io.capture(run, engine, step))


def take(run: Run, engine: str, step: int, leaving: Collection[str] = ()) -> Snapshot:
    return OnHosts(run, engine, step, leaving) if go_on_hosts(run, leaving) else on_driver(run, engine, step)
