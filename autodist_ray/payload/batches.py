"""Batches that the driver chooses, and sends with each chunk of steps. Each replica gets a share of the rows."""

from __future__ import annotations

import abc
import dataclasses
import functools
import zlib
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Optional, Sequence, Tuple

import keras
import numpy as np
import numpy.typing as npt
import ray
import tensorflow as tf

from autodist_ray.comm import schedule
from autodist_ray.comm.means import aligned_empty
from autodist_ray.compat.keras_loops import weights_of_classes
from autodist_ray.compat.tf_internals import eager_tensor
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.compiler.partition.split import Part, Role, Split
from autodist_ray.data.batch import first_rows, parts_of, types_of
from autodist_ray.model.arrays import COPY_BYTES, adopt, static_bytes, view

Fetch = Callable[[ray.ObjectRef], Any]
Weights = Optional[Tuple[float, ...]]
"""Each rank's fraction of the rows. None stands for equal ones."""
_MOST_CHECKSUMS = 1000
_checksums: dict[bytes, int] = {}
"""Of the arrays in the object store, by the id of their reference."""


class SentBatch(abc.ABC):
    rows: int
    nbytes = 0
    """What it keeps in the driver's memory or the object store until it has been used."""
    is_divisible = True
    """False if its tensors differ in length, as a graph's nodes and edges do."""
    is_described = False
    """Whether it only says where its rows are. Every host is then sent all of it, and cuts it for itself."""
    is_made_whole = False
    """Whether its rows cannot be loaded apart. One replica then loads it, and deals it to the others."""

    @abc.abstractmethod
    def cut(self, rows: slice) -> SentBatch:
        """Those rows alone."""

    @abc.abstractmethod
    def load(self, fetch: Fetch | None = None) -> Nest:
        """What Keras would hand to the step."""

    @property
    @abc.abstractmethod
    def outline(self) -> Hashable:
        """Equal for batches of the same types, and quicker to find than those."""

    def types(self) -> Types:
        """Of the step's arguments. A size that only loading would tell may be left open."""
        return types_of((self.load(),))

    def on_driver(self) -> SentBatch:
        """The same batch, with nothing left to do that might go otherwise than `types` says."""
        return self

    def columns(self) -> Sequence[np.ndarray] | None:
        """Its arrays, if they are all that travels and each has an entry for each row."""
        return None

    def with_columns(self, columns: Sequence[np.ndarray]) -> SentBatch:
        """A replica's part of a batch like this one, which has `columns`."""
        return TensorBatch(tuple(columns))

    def checksum(self) -> int:
        """Equal for the same batch in another run of the script."""
        return checksum(each for each in tf.nest.flatten(self.load(), expand_composites=True) if each is not None)

    def load_s(self) -> float:
        """The processor's time for loading it, where that is more than a copy."""
        return 0.0

    def share(self, rank: int, size: int) -> SentBatch | None:
        """A replica's rows as a batch of their own. None if it gets no row, which is never so for rank 0."""
        if size == 1 or not self.is_divisible:
            return None if rank else self
        span = _span(self.rows, rank, size)
        return self.cut(span) if span.stop > span.start else None

    def split(self, size: int, tensors: int, weights: Weights = None) -> Split:
        """How the replicas hold it as one joined batch. One row is given to all."""
        return split_of((Part(Role.ROWS),) * tensors, (self.rows,), size, weights)

    def part(self, rank: int, split: Split) -> SentBatch:
        """A replica's tensors under that split. They may have no rows."""
        return self.cut(held_by(split.lengths[0], rank)) if split.lengths else self


def checksum(tensors: Iterable[npt.ArrayLike], start: int = 0) -> int:
    for array in map(np.asarray, tensors):
        is_text = array.dtype.kind in "OSU"
        lengths = list(map(len, array.flat)) if is_text else []
        start = zlib.crc32(repr((array.shape, "text" if is_text else array.dtype.name, lengths)).encode(), start)
        start = zlib.crc32(b"".join(array.flat) if is_text else np.ravel(array).view(np.uint8).data, start)
    return start


def _span(length: int, rank: int, size: int) -> slice:
    return schedule.segment(length, rank, size) if length >= size else slice(min(rank, length), min(rank + 1, length))


def held_by(lengths: Sequence[int], rank: int) -> slice:
    start = sum(lengths[:rank])
    return slice(start, start + lengths[rank])


