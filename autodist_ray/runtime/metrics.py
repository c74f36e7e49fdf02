"""Turns the replicas' metrics, and what their steps return, into the logs of one process."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator, Mapping, Protocol, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler.trace.graph_scan import Update
from autodist_ray.compiler.trace.outputs import Outputs
from autodist_ray.protocol.messages import Logs, Metadata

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


class Result(Protocol):
    """What a step returned."""

    @property
    def outputs(self) -> Outputs: ...

    @property
    def tensors(self) -> Sequence[tf.Tensor]: ...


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

    def add(self, result: Result, rows: int) -> None:
        outputs, tensors = result.outputs, result.tensors
        for index, name in enumerate(self._names):
            self._sums[index] += float(tensors[outputs.scalars[name]].numpy()) * rows
        self._sums[-1] += rows

    def open(self, rank: int) -> None:
        """Each replica keeps its own state from chunk to chunk."""

    def close(self, collectives: Collectives, has_failed: bool = False) -> None:
        """Likewise."""

    def is_summed(self, variable: tf.Variable) -> bool:
        return self._merges.get(id(variable)) is np.sum

    def save(self) -> Metadata:
        return {"sums": self._sums.tolist()}

    def load(self, saved: Metadata) -> None:
        if len(saved.get("sums", ())) == len(self._sums):
            self._sums[:] = saved["sums"]

    def merged(self, collectives: Collectives) -> tuple[Logs, Logs]:
        """The logs so far, as at the end of an epoch and as at the end of a batch. All replicas call it together.

        Only rank 0 gets them.
        """
        own = [get_value(variable) for variable in self._variables]
        sent = collectives.all_gather([*(np.array(x.numpy(), np.float64) for x in own), self._sums.copy()]).wait()
        if collectives.rank:
            return {}, {}
        try:
            for variable, terms in zip(self._variables, zip(*sent)):
                merged = np.asarray(self._merges[id(variable)](terms, axis=0)).astype(variable.dtype.as_numpy_dtype)
                self.merged_values[id(variable)] = merged
                set_value(variable, merged)
            return self._logs(np.sum([arrays[-1] for arrays in sent], axis=0))
        finally:
            for variable, value in zip(self._variables, own):
                set_value(variable, value)

    @functools.cached_property
    def _variables(self) -> list[tf.Variable]:
        every = {id(raw(variable)): raw(variable) for metric in self._metrics.values() for variable in metric.variables}
        return [variable for key, variable in every.items() if key in self._merges]

    def _logs(self, sums: np.ndarray) -> tuple[Logs, Logs]:
        """While the metrics hold their merged state."""
        logs: Logs = {name: float(total / sums[-1]) for name, total in zip(self._names, sums) if sums[-1]}
        for name, metric in self._metrics.items():
            result = metric.result()
            logs.update(flat_logs(result if isinstance(result, dict) else {name: result}))
        return logs, logs


def get_value(variable: tf.Variable) -> tf.Tensor:
    """With a batch hook, metrics are merged at every step, and a variable's methods take four times as long."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def set_value(variable: tf.Variable, value: tf.Tensor | np.ndarray) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def flat_logs(logs: Mapping[str, object]) -> Logs:
    """Flat, as Keras hands them to callbacks."""
    flat: Logs = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            flat.update(flat_logs(value))
        elif isinstance(value, keras.Metric):
            flat.update(flat_logs({name: value.result()}))
        elif value is not None:
            array = np.asarray(value)
            flat[name] = value if array.dtype.kind in "OSU" else array if array.ndim else float(array)
    return flat
