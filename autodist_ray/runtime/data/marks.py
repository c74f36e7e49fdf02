"""Hashes each row that a replica reads, so that recovery can find the same rows again."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.ir import Nest
from autodist_ray.protocol.position import Marks, merged
from autodist_ray.runtime.data.batch import first_rows

_MOST_WAITING, _WAITING_BYTES = 256, 4 << 20
_PRIME = np.uint64(1099511628211)


def columns_of(element: Nest) -> list[tf.Tensor] | None:
    """Its tensors, if it can be taken apart by rows."""
    leaves = [leaf for leaf in tf.nest.flatten(element) if leaf is not None]
    is_dense = leaves and all(isinstance(leaf, tf.Tensor) and leaf.shape.rank for leaf in leaves)
    return leaves if is_dense and len({leaf.shape[0] for leaf in leaves}) == 1 else None


def hashes_of(element: Nest) -> np.ndarray:
    """One for each row. A batch that cannot be taken apart counts as one row."""
    columns = columns_of(element)
    if columns is None:
        leaves = (leaf for leaf in tf.nest.flatten(element, expand_composites=True) if leaf is not None)
        columns = [tf.io.serialize_tensor(leaf)[None] for leaf in leaves]
    total = np.zeros(columns[0].shape[0] if columns else 0, np.uint64)
    for column in columns:
        if column.shape.num_elements():
            total = total * _PRIME ^ tf.fingerprint(column).numpy().view(np.uint64)[:, 0]
    return total


class Marker:
    """Gives each hash to `backup` before the step on its row, or up to `delay_s` later. `take` is for any thread."""

    def __init__(self, backup: Callable[[Marks], None] = lambda marks: None, delay_s: float = 0.0) -> None:
        self._lock, self._backup, self._delay_s, self._hashed_at = threading.Lock(), backup, delay_s, 0.0
        self._waiting: list[tuple[int, int, Nest]] = []
        self._marks: list[Marks] = []
        self._taken: list[Marks] = []
        self._most = 1

    def note(self, passes: int, index: int, element: Nest) -> None:
        with self._lock:
            self._waiting.append((passes, index, element))
            if len(self._waiting) >= self._most or time.monotonic() - self._hashed_at >= self._delay_s:
                for marks in self._hash():
                    self._backup(marks)

    def take(self, again: bool = False) -> list[Marks]:
        """Those since the last call; `again`, those of the last call too, which may not have arrived."""
        with self._lock:
            self._hash()
            before, self._taken, self._marks = self._taken, merged(self._marks), []
            return before + self._taken if again else self._taken

    def _hash(self) -> list[Marks]:
        waiting, self._waiting, before = self._waiting, [], len(self._marks)
        in_a_row = lambda pair: (pair[1][0], pair[1][1] - pair[0])
        for _, run in itertools.groupby(enumerate(waiting), in_a_row):
            passes, indices, elements = zip(*(each for _, each in run))
            self._marks.append(Marks(passes[0], indices[0], *_hashed_together(elements)))
        if waiting and self._delay_s:
            columns = columns_of(waiting[-1][2])
            is_small = columns and all(column.dtype != tf.string for column in columns)
            nbytes = sum(column.shape.num_elements() * column.dtype.size for column in columns or ())
            self._most = min(_WAITING_BYTES // max(nbytes, 1), _MOST_WAITING) if is_small else 1
        self._hashed_at = time.monotonic()
        return self._marks[before:]


def _hashed_together(elements: Sequence[Nest]) -> tuple[np.ndarray, np.ndarray]:
    """How many hashes each has, and all of those."""
    if len(elements) > 1 and columns_of(elements[0]):
        try:
            joined = [tf.concat(own, 0) for own in zip(*map(tf.nest.flatten, elements)) if own[0] is not None]
        except (tf.errors.InvalidArgumentError, ValueError, TypeError):  # Their rows differ in shape.
            joined = []
        if columns_of(joined):
            return np.array(list(map(first_rows, elements))), hashes_of(joined)
    each = list(map(hashes_of, elements))
    return np.array(list(map(len, each))), np.concatenate(each)
