"""Makes and frees the variables behind shards."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.common import process
from autodist_ray.compat import hooks, patches
from autodist_ray.model.arrays import adopt, view
from autodist_ray.model.tables import is_unallocated
from autodist_ray.strategy.plan import Shard

_CHUNK_BYTES, _HUGE_BYTES, _SMALL_SIZE = 8 << 20, 64 << 20, 1 << 20
# Two threads that each took the freed memory would double the allocator's peak. At its limit, it waits 10 s for room.
_returning = threading.Lock()


@contextlib.contextmanager
def making_state() -> Iterator[None]:
    """Variables made here have no name in TensorFlow's own errors. A kernel for each name is most of their cost."""
    unnamed = lambda original, **settings: original(**{**settings, "debug_name": ""})
    with patches.tracing(), hooks.handling({"variable_handle": unnamed, "constant": _constant}):
        yield


def _constant(
    fill: hooks.Handler, constant: keras.Initializer, shape: Sequence[int], dtype: str | None = None
) -> tf.Tensor:
    """For `Constant`, Keras would multiply a tensor of ones, and so need twice the memory."""
    is_large = math.prod(shape) > _SMALL_SIZE and not np.ndim(getattr(constant, "value", 0))
    return filled(shape, fill(constant, (), dtype)) if is_large else fill(constant, shape, dtype)


def new_variable(shard: Shard) -> tf.Variable:
    return tf.Variable(lambda: filled(shard.shape, tf.zeros((), shard.variable.dtype)))


def filled(shape: Sequence[int], value: tf.Tensor) -> tf.Tensor:
    if value.dtype != tf.float32 or 4 * math.prod(shape) < _HUGE_BYTES or not tf.executing_eagerly():
        return tf.fill(tf.constant(list(shape), tf.int64), value)
    tensor = tf.raw_ops.Empty(shape=list(shape), dtype=tf.float32)
    if "CPU" not in tensor.device:
        return tf.fill(list(shape), value)
    own = view(tensor)
    np.frombuffer(process.in_huge_pages(own.ctypes.data, own.nbytes), np.float32).fill(value.numpy())
    return tensor


def zeros_if_unallocated(variable: tf.Variable) -> None:
    if is_unallocated(variable):
        variable.assign(tf.zeros(variable.shape, variable.dtype))


def assign(variable: tf.Variable, values: np.ndarray) -> None:
    """A mapped file stays one: TensorFlow reads rows from it, and copies it only to change it."""
    is_mapped = isinstance(values, np.memmap) and values.dtype.kind == "f"
    variable.assign(adopt(values) if is_mapped else np.array(values))


def return_freed_memory() -> None:
    """Hand the system the pages that released tables, and the making of them, have left unused.

    With oneDNN, TensorFlow's allocator keeps all that it ever had. So take that memory again, as tensors that are never
    written, and drop their pages. Taking more would make the allocator grow, which itself costs memory.
    """
    with _returning, tf.device("CPU:0"), contextlib.suppress(ValueError, tf.errors.ResourceExhaustedError):
        _drop_unused_pages()
    process.trim_heap()


def _drop_unused_pages() -> None:
    use, was_resident = tf.config.experimental.get_memory_info("CPU:0"), False
    taken: list[tf.Tensor] = []
    while was_resident or (len(taken) + 2) * _CHUNK_BYTES < use["peak"] - use["current"]:
        taken.append(tf.raw_ops.Empty(shape=[_CHUNK_BYTES // 4], dtype=tf.float32))
        was_resident = process.drop_pages(view(taken[-1]).ctypes.data, _CHUNK_BYTES) > _CHUNK_BYTES // 2
