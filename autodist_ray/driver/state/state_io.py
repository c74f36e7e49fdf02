"""Moves a run's state between the hosts and the driver, a bounded batch at a time."""

from __future__ import annotations

from typing import Callable, Collection, Iterable, Iterator, Mapping, Protocol, Sequence

import numpy as np

from autodist_ray.checkpoint import mapped, state
from autodist_ray.checkpoint.manifest import Header
from autodist_ray.checkpoint.state import Block, Entry, Span
from autodist_ray.cluster.team import PendingCall
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state.routes import Routes
from autodist_ray.errors import CheckpointError
from autodist_ray.protocol.engine import Engine, StateEngine
from autodist_ray.protocol.position import Known

# A smaller state is no burden to the driver, and there it outlives any number of hosts.
BULK_BYTES = 64 << 20


class SavedState(Protocol):
    header: Header

    def load_into(self, run: Run, keys: Collection[str]) -> None: ...


def entries(run: Run) -> list[Entry]:
    if run.entries is None or run.description.step.open_shapes:
        run.entries = list(
            {entry.key: entry for host in run.team.everywhere(Engine.entries) for entry in host}.values()
        )
    return run.entries


def routes(run: Run) -> Routes:
    if run.routes is None:
        run.routes = Routes.ask(run.team) if run.description.step.variables else Routes(run.team, None)
    return run.routes


def is_bulky(run: Run) -> bool:
    return sum(entry.nbytes for entry in entries(run)) >= BULK_BYTES and routes(run).are_known


def read(run: Run, wanted: Sequence[Entry]) -> Iterator[list[Block]]:
    team = run.team
    for spans in routes(run).batches(wanted):
        calls = [team.submit(index, Engine.read, spans) for index in routes(run).holders(spans, only_sources=True)]
        yield state.assemble(spans, (piece for host in team.gather(calls) for piece in host))
        mapped.drop_pages(sum(span.nbytes for span in spans))


def set_aside(run: Run, spans: Sequence[Span]) -> list[PendingCall]:
    """The `value` of the last call is their blocks, in the object store of their home."""
    others = routes(run).from_others(spans)
    return [
        *others,
        run.team.keep(routes(run).home(spans), StateEngine.blocks, spans, *(call.value for call in others)),
    ]


def write(run: Run, stream: Iterable[list[Block]]) -> None:
    routes(run).write(stream)


def blocks_of(tensors: Mapping[str, np.ndarray]) -> Iterator[list[Block]]:
    """Whole ones, by key."""
    for spans in state.batches(Entry(key, values.shape, values.dtype.name) for key, values in tensors.items()):
        cut = lambda span: tensors[span.entry.key][slice(span.start, span.stop) if span.shape else ...]
        yield [Block(span.entry.key, span.start, cut(span)) for span in spans]
        mapped.drop_pages(sum(span.nbytes for span in spans))


def capture(
    run: Run, engine: str, step: int, keep: Callable[[str], bool] | None = None
) -> tuple[Header, Iterator[list[Block]]]:
    """The state, or the tensors for whose key `keep` is true. Read the stream before the run goes on."""
    own = [entry for entry in entries(run) if keep is None or keep(state.split_replica(entry.key)[1])]
    return _captured(run, engine, step, own, own)


def capture_apart(
    run: Run, engine: str, step: int, stays: Callable[[str], bool]
) -> tuple[Header, list[Entry], Iterator[list[Block]]]:
    """As `capture`, but the tensors for whose key `stays` is true are only listed, and are not in the stream."""
    header, stream = _captured(run, engine, step, entries(run), [each for each in entries(run) if not stays(each.key)])
    return header, [entry for entry in entries(run) if stays(entry.key)], stream


def _captured(
    run: Run, engine: str, step: int, own: list[Entry], streamed: Sequence[Entry]
) -> tuple[Header, Iterator[list[Block]]]:
    marks = {rank: mark for host in run.team.everywhere(Engine.metadata) for rank, mark in host.items()}
    # A replica that never had data has only its initial statistics.
    counted = [rank for rank, mark in marks.items() if mark["has_trained"]] or list(marks)
    step_info, by_rank = run.description.step, [marks[rank] for rank in sorted(marks)]
    tables = [entry.key for entry in own if state.position_of(entry.key) in step_info.sharded]
    header = Header(engine, step, own + state.shared_entries(own), by_rank, assets=run.assets, tables=tables)
    unmixed = {step_info.variables[at].key for at in step_info.row_states}
    return header, state.with_shared(read(run, streamed), counted, unmixed)


def keys_to_load(run: Run, header: Header) -> set[str]:
    """Raises if the state does not fit the run."""
    _check_assets(run, header)
    same_replicas = len(header.replicas) == sum(map(len, run.team.ranks))
    keys = state.keys_to_restore(header.entries, _shaped_as_saved(run, header), same_replicas)
    if run.is_global and not same_replicas:
        # What is no part of the model, such as metrics, is whole on rank 0, which gives it to the others.
        keys |= {
            key
            for key in state.keys_to_restore(header.entries, _shaped_as_saved(run, header), True)
            if key.startswith("replica/0/step/")
        }
    return keys


def _shaped_as_saved(run: Run, header: Header) -> list[Entry]:
    """The run's entries. A variable of open shape can take any."""
    saved, is_open = {entry.key: entry.shape for entry in header.entries}, run.description.step.open_shapes
    shape_of = lambda entry: saved.get(entry.key, saved.get(state.split_replica(entry.key)[1], entry.shape))
    return [e._replace(shape=shape_of(e)) if state.split_replica(e.key)[1] in is_open else e for e in entries(run)]


def weight_keys(run: Run, header: Header) -> set[str]:
    """As `keys_to_load`, for the model's variables alone."""
    _check_assets(run, header)
    own = [entry for entry in _shaped_as_saved(run, header) if state.split_replica(entry.key)[1].startswith("model/")]
    return state.keys_to_restore([entry for entry in header.entries if entry.key.startswith("model/")], own, False)


def _check_assets(run: Run, header: Header) -> None:
    saved, wanted = ([asset.kind for asset in assets] for assets in (header.assets, run.assets))
    if saved and saved != wanted:
        names = [", ".join(asset.name for asset in assets) or "none" for assets in (header.assets, run.assets)]
        raise CheckpointError(f"it has the vocabularies and tables {names[0]}, but this model has {names[1]}.")


def load(run: Run, source: SavedState, known: Mapping[int, Mapping[int, Known]] | None = None) -> None:
    """`known` is as for `Engine.resume`."""
    keys = keys_to_load(run, source.header)
    own = [known and {rank: known[rank] for rank in ranks if rank in known} for ranks in run.team.ranks]
    run.team.gather([run.team.submit(at, Engine.resume, source.header.replicas, rows) for at, rows in enumerate(own)])
    source.load_into(run, keys)
