"""The logs of a compiled model's steps."""

from __future__ import annotations

from typing import Mapping, Sequence

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.compiler.trace.outputs import Outputs
from autodist_ray.protocol.messages import Logs, Metadata
from autodist_ray.runtime.metrics import Result, flat_logs
from autodist_ray.runtime.steps.lowering import Lowering
from autodist_ray.runtime.steps.sums import Sums


class LateResult:
    """What a step returned. Where batches are joined, all replicas must first ask for it together."""

    def __init__(self, lowering: Lowering, tensors: Sequence[tf.Tensor]) -> None:
        self.outputs, self._lowering, self._given = lowering.whole.outputs, lowering, tensors
        self._tensors: Sequence[tf.Tensor] | None = None

    @property
    def tensors(self) -> Sequence[tf.Tensor]:
        # Not a `cached_property`, whose one lock would keep a host's other replicas out of the exchange.
        if self._tensors is None:
            types, flat = self._lowering.whole.output_types, list(self._lowering.finish(self._given) or ())
            self._tensors = flat if len(flat) == len(types) else tf.nest.pack_sequence_as(types, flat, True)
        return self._tensors


class KerasLogs:
    """By Keras's rule: the model's metrics if the step returns just their names, else its last logs.

    With no `model`, the driver has it and applies that rule itself.
    """

    def __init__(self, model: keras.Model | None, outputs: Outputs, sums: Sums) -> None:
        self.sums, self._model, self.outputs = sums, model, outputs
        self._last: Result | None = None
        self._values: Sequence[npt.ArrayLike] = ()

    def reset(self) -> None:
        if self._model:
            self._model.reset_metrics()
        self._last, self._values, self.sums.is_open = None, (), False

    def open(self, rank: int) -> None:
        self.sums.open(rank)

    def is_summed(self, variable: tf.Variable) -> bool:
        return self.sums.is_open and id(variable) in self.sums.ids

    def add(self, result: Result, rows: int) -> None:
        self._last = result

    def close(self, collectives: Collectives, has_failed: bool = False) -> None:
        """After a chunk. All replicas call it together."""
        last, self._last = self._last, None
        if last and not has_failed:
            self.outputs = last.outputs
            self._values = [each.numpy() if isinstance(each, tf.Tensor) else np.nan for each in last.tensors]
        self.sums.fold(collectives)

    def save(self) -> Metadata:
        return {
            "last_logs": [_numbers(each).tolist() for each in self._values],
            "has_whole_sums": not self.sums.is_open,
        }

    def load(self, saved: Metadata) -> None:
        if len(saved.get("last_logs", ())) == self.outputs.count:
            self._values = saved.get("last_logs", ())
        self.sums.is_open = not saved.get("has_whole_sums", False)

    def merged(self, collectives: Collectives) -> tuple[Logs, Logs]:
        """The logs as at the end of an epoch, and as at the end of a batch. Only rank 0 gets them."""
        if collectives.rank:
            return {}, {}
        of_metrics = self._model.get_metrics_result() if self._model else {}
        logs = self.outputs.with_values(self._values) if self._values else None
        logs = logs if isinstance(logs, Mapping) else of_metrics
        return flat_logs(logs if set(logs) != set(of_metrics) else of_metrics), flat_logs(logs)


def _numbers(values: npt.ArrayLike) -> np.ndarray:
    """JSON cannot hold text that is not Unicode, so that becomes NaN."""
    array = np.asarray(values)
    return np.array(np.nan) if array.dtype.kind in "OSUc" else array.astype(np.float64)
