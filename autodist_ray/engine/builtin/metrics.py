"""Turns the replicas' metrics, and what their steps return, into the logs of one process."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.engine.builtin.compat.keras_internals import raw
from autodist_ray.engine.builtin.trace.graph_scan import Update
from autodist_ray.engine.builtin.trace.outputs import Outputs
from autodist_ray.engine.protocol import Logs, Metadata

Merge = Callable[..., np.ndarray]
MERGES: Mapping[Update, Merge] = {Update.ADD: np.sum, Update.MAX: np.max, Update.MIN: np.min}


@contextlib.contextmanager
def preserved(variables: Sequence[tf.Variable]) -> Iterator[Mapping[int, np.ndarray]]:
    """Undo whatever happens to these variables. Gives their values by `id`."""
    before = [variable.numpy() for variable in variables]
    try:
        yield dict(zip(map(id, variables), before))
    finally:
        for variable, value in zip(variables, before):
            variable.assign(value, read_value=False)


class Metrics:
    """For a step of the user's own: its numbers are averaged by rows, and Keras metrics come from their merged state.

    `merges` has, by `id`, how each variable that the step writes is merged over replicas.
    """

    def __init__(self, names: Sequence[str], metrics: Mapping[str, keras.Metric], merges: Mapping[int, Merge]) -> None:
        self._names, self._metrics, self._merges = list(names), metrics, merges
        self._sums = np.zeros(len(names) + 1)
        """Each number times its batch's rows, then the rows."""
        self.merged_values: dict[int, np.ndarray] = {}
        """By `id`, the variables as they were last merged."""

    def reset(self) -> None:
        self._sums[:] = 0
        for metric in self._metrics.values():
            metric.reset_state()

    def add(self, outputs: Outputs, tensors: Sequence[tf.Tensor], rows: int) -> None:
        for index, name in enumerate(self._names):
            self._sums[index] += float(tensors[outputs.scalars[name]].numpy()) * rows
        self._sums[-1] += rows

    def is_summed(self, variable: tf.Variable) -> bool:
        return self._merges.get(id(variable)) is np.sum

    def add_idle_step(self) -> None:
        """The others took a step for which this replica had no rows."""

    def save(self) -> Metadata:
        return {"sums": self._sums.tolist()}

    def load(self, saved: Metadata) -> None:
        if len(saved.get("sums", ())) == len(self._sums):
            self._sums[:] = saved["sums"]

    def merged(self, collectives: Collectives) -> tuple[Logs, Logs]:
        """The logs so far, as at the end of an epoch and as at the end of a batch. All replicas call it together.

        Only rank 0 gets them.
        """
        own = [_get(variable) for variable in self._variables]
        sent = collectives.all_gather([*(np.array(x.numpy(), np.float64) for x in own), *self._own_numbers()]).wait()
        if collectives.rank:
            return {}, {}
        try:
            for variable, terms in zip(self._variables, zip(*sent)):
                merged = np.asarray(self._merges[id(variable)](terms, axis=0)).astype(variable.dtype.as_numpy_dtype)
                self.merged_values[id(variable)] = merged
                _set(variable, merged)
            return self._logs([arrays[len(own) :] for arrays in sent])
        finally:
            for variable, value in zip(self._variables, own):
                _set(variable, value)

    @functools.cached_property
    def _variables(self) -> list[tf.Variable]:
        every = {id(raw(variable)): raw(variable) for metric in self._metrics.values() for variable in metric.variables}
        return [variable for key, variable in every.items() if key in self._merges]

    def _own_numbers(self) -> list[np.ndarray]:
        return [self._sums.copy()]

    def _logs(self, sent: Sequence[Sequence[np.ndarray]]) -> tuple[Logs, Logs]:
        """From each replica's `_own_numbers`, while the metrics hold their merged state."""
        sums = np.sum([arrays[0] for arrays in sent], axis=0)
        logs: Logs = {name: float(total / sums[-1]) for name, total in zip(self._names, sums) if sums[-1]}
        for name, metric in self._metrics.items():
            result = metric.result()
            logs.update(_plain(result if isinstance(result, dict) else {name: result}))
        return logs, logs


class KerasLogs(Metrics):
    """For a compiled model, by Keras's rule: its metrics if the step returns just their names, else its last logs.

    `results` has the step's outputs that are a metric's result, and `by_row` those that have a value for each row.
    """

    def __init__(
        self,
        model: keras.Model,
        outputs: Outputs,
        metrics: Mapping[str, keras.Metric],
        merges: Mapping[int, Merge],
        results: Mapping[int, tuple[keras.Metric, int]],
        by_row: Sequence[bool],
    ) -> None:
        super().__init__((), metrics, merges)
        self._model, self._outputs, self._results, self._by_row = model, outputs, results, by_row
        self._last: Sequence[tf.Tensor] = ()
        self._rows = 0

    def reset(self) -> None:
        self._model.reset_metrics()
        self._last, self._rows = (), 0

    def add(self, outputs: Outputs, tensors: Sequence[tf.Tensor], rows: int) -> None:
        self._last, self._rows = tensors, rows

    def add_idle_step(self) -> None:
        self._last, self._rows = (), 0

    def save(self) -> Metadata:
        return {"last_rows": self._rows, "last_logs": [_numbers(tensor).tolist() for tensor in self._last]}

    def load(self, saved: Metadata) -> None:
        if len(saved.get("last_logs", ())) == len(self._by_row):
            self._last, self._rows = saved.get("last_logs", ()), saved.get("last_rows", 0)

    def _own_numbers(self) -> list[np.ndarray]:
        return [np.array(float(self._rows)), *map(_numbers, self._last)]

    def _logs(self, sent: Sequence[Sequence[np.ndarray]]) -> tuple[Logs, Logs]:
        counted, of_metrics = [arrays for arrays in sent if arrays[0]], self._model.get_metrics_result()
        if not counted:
            return _plain(of_metrics), _plain(of_metrics)
        rows, *terms = zip(*counted)
        logs = self._outputs.with_values([self._last_value(at, each, rows) for at, each in enumerate(terms)])
        logs = logs if isinstance(logs, Mapping) else of_metrics
        return _plain(logs if set(logs) != set(of_metrics) else of_metrics), _plain(logs)

    def _last_value(self, index: int, terms: Sequence[np.ndarray], rows: Sequence[np.ndarray]) -> object:
        if index in self._results:
            metric, which = self._results[index]
            return tf.nest.flatten(metric.result())[which]
        return np.concatenate(terms) if self._by_row[index] else np.average(terms, axis=0, weights=rows)


def _get(variable: tf.Variable) -> tf.Tensor:
    """With a batch hook, metrics are merged at every step, and a variable's methods take four times as long."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _set(variable: tf.Variable, value: tf.Tensor | np.ndarray) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _numbers(tensor: tf.Tensor) -> np.ndarray:
    """Text and ragged values cannot be merged, and become NaN."""
    values = np.asarray(np.nan if isinstance(tensor, (tf.RaggedTensor, tf.SparseTensor)) else tensor)
    return np.array(np.nan) if values.dtype.kind in "OSU" else values.astype(np.float64)


def _plain(logs: Mapping[str, object]) -> Logs:
    """Flat, as Keras hands them to callbacks."""
    flat: Logs = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            flat.update(_plain(value))
        elif isinstance(value, keras.Metric):
            flat.update(_plain({name: value.result()}))
        elif value is not None:
            array = np.asarray(value)
            flat[name] = value if array.dtype.kind in "OSU" else array if array.ndim else float(array)
    return flat
