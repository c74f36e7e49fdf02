"""Adds up metrics over steps, and then over replicas."""

from __future__ import annotations

import contextlib
from typing import Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.engine.builtin.compat.keras_internals import AnyVariable, raw
from autodist_ray.engine.protocol import Logs


@contextlib.contextmanager
def preserved(variables: Sequence[AnyVariable]) -> Iterator[None]:
    """Undo whatever happens to these variables."""
    before = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before):
            variable.assign(value)


class Metrics:
    """Numbers that the step returns are averaged by rows. Keras metrics are computed from their summed state."""

    def __init__(self, names: Sequence[str], metrics: Mapping[str, keras.Metric]) -> None:
        self._names, self._metrics = list(names), metrics
        self.sums = np.zeros(len(names) + 1)
        """Each number times its batch's rows, then the rows."""

    def reset(self) -> None:
        self.sums[:] = 0
        for metric in self._metrics.values():
            metric.reset_state()

    def add(self, scalars: Mapping[str, int], outputs: Sequence[tf.Tensor], rows: int) -> None:
        for index, name in enumerate(self._names):
            self.sums[index] += float(outputs[scalars[name]].numpy()) * rows
        self.sums[-1] += rows

    def merged(self, collectives: Collectives) -> Logs:
        """All replicas must call this together."""
        variables = list({id(raw(v)): raw(v) for m in self._metrics.values() for v in m.variables}.values())
        own = [self.sums.copy(), *(np.asarray(variable.numpy(), np.float64) for variable in variables)]
        sums, *states = (np.sum(terms, axis=0) for terms in zip(*collectives.all_gather(own).wait()))
        merged: Logs = {name: float(total / sums[-1]) for name, total in zip(self._names, sums) if sums[-1]}
        with preserved(variables):
            for variable, state in zip(variables, states):
                variable.assign(np.asarray(state).astype(variable.dtype.as_numpy_dtype))
            for name, metric in self._metrics.items():
                result = metric.result()
                for key, value in (result if isinstance(result, dict) else {name: result}).items():
                    merged[key] = float(value) if np.ndim(value) == 0 else np.asarray(value)
        return merged
