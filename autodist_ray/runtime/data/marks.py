"""Hashes each row that a replica reads, so that recovery can find the same rows again."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat.tf_internals import EagerTensor
from autodist_ray.compiler.ir import Nest
from autodist_ray.model.arrays import view
from autodist_ray.protocol.position import Marks, merged

_MOST_WAITING, _WAITING_BYTES = 256, 4 << 20
_PRIME = np.uint64(1099511628211)
# NumPy hashes rows of up to this size. For a small batch, calling TensorFlow would take as long as the step.
_NARROW_BYTES = 256
# Of SplitMix64.
_GOLDEN, _MIXERS = np.uint64(0x9E3779B97F4A7C15), (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
_SHIFT = np.uint64(31)


def columns_of(element: Nest) -> list[tf.Tensor] | None:
    """Its tensors, if it can be taken apart by rows."""
    leaves = [leaf for leaf in tf.nest.flatten(element) if leaf is not None]
    is_dense = leaves and all(isinstance(leaf, tf.Tensor) and leaf.shape.rank for leaf in leaves)
    return leaves if is_dense and len({leaf.shape[0] for leaf in leaves}) == 1 else None


def hashes_of(element: Nest) -> np.ndarray:
    """One for each row. A batch that cannot be taken apart counts as one row."""
    if narrow := _narrow_columns(element):
        return _hashes_of_narrow(narrow)
    columns = columns_of(element)
    if columns is None:
        leaves = (leaf for leaf in tf.nest.flatten(element, expand_composites=True) if leaf is not None)
        columns = [tf.io.serialize_tensor(leaf)[None] for leaf in leaves]
    total = np.zeros(columns[0].shape[0] if columns else 0, np.uint64)
    for column in columns:
        if column.shape.num_elements():
            total = total * _PRIME ^ tf.fingerprint(column).numpy().view(np.uint64)[:, 0]
    return total


def _narrow_columns(element: Nest) -> list[np.ndarray] | None:
    """Each row's bytes, for a batch of numbers whose rows are all short."""
    leaves = [leaf for leaf in tf.nest.flatten(element) if leaf is not None]
    if not all(type(leaf) is EagerTensor and leaf.dtype is not tf.string for leaf in leaves):
        return None
    arrays = list(map(view, leaves))
    if not all(array.ndim and 0 < len(array) == len(arrays[0]) for array in arrays):
        return None
    if any(array.nbytes > _NARROW_BYTES * len(array) for array in arrays):
        return None
    return [array.reshape(len(array), -1).view(np.uint8) for array in arrays if array.size] or None


def _hashes_of_narrow(columns: Sequence[np.ndarray]) -> np.ndarray:
    padding = np.zeros((len(columns[0]), -sum(column.shape[1] for column in columns) % 8), np.uint8)
    words = np.concatenate([*columns, padding], axis=1).view(np.uint64)
    words += _GOLDEN * np.arange(1, words.shape[1] + 1, dtype=np.uint64)
    for mixer in _MIXERS:
        words ^= words >> _SHIFT
        words *= mixer
    return (words ^ words >> _SHIFT).sum(axis=1)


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
            narrow = _narrow_columns(waiting[-1][2])
            self._most = min(_WAITING_BYTES // sum(each.nbytes for each in narrow), _MOST_WAITING) if narrow else 1
        self._hashed_at = time.monotonic()
        return self._marks[before:]


def _hashed_together(elements: Sequence[Nest]) -> tuple[np.ndarray, np.ndarray]:
    """How many hashes each has, and all of those."""
    narrow = [columns for columns in map(_narrow_columns, elements) if columns]
    if len(narrow) == len(elements) and len({tuple(each.shape[1] for each in columns) for columns in narrow}) == 1:
        joined = list(map(np.concatenate, zip(*narrow)))
        return np.array([len(columns[0]) for columns in narrow]), _hashes_of_narrow(joined)
    each = list(map(hashes_of, elements))
    return np.array(list(map(len, each))), np.concatenate(each)
