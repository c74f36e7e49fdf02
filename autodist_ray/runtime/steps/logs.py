"""Turns what the replicas' steps return, and their metrics, into the logs of one process."""

from __future__ import annotations

from typing import Mapping, Sequence, Union

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.compiler.trace.outputs import Outputs
from autodist_ray.model.values import flat_logs, get_value, set_value
from autodist_ray.protocol.messages import Logs, Metadata
from autodist_ray.runtime.steps.lowering import Result
from autodist_ray.runtime.steps.sums import Sums


class KerasLogs:
    """For a compiled model, by Keras's rule: its metrics if the step returns just their names, else its last logs.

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

    def value_of(self, variable: tf.Variable) -> np.ndarray:
        """Of a metric variable, over all replicas. Only after `merged`, on rank 0."""
        return np.asarray(get_value(variable).numpy())

    def merged(self, collectives: Collectives) -> tuple[Logs, Logs]:
        """The logs as at the end of an epoch, and as at the end of a batch. Only rank 0 gets them."""
        if collectives.rank:
            return {}, {}
        of_metrics = self._model.get_metrics_result() if self._model else {}
        logs = self.outputs.with_values(self._values) if self._values else None
        logs = logs if isinstance(logs, Mapping) else of_metrics
        return flat_logs(logs if set(logs) != set(of_metrics) else of_metrics), flat_logs(logs)


class OwnLogs:
    """For a step of the user's own: its numbers are averaged by rows, and Keras metrics come from their merged state.

    Each replica keeps its own state from chunk to chunk. The methods are as those of `KerasLogs`.
    """

    def __init__(self, metrics: Mapping[str, keras.Metric], outputs: Outputs, sums: Sums) -> None:
        self.sums, self._metrics, self._names = sums, metrics, list(outputs.scalars)
        self._totals = np.zeros(len(self._names) + 1)
        """Each number times its batch's rows, then the rows."""
        self._merged: dict[int, np.ndarray] = {}

    def reset(self) -> None:
        self._totals[:] = 0
        for metric in self._metrics.values():
            metric.reset_state()

    def open(self, rank: int) -> None:
        pass

    def is_summed(self, variable: tf.Variable) -> bool:
        return id(variable) in self.sums.ids

    def add(self, result: Result, rows: int) -> None:
        for index, name in enumerate(self._names):
            self._totals[index] += float(result.tensors[result.outputs.scalars[name]].numpy()) * rows
        self._totals[-1] += rows

    def close(self, collectives: Collectives, has_failed: bool = False) -> None:
        pass

    def save(self) -> Metadata:
        return {"sums": self._totals.tolist()}

    def load(self, saved: Metadata) -> None:
        if len(saved.get("sums", ())) == len(self._totals):
            self._totals[:] = saved["sums"]

    def value_of(self, variable: tf.Variable) -> np.ndarray:
        return self._merged[id(variable)] if id(variable) in self._merged else np.asarray(get_value(variable).numpy())

    def merged(self, collectives: Collectives) -> tuple[Logs, Logs]:
        """All replicas call it together."""
        sent = collectives.all_gather([self._totals.copy(), *self.sums.terms()]).wait()
        if collectives.rank:
            return {}, {}
        *totals, rows = np.sum([arrays[0] for arrays in sent], axis=0)
        logs: Logs = {name: float(total / rows) for name, total in zip(self._names, totals) if rows}
        variables = self.sums.variables
        own = list(map(get_value, variables))
        self._merged = dict(zip(map(id, variables), self.sums.merged([arrays[1:] for arrays in sent])))
        try:
            for variable in variables:
                set_value(variable, self._merged[id(variable)])
            for name, metric in self._metrics.items():
                result = metric.result()
                logs.update(flat_logs(result if isinstance(result, dict) else {name: result}))
        finally:
            for variable, value in zip(variables, own):
                set_value(variable, value)
        return logs, logs


StepLogs = Union[KerasLogs, OwnLogs]


def _numbers(values: npt.ArrayLike) -> np.ndarray:
    """JSON cannot hold text that is not Unicode, so that becomes NaN."""
    array = np.asarray(values)
    return np.array(np.nan) if array.dtype.kind in "OSUc" else array.astype(np.float64)
