"""Turns tensors into NumPy arrays and back, with no copy where TensorFlow allows that."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

# Copying fewer bytes than this costs less than sharing them.
COPY_BYTES = 256 << 10


def view(tensor: tf.Tensor) -> np.ndarray:
    """An eager tensor's memory as a read-only array."""
    try:
        return np.asarray(memoryview(tensor))
    except (BufferError, ValueError, TypeError):  # bfloat16, or a tensor on a GPU.
        return np.asarray(tensor.numpy())


def adopt(array: np.ndarray) -> tf.Tensor:
    """A tensor of an array, sharing its memory if it is large and from `aligned_empty`."""
    if array.nbytes > COPY_BYTES and array.flags.writeable and array.ctypes.data % 64 == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)


def static_bytes(tensor: tf.Tensor) -> int:
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size
