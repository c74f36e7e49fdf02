"""Batches that the driver chooses, and sends with each stretch of steps. Each replica gets a share of the rows."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import keras
import numpy as np
import ray
import tensorflow as tf

from autodist_ray.comm import schedule
from autodist_ray.comm.collectives import Collectives
from autodist_ray.engine.builtin.compat.keras_loops import weights_of_classes
from autodist_ray.engine.builtin.data.sources import Batch, as_batch, first_rows

Fetch = Callable[[ray.ObjectRef], Any]


class SentBatch(abc.ABC):
    rows: int
    nbytes = 0
    """What it keeps in the driver's memory or the object store until it has been used."""
    is_divisible = True
    """False if its tensors differ in length, as a graph's nodes and edges do."""
    refers_to_store = True
    """Whether it holds object references, which only Ray itself may pickle."""

    @abc.abstractmethod
    def cut(self, rows: slice) -> SentBatch:
        """Those rows alone."""

    @abc.abstractmethod
    def load(self, fetch: Fetch = ray.get) -> object:
        """What Keras would hand to the step."""

    def share(self, rank: int, size: int) -> SentBatch | None:
        """None for a replica that gets no row. Rank 0 always gets one."""
        if size == 1 or not self.is_divisible:
            return None if rank else self
        span = schedule.segment(self.rows, rank, size) if self.rows >= size else slice(rank, min(rank + 1, self.rows))
        return self.cut(span) if span.stop > span.start else None


class Picked(SentBatch):
    """Rows of arrays that are in the object store, and so held once a host."""

    def __init__(self, arrays: ray.ObjectRef, numbers: np.ndarray) -> None:
        self._arrays, self._numbers, self.rows, self.nbytes = arrays, numbers, len(numbers), numbers.nbytes

    def cut(self, rows: slice) -> SentBatch:
        return Picked(self._arrays, self._numbers[rows])

    def load(self, fetch: Fetch = ray.get) -> object:
        return _mapped(lambda array: tf.constant(array[self._numbers]), fetch(self._arrays))


class Given(SentBatch):
    """Tensors that travel themselves."""

    refers_to_store = False

    def __init__(self, data: object) -> None:
        self._data = _mapped(_for_travel, data)
        leaves = [leaf for leaf in tf.nest.flatten(self._data) if leaf is not None and len(leaf.shape)]
        lengths = [len(leaf) if isinstance(leaf, np.ndarray) else first_rows(leaf) for leaf in leaves]
        self.rows, self.is_divisible = (lengths or [1])[0], len(set(lengths)) == 1
        self.nbytes = sum(np.asarray(part).nbytes for part in tf.nest.flatten(leaves, expand_composites=True))

    def cut(self, rows: slice) -> SentBatch:
        def of(leaf: Any) -> object:
            if isinstance(leaf, tf.SparseTensor):
                rest = leaf.shape[1:]
                return tf.sparse.slice(leaf, [rows.start, *[0] * len(rest)], [rows.stop - rows.start, *rest])
            return leaf[rows] if len(leaf.shape) else leaf

        return Given(_mapped(of, self._data))

    def load(self, fetch: Fetch = ray.get) -> object:
        # A copy: TensorFlow would keep an aligned array, and the object store's memory is not ours.
        return _mapped(lambda leaf: tf.constant(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf, self._data)


def _for_travel(leaf: Any) -> object:
    if isinstance(leaf, tf.experimental.Optional):
        return None
    return (
        np.asarray(leaf.numpy(), object if leaf.dtype == tf.string else None) if isinstance(leaf, tf.Tensor) else leaf
    )


class Columns(NamedTuple):
    """Which columns of a Ray dataset are what: each a name, a nest of names, or None."""

    x: object
    y: object
    sample_weight: object
    class_weight: Mapping[int, float] | None


class Slice(NamedTuple):
    block: ray.ObjectRef
    start: int
    stop: int


@dataclass
class OfBlocks(SentBatch):
    """Rows of a Ray dataset, which the hosts fetch for themselves."""

    slices: Sequence[Slice]
    columns: Columns
    nbytes: int = 0

    def __post_init__(self) -> None:
        self.rows = sum(each.stop - each.start for each in self.slices)

    def cut(self, rows: slice) -> SentBatch:
        kept, before = [], 0
        for block, start, stop in self.slices:
            low, high = max(start, start + rows.start - before), min(stop, start + rows.stop - before)
            if high > low:
                kept.append(Slice(block, low, high))
            before += stop - start
        return dataclasses.replace(self, slices=kept)

    def load(self, fetch: Fetch = ray.get) -> object:
        from ray.data.block import BlockAccessor

        cuts = [BlockAccessor.for_block(fetch(block)).slice(start, stop, False) for block, start, stop in self.slices]
        tables = [BlockAccessor.for_block(cut).to_numpy() for cut in cuts]

        def column(name: str) -> tf.Tensor:
            values = np.concatenate([table[name] for table in tables])
            values = np.stack(list(values)) if isinstance(values[0], np.ndarray) and values.ndim == 1 else values
            return tf.constant(values.astype(keras.config.floatx()) if values.dtype.kind == "f" else values)

        x, y, weights = _mapped(column, self.columns[:3])
        if self.columns.class_weight:
            weights = tf.convert_to_tensor(weights_of_classes(y, self.columns.class_weight))
        return keras.utils.pack_x_y_sample_weight(x, y, weights)


def _mapped(function: Callable[[Any], object], structure: object) -> Any:
    if type(structure) is tuple:  # The usual case, and `tf.nest` takes longer than a small step.
        return tuple([_mapped(function, item) for item in structure])
    if isinstance(structure, np.ndarray):
        return function(structure)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)


class Dealt:
    """A feed of one replica's shares in a stretch."""

    def __init__(self, shares: Sequence[SentBatch | None]) -> None:
        self._shares = list(reversed(shares))
        self._fetched: dict[ray.ObjectRef, object] = {}
        self._ahead: Batch | None = None

    def next(self, wrap_around: bool) -> Batch | None:
        if not self._shares:
            return None
        share, ahead, self._ahead = self._shares.pop(), self._ahead, None
        return ahead or self._load(share)

    def coming(self) -> Batch | None:
        with contextlib.suppress(Exception):  # `next` will raise it, in the step that it belongs to.
            self._ahead = self._load(self._shares[-1]) if self._shares else None
        return self._ahead

    def abandon(self) -> None:
        """No other replica reads from this one."""

    def rewind(self, collectives: Collectives) -> None:
        """The driver starts the passes."""

    def _load(self, share: SentBatch | None) -> Batch:
        return Batch((), [], 0) if share is None else as_batch((share.load(self._fetch),))

    def _fetch(self, ref: ray.ObjectRef) -> object:
        if ref not in self._fetched:
            self._fetched[ref] = ray.get(ref)
        return self._fetched[ref]