def _lengths(total: int, size: int, weights: Weights) -> tuple[int, ...]:
    if weights and total >= size:
        return tuple(schedule.lengths_of(total, weights))
    return tuple(span.stop - span.start for span in (_span(total, rank, size) for rank in range(size)))


@functools.lru_cache(maxsize=1024)
def split_of(parts: tuple[Part, ...], totals: tuple[int, ...], size: int, weights: Weights) -> Split:
    """Each group is cut, unless it is shorter than two."""
    numbers = {group: number for number, group in enumerate(at for at, total in enumerate(totals) if total > 1)}
    is_cut = lambda part: part.group in numbers and part.role not in (Role.WHOLE, Role.INNER_SPLITS)
    parts = tuple(Part(part.role, numbers[part.group]) if is_cut(part) else Part(Role.WHOLE) for part in parts)
    return Split(parts, tuple(_lengths(totals[group], size, weights) for group in numbers))


class ArrayRows(SentBatch):
    """Rows of arrays that are in the object store, and so held once a host."""

    is_described = True

    def __init__(self, arrays: ray.ObjectRef, numbers: np.ndarray) -> None:
        self._arrays, self._numbers, self.rows, self.nbytes = arrays, numbers, len(numbers), numbers.nbytes

    def cut(self, rows: slice) -> SentBatch:
        return ArrayRows(self._arrays, self._numbers[rows])

    @property
    def outline(self) -> Hashable:
        return self._arrays.binary(), self.rows

    def checksum(self) -> int:
        """Of all the arrays, which are read once, and of the rows' numbers."""
        key = self._arrays.binary()
        if key not in _checksums:
            if len(_checksums) > _MOST_CHECKSUMS:
                _checksums.clear()
            _checksums[key] = checksum(each for each in tf.nest.flatten(ray.get(self._arrays)) if each is not None)
        return checksum([self._numbers], _checksums[key])

    def load(self, fetch: Fetch | None = None) -> Nest:
        return _mapped(lambda array: eager_tensor(array[self._numbers]), (fetch or ray.get)(self._arrays))


class TensorBatch(SentBatch):
    """Tensors that travel themselves."""

    def __init__(self, data: Nest) -> None:
        self._data = _mapped(_for_travel, data)
        leaves = [leaf for leaf in self._leaves() if len(leaf.shape)]
        lengths = [len(leaf) if isinstance(leaf, np.ndarray) else first_rows(leaf) for leaf in leaves]
        self.rows, self.is_divisible = (lengths or [1])[0], len(set(lengths)) == 1
        self.nbytes = sum(bytes_of(np.asarray(part)) for part in _components(leaves))

    def cut(self, rows: slice) -> SentBatch:
        def of(leaf: tf.Tensor) -> Nest:
            if isinstance(leaf, tf.SparseTensor):
                rest = leaf.shape[1:]
                return tf.sparse.slice(leaf, [rows.start, *[0] * len(rest)], [rows.stop - rows.start, *rest])
            return leaf[rows] if len(leaf.shape) else leaf

        return TensorBatch(_mapped(of, self._data))

    @property
    def outline(self) -> Hashable:
        of = lambda leaf: (leaf.dtype, leaf.shape) if isinstance(leaf, np.ndarray) else tf.type_spec_from_value(leaf)
        return repr(_mapped(of, self._data))

    def split(self, size: int, tensors: int, weights: Weights = None) -> Split:
        if self.columns() is not None:
            return super().split(size, tensors, weights)
        types = types_of((self.load(),))
        rows = list(dict.fromkeys(spec.shape[0] for spec in tf.nest.flatten(types) if spec and spec.shape.rank))
        parts = parts_of(types, rows.index, len(rows))
        entries = {part.group: len(x) for part, x in zip(parts, self.flat()) if part.group >= len(rows)}
        return split_of(parts, (*rows, *entries.values()), size, weights)

    def part(self, rank: int, split: Split) -> SentBatch:
        def of(values: np.ndarray, part: Part) -> np.ndarray:
            return values[held_by(split.lengths[part.group], rank)] if part.role is Role.ROWS else values

        return TensorBatch(tuple(map(of, self.flat(), split.parts)))

    def columns(self) -> Sequence[np.ndarray] | None:
        leaves = self._leaves()
        return leaves if self.is_divisible and all(isinstance(x, np.ndarray) and x.ndim for x in leaves) else None

    def _leaves(self) -> list[np.ndarray | tf.RaggedTensor | tf.SparseTensor]:
        if type(self._data) is tuple and _are_arrays(self._data):
            return list(self._data)
        return [leaf for leaf in tf.nest.flatten(self._data) if leaf is not None]

    def flat(self) -> list[np.ndarray]:
        return [np.asarray(_for_travel(each)) for each in _components(self._leaves())]

    def checksum(self) -> int:
        return checksum(self.flat())

    def load(self, fetch: Fetch | None = None) -> Nest:
        return _mapped(lambda leaf: own_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, self._data)


