"""A run's state as named tensors, cut into blocks of bounded size. The same under every strategy."""

from __future__ import annotations

import math
import re
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from autodist_ray.errors import CheckpointError

BATCH_BYTES = 16 << 20


class Entry(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: str
    name: str = ""
    """For people; tensors are matched by key."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


class Span(NamedTuple):
    """Rows [start, stop) of a tensor. A scalar counts as one row."""

    entry: Entry
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.stop - self.start, *self.entry.shape[1:]) if self.entry.shape else ()

    @property
    def nbytes(self) -> int:
        return self.entry._replace(shape=self.shape).nbytes


class Block(NamedTuple):
    key: str
    start: int
    values: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + (len(self.values) if self.values.ndim else 1)


class Piece(NamedTuple):
    """What one host holds of a span: `values` belong at `indices` along `axis`, or fill it if None."""

    key: str
    start: int
    values: np.ndarray
    axis: int = 0
    indices: np.ndarray | None = None


class Holding(NamedTuple):
    """What a host holds of a tensor lies within rows [start, stop)."""

    start: int
    stop: int
    is_source: bool


def numpy_dtype(name: str) -> np.dtype:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))


def is_float(dtype: str) -> bool:
    return "float" in dtype


def replica_key(rank: int, key: str) -> str:
    return f"replica/{rank}/{key}"


def split_replica(key: str) -> tuple[int | None, str]:
    match = re.fullmatch(r"replica/(\d+)/(.+)", key)
    return (int(match[1]), match[2]) if match else (None, key)


def position_of(key: str) -> int | None:
    """Of the model's variable that a tensor is, or is an optimizer's state for."""
    match = re.fullmatch(r"(?:model|optimizer/\d+/slot/\d+)/(\d+)", key)
    return int(match[1]) if match else None


def batches(
    entries: Iterable[Entry], limit: int = BATCH_BYTES, cuts: Callable[[str], Collection[int]] = lambda key: ()
) -> Iterator[list[Span]]:
    """Cover the tensors with batches of at most `limit` bytes, or of one row if a row is larger.

    From a quarter of that size, a tensor also begins a new batch at each row that `cuts` gives for its key.
    """
    batch: list[Span] = []
    size = 0
    for entry in entries:
        rows = entry.shape[0] if entry.shape else 1
        row_bytes = entry.nbytes // rows if rows else 0
        step = max(limit // row_bytes, 1) if row_bytes else max(rows, 1)
        given = set(cuts(entry.key) if 4 * entry.nbytes >= limit else ())
        edges = sorted({0, max(rows, 1), *given})
        starts = [start for low, high in zip(edges, edges[1:]) for start in range(low, high, step)]
        for start, stop in zip(starts, [*starts[1:], rows]):
            span = Span(entry, start, stop)
            nbytes = (span.stop - start) * row_bytes
            if batch and (size + nbytes > limit or (len(given) > 1 and start in given)):
                yield batch
                batch, size = [], 0
            batch.append(span)
            size += nbytes
    if batch:
        yield batch


def assemble(spans: Sequence[Span], pieces: Iterable[Piece]) -> list[Block]:
    """Put what the hosts hold together."""
    wanted = {(span.entry.key, span.start): span for span in spans}
    values: dict[tuple[str, int], np.ndarray] = {}
    for piece in pieces:
        at = piece.key, piece.start
        if piece.indices is None:
            values[at] = piece.values
            continue
        if at not in values:
            values[at] = np.empty(wanted[at].shape, piece.values.dtype)
        values[at][(slice(None),) * piece.axis + (piece.indices,)] = piece.values
    return [Block(key, start, values[key, start]) for key, start in wanted]


def shared_entries(entries: Iterable[Entry]) -> list[Entry]:
    """The model's variables that each replica has its own value of, as they are saved for all."""
    found = []
    for entry in entries:
        rank, key = split_replica(entry.key)
        if rank == 0 and key.startswith("model/"):
            found.append(entry._replace(key=key))
    return found


def with_shared(
    stream: Iterable[list[Block]], ranks: Sequence[int], unmixed: Collection[str] = ()
) -> Iterator[list[Block]]:
    """Add the blocks of `shared_entries`: floats averaged over `ranks`; the rest, and `unmixed`, as rank 0 has them."""
    terms: dict[tuple[str, int], list[np.ndarray]] = {}
    for batch in stream:
        for block in batch:
            rank, key = split_replica(block.key)
            counted = rank in ranks if is_float(block.values.dtype.name) and key not in unmixed else rank == 0
            if counted and key.startswith("model/"):
                terms.setdefault((key, block.start), []).append(block.values)
        yield batch
    if terms:
        yield [Block(key, start, mean_of(values)) for (key, start), values in terms.items()]


def mean_of(values: Sequence[np.ndarray]) -> np.ndarray:
    if len(values) == 1:
        return values[0]
    return np.asarray(np.mean(np.array(values, np.float64), axis=0)).astype(values[0].dtype)


def keys_to_restore(saved: Sequence[Entry], wanted: Sequence[Entry], same_replicas: bool) -> set[str]:
    """Check that a saved state fits a run, and choose the tensors to load."""
    have = {entry.key: entry for entry in saved}
    need = {entry.key: entry for entry in (*wanted, *shared_entries(wanted))}
    common = [key for key in {**need, **have} if split_replica(key)[0] is None]
    problems = [problem for key in common for problem in _mismatch(have.get(key), need.get(key))]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError(f"it does not match this model and optimizer: {'; '.join(problems[:5])}{more}.")
    own = {k for k in need if k in have and k not in common and not _mismatch(have[k], need[k])}
    if not same_replicas:
        return set(common)
    return (set(common) - {split_replica(key)[1] for key in own}) | own


def _mismatch(saved: Entry | None, wanted: Entry | None) -> list[str]:
    if saved is None:
        return [f"it lacks {wanted.name} ({wanted.key})"] if wanted else []
    if wanted is None:
        return [f"it has {saved.name} ({saved.key}), which this run does not"]
    if (saved.shape, saved.dtype) != (wanted.shape, wanted.dtype):
        return [
            f"{wanted.name} has shape {list(saved.shape)} and dtype {saved.dtype} there, "
            f"but {list(wanted.shape)} and {wanted.dtype} here"
        ]
    return []


def whole_tensors(stream: Iterable[list[Block]], entries: Mapping[str, Entry]) -> dict[str, np.ndarray]:
    """Join blocks into the tensors that `entries` lists."""
    tensors: dict[str, np.ndarray] = {}
    for block in (block for batch in stream for block in batch if block.key in entries):
        shape = entries[block.key].shape
        if block.values.shape == shape:
            tensors[block.key] = block.values
        else:
            if block.key not in tensors:
                tensors[block.key] = np.empty(shape, block.values.dtype)
            tensors[block.key][block.start : block.start + len(block.values)] = block.values
    return tensors
