"""Which rows of an owner's tables have changed since the last snapshot."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from autodist_ray.checkpoint.state import Piece, Span
from autodist_ray.runtime.state.bindings import Binding
from autodist_ray.strategy.plan import Shard


class Changes:
    """`followed` are of tables, and their state, in which a step changes only rows that have a gradient.

    It costs nothing until the first `take`.
    """

    def __init__(self, followed: Iterable[Binding] = ()) -> None:
        self._by_key: dict[str, list[tuple[Binding, Shard]]] = {}
        for binding in followed:
            assert binding.shard is not None
            self._by_key.setdefault(binding.entry.key, []).append((binding, binding.shard))
        self._is_changed: dict[Shard, np.ndarray] = {}
        self._taken: dict[Shard, np.ndarray] = {}
        self._untracked = set(self._by_key)

    def mark(self, shard: Shard, rows: np.ndarray) -> None:
        if shard in self._is_changed:
            self._is_changed[shard][rows] = True

    def lose_track_of(self, keys: Iterable[str]) -> None:
        self._untracked.update(keys)

    def take(self) -> dict[str, int | None]:
        untracked, self._untracked = self._untracked, set()
        self._taken = {shard: np.flatnonzero(marks) for shard, marks in self._is_changed.items()}
        self._is_changed = {
            shard: np.zeros(shard.shape[0], bool) for each in self._by_key.values() for _, shard in each
        }
        return {
            key: None if key in untracked else sum(len(self._taken[shard]) for _, shard in each)
            for key, each in self._by_key.items()
        }

    def read(self, span: Span) -> Piece:
        """Of the rows that the last `take` counted."""
        before, ids, values = 0, [], []
        for binding, shard in self._by_key[span.entry.key]:
            rows = self._taken[shard][max(span.start - before, 0) : max(span.stop - before, 0)]
            before += len(self._taken[shard])
            ids.append(shard.variable_rows(rows))
            values.append(binding.rows(rows))
        return Piece(span.entry.key, 0, np.concatenate(values), 0, np.concatenate(ids))
