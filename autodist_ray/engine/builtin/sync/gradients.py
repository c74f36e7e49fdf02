"""Cuts tensors into a variable's shards, and joins them again."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.engine import process
from autodist_ray.engine.builtin.sync import bridge
from autodist_ray.strategy.plan import Shard

_CHUNK_BYTES = 8 << 20


def cut_array(shard: Shard, values: np.ndarray) -> np.ndarray:
    if len(shard.runs) == 1:
        return values[(slice(None),) * shard.axis + (slice(*shard.runs[0]),)]
    return values.take(shard.indices, shard.axis) if shard.runs else values


def cut_rows(shard: Shard, ids: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """The shard's piece of a sparse gradient, with its own row numbers."""
    held, own_ids = shard.locate(ids)
    return [own_ids, cut_array(shard, values) if shard.axis else values[held]]


def cut_tensor(shard: Shard, tensor: Any) -> Any:
    return tf.gather(tensor, shard.indices, axis=shard.axis) if shard.runs else tensor


def join_tensors(pieces: Sequence[tuple[Shard, Any]]) -> Any:
    """The whole variable, from a value for each of its shards."""
    shard, first = pieces[0]
    if not shard.runs:
        return first
    joined = tf.concat([value for _, value in pieces], shard.axis)
    order = np.concatenate([each.indices for each, _ in pieces])
    return joined if np.all(order[1:] > order[:-1]) else tf.gather(joined, np.argsort(order), axis=shard.axis)


def new_holding(shard: Shard) -> Any:
    return tf.Variable(lambda: tf.zeros(shard.shape, shard.variable.dtype))


def release(variable: Any) -> None:
    """Free a variable's memory. It keeps its declared shape, so code that only asks for that still traces."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype), validate_shape=False)


def return_freed_memory() -> None:
    """Hand the system the pages that released tables, and the making of them, have left unused.

    With oneDNN, TensorFlow's allocator keeps all that it ever had. So take that memory again, as tensors that are never
    written, and drop their pages. Taking more would make the allocator grow, which itself costs memory.
    """
    with tf.device("CPU:0"), contextlib.suppress(ValueError, tf.errors.ResourceExhaustedError):
        use, was_resident = tf.config.experimental.get_memory_info("CPU:0"), False
        taken: list[Any] = []
        while was_resident or (len(taken) + 2) * _CHUNK_BYTES < use["peak"] - use["current"]:
            taken.append(tf.raw_ops.Empty(shape=[_CHUNK_BYTES // 4], dtype=tf.float32))
            was_resident = process.drop_pages(bridge.view(taken[-1]).ctypes.data, _CHUNK_BYTES) > _CHUNK_BYTES // 2
    process.trim_heap()
