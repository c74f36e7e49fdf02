"""Reads, writes and preserves small variables, such as a metric's, and flattens logs."""

from __future__ import annotations

import contextlib
from typing import Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.protocol.messages import Logs


@contextlib.contextmanager
def preserved(variables: Sequence[tf.Variable]) -> Iterator[Mapping[int, np.ndarray]]:
    """Undo whatever happens to these variables. Gives their values by `id`."""
    before = [variable.numpy() for variable in variables]
    try:
        yield dict(zip(map(id, variables), before))
    finally:
        for variable, value in zip(variables, before):
            if variable.shape.is_compatible_with(value.shape):  # If not, it is unallocated, and nothing writes it.
                variable.assign(value, read_value=False)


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
