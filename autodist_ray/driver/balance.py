"""Decides each replica's share of a batch's rows, by how fast it has been. Pure."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from autodist_ray.comm.schedule import lengths_of
from autodist_ray.protocol.messages import Effort

# New shares mean tracing the step again, so they follow only a difference that is clear and that lasts.
_LEAST_S, _LEAST_CHUNKS = 1.5, 4
_LEAST_GAIN, _AGREEING = 0.08, 0.8
_KEPT_CHUNKS = 2000
# In a shorter step, the rows count for little beside the fixed costs.
_LEAST_STEP_S = 0.003


class Balance:
    """A replica at half the other's speed ends up with a third of the rows.

    balance.note(efforts)  # After each chunk.
    batch.split(size, tensors, balance.weights)
    """

    def __init__(self) -> None:
        self.weights: tuple[float, ...] | None = None
        """By rank. None stands for equal ones."""
        self.changes = 0
        self._chunks: list[Sequence[Effort]] = []
        self._chunks_s = 0.0
        self._change_s: float | None = None
        """What the first chunk with these weights took, which is mostly tracing."""
        self._on_trial: tuple[tuple[float, ...] | None, float] | None = None
        """The weights before these, and the seconds that a row took with them."""
        self._patience = 1

    def note(self, efforts: Sequence[Effort]) -> None:
        """`efforts` are by rank."""
        if self._change_s is None:
            self._change_s = _seconds(efforts)
        elif all(effort.rows >= effort.steps > 0 and effort.busy_s > 0 for effort in efforts):
            self._chunks.append(efforts)
            self._chunks_s += _seconds(efforts)
            is_long = self._chunks_s >= _LEAST_S * self._patience
            if len(self._chunks) >= _LEAST_CHUNKS and (is_long or len(self._chunks) >= _KEPT_CHUNKS):
                self._chunks_s = 0.0
                self._decide(self._change_s)

    def _decide(self, change_s: float) -> None:
        rows = np.array([[effort.rows for effort in chunk] for chunk in self._chunks])
        busy_s = np.array([[effort.busy_s for effort in chunk] for chunk in self._chunks])
        chunk_s = np.array(list(map(_seconds, self._chunks)))
        steps = np.array([chunk[0].steps for chunk in self._chunks])
        row_s, trial, self._on_trial = float(np.median(chunk_s / rows.sum(axis=1))), self._on_trial, None
        if trial and row_s > trial[1] * (1 + _LEAST_GAIN):
            # What held the step up was not the rows.
            self._patience *= 4
            self._change(trial[0])
            return
        speeds = np.median(rows / busy_s, axis=0)
        batch = round(float(np.median(rows.sum(axis=1) / steps)))
        planned = np.array(lengths_of(batch, tuple(speeds))) / batch * rows.sum(axis=1, keepdims=True)
        saved_s = busy_s.max(axis=1) - (busy_s * planned / rows).max(axis=1)
        is_clear = np.mean(saved_s > _LEAST_GAIN * chunk_s) >= _AGREEING
        if not is_clear or np.median(chunk_s / steps) < _LEAST_STEP_S:
            self._chunks = []
        elif saved_s.sum() > change_s / 2 or len(self._chunks) >= _KEPT_CHUNKS:
            self._on_trial = self.weights, row_s
            self._change(tuple((speeds / speeds.sum()).tolist()))

    def _change(self, weights: tuple[float, ...] | None) -> None:
        self.weights, self.changes, self._chunks, self._change_s = weights, self.changes + 1, [], None


def _seconds(efforts: Sequence[Effort]) -> float:
    return min(effort.seconds for effort in efforts)