def own_tensor(array: np.ndarray) -> tf.Tensor:
    """One copy: TensorFlow would keep an aligned array, and the object store's memory is not ours."""
    if array.nbytes <= COPY_BYTES or array.dtype.kind not in "fiu":
        return eager_tensor(array.copy())
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return adopt(copy)


def bytes_of(array: np.ndarray) -> int:
    """With the text that an array of strings refers to."""
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)


def _are_arrays(items: Sequence[Nest]) -> bool:
    return all(type(item) is np.ndarray for item in items)


def _components(leaves: list[Nest]) -> list[Nest]:
    return leaves if _are_arrays(leaves) else tf.nest.flatten(leaves, expand_composites=True)


def _for_travel(leaf: tf.Tensor) -> Nest:
    if isinstance(leaf, np.ndarray):
        return leaf
    if isinstance(leaf, tf.experimental.Optional):
        return None
    if not isinstance(leaf, tf.Tensor):
        return leaf
    if leaf.dtype == tf.string:
        return np.asarray(leaf.numpy(), object)
    return view(leaf) if static_bytes(leaf) > COPY_BYTES else np.asarray(leaf.numpy())


class Columns(NamedTuple):
    """Which columns of a Ray dataset are what: each a name, a nest of names, or None."""

    x: Nest
    y: Nest
    sample_weight: Nest
    class_weight: Mapping[int, float] | None
    floats: str
    """The driver's float type."""
    token: str
    """Tells one dataset from another."""


class Slice(NamedTuple):
    block: ray.ObjectRef
    start: int
    stop: int


@dataclass
class BlockRows(SentBatch):
    """Rows of a Ray dataset, which the hosts fetch for themselves."""

    slices: Sequence[Slice]
    roles: Columns
    nbytes: int = 0
    is_empty: bool = False
    """Then its one row only shows the columns' shapes."""
    is_described = True

    def __post_init__(self) -> None:
        self.rows = 0 if self.is_empty else sum(each.stop - each.start for each in self.slices)

    @property
    def outline(self) -> Hashable:
        return self.roles.token, self.rows

    def cut(self, rows: slice) -> SentBatch:
        kept, before = [], 0
        for block, start, stop in self.slices:
            low, high = max(start, start + rows.start - before), min(stop, start + rows.stop - before)
            if high > low:
                kept.append(Slice(block, low, high))
            before += stop - start
        first = self.slices[0]._replace(stop=self.slices[0].start + 1)
        return dataclasses.replace(self, slices=kept or [first], is_empty=not kept)

    def load(self, fetch: Fetch | None = None) -> Nest:
        from ray.data.block import BlockAccessor

        cuts = [
            BlockAccessor.for_block((fetch or ray.get)(block)).slice(start, stop, False)
            for block, start, stop in self.slices
        ]
        tables = [BlockAccessor.for_block(cut).to_numpy() for cut in cuts]

        def column(name: str) -> tf.Tensor:
            values = np.concatenate([table[name] for table in tables])
            values = np.stack(list(values)) if isinstance(values[0], np.ndarray) and values.ndim == 1 else values
            return tf.constant(values.astype(self.roles.floats) if values.dtype.kind == "f" else values)

        x, y, weights = _mapped(column, self.roles[:3])
        if self.roles.class_weight:
            weights = tf.convert_to_tensor(weights_of_classes(y, self.roles.class_weight))
        batch = keras.utils.pack_x_y_sample_weight(x, y, weights)
        return _mapped(lambda tensor: tensor[:0], batch) if self.is_empty else batch


def _mapped(function: Callable[[Any], object], structure: Nest) -> Any:
    if type(structure) is tuple:  # The usual case, and `tf.nest` takes longer than a small step.
        return tuple([_mapped(function, item) for item in structure])
    if isinstance(structure, (np.ndarray, tf.Tensor)):
        return function(structure)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)
