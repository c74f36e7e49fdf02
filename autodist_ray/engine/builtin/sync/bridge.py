"""Calls Python from inside a traced step, copying as little as TensorFlow allows."""

from __future__ import annotations

import itertools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

# `numpy_function` copies its inputs, and `py_function` its outputs; the second also costs more a call.
COPY_BYTES = 256 << 10


def view(tensor: Any) -> np.ndarray:
    """An eager tensor's memory as a read-only array."""
    try:
        return np.asarray(memoryview(tensor))
    except (BufferError, ValueError, TypeError):  # bfloat16, or a tensor on a GPU.
        return np.asarray(tensor.numpy())


def adopt(array: np.ndarray) -> Any:
    """A tensor of an array, sharing its memory if it is large and from `aligned_empty`."""
    if array.nbytes > COPY_BYTES and array.flags.writeable and array.ctypes.data % 64 == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)


def static_bytes(tensor: Any) -> int:
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size


def exchange(function: Callable[..., Sequence[np.ndarray]], inputs: Sequence[Any], specs: Sequence[Any]) -> Any:
    """Run `function(*arrays)` at each step. Aligned results become tensors without a copy.

    TensorFlow runs such calls in the order in which they were traced.
    """

    def call(*arrays: Any) -> list[Any]:
        # The flag keeps the result a list, and gives the op an output even when `specs` is empty.
        return [np.True_, *function(*map(np.asarray, arrays))]

    _, *outputs = tf.numpy_function(call, list(inputs), [tf.bool, *(spec.dtype for spec in specs)])
    for output, spec in zip(outputs, specs):
        output.set_shape(spec.shape)
    return outputs


class Round(NamedTuple):
    """An exchange that can share one call, and one wait, with others."""

    start: Callable[..., Callable[[], Sequence[np.ndarray]]]
    """Takes the arrays and sends them. What it returns waits for the results."""
    inputs: Sequence[Any]
    specs: Sequence[Any]
    read: Callable[[Sequence[Any]], Any]
    """Takes the resulting tensors, while tracing."""


def exchange_together(rounds: Sequence[Round]) -> list[Any]:
    """What each round's `read` returns."""
    calls = [(each.start, len(each.inputs)) for each in rounds]

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        given = iter(arrays)
        waits = [start(*itertools.islice(given, count)) for start, count in calls]
        return [array for wait in waits for array in wait()]

    inputs, specs = [x for each in rounds for x in each.inputs], [x for each in rounds for x in each.specs]
    outputs = iter(exchange(call, inputs, specs) if rounds else ())
    return [each.read([next(outputs) for _ in each.specs]) for each in rounds]


def hand_over(function: Callable[..., None], inputs: Sequence[Any], cpu: str) -> None:
    """Run `function(*arrays)` at each step, with large inputs not copied."""

    def copied(*arrays: np.ndarray) -> list[np.ndarray]:
        function(*arrays)
        return []

    @tf.autograph.experimental.do_not_convert
    def viewed(*tensors: Any) -> None:
        function(*map(view, tensors))

    if sum(map(static_bytes, inputs)) <= COPY_BYTES:
        exchange(copied, inputs, [])
    else:
        with tf.device(cpu):
            tf.py_function(viewed, list(inputs), [])
