"""Batches that travel as the driver read them, such as JPEG files, and are decoded where they are used."""

from __future__ import annotations

import functools
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Hashable, Sequence

import numpy as np
import ray
import tensorflow as tf

from autodist_ray.compat import tf_internals
from autodist_ray.compiler.fragments import Fragment
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.payload.batches import Fetch, SentBatch, bytes_of, checksum

_TIMED_ROWS = 8
_AHEAD = ThreadPoolExecutor(1, "autodist-decoder")


@dataclass(unsafe_hash=True)
class RowFunction:
    """Makes one row of the user's dataset. It is pure, so where it runs makes no difference."""

    ops: Fragment = field(compare=False)
    takes: Sequence[tf.TensorSpec] = field(compare=False)
    gives: Types = field(compare=False)
    token: str
    """Equal for functions that are the same, so that a later call need not trace it again."""


class EncodedRows(SentBatch):
    """`columns` are the inputs of the `RowFunction` that `function` refers to, and that has the `token`."""

    def __init__(self, function: ray.ObjectRef, token: str, columns: Sequence[np.ndarray]) -> None:
        self._function, self._token, self._columns = function, token, columns
        self.rows, self.nbytes = len(columns[0]), sum(map(bytes_of, columns))
        self._coming: Future[Nest] | None = None

    def cut(self, rows: slice) -> SentBatch:
        return EncodedRows(self._function, self._token, [column[rows] for column in self._columns])

    @property
    def outline(self) -> Hashable:
        return self._token, self.rows

    def checksum(self) -> int:
        """One decoded row stands for the function, whose token may differ from one process to the next."""
        return checksum([*self._columns, *tf.nest.flatten(self.cut(slice(1)).load())])

    def begin(self, fetch: Fetch) -> None:
        self._coming = self._coming or _AHEAD.submit(self._decoded, fetch(self._function))

    def load(self, fetch: Fetch | None = None) -> Nest:
        coming, self._coming = self._coming, None
        return coming.result() if coming else self._decoded((fetch or ray.get)(self._function))

    def load_s(self) -> float:
        some = self.cut(slice(_TIMED_ROWS))
        some.load()
        start = time.process_time()
        some.load()
        return (time.process_time() - start) * self.rows / some.rows

    def _decoded(self, function: RowFunction) -> Nest:
        with tf.device("/device:CPU:0"):
            if self.rows:
                # A copy: TensorFlow would keep an aligned array, and the object store's memory is not ours.
                columns = _compiled(function)([tf.constant(column.copy()) for column in self._columns])
            else:
                columns = [tf.zeros([0, *spec.shape], spec.dtype) for spec in tf.nest.flatten(function.gives)]
        return tf.nest.pack_sequence_as(function.gives, list(columns))


@functools.lru_cache(maxsize=8)
def _compiled(function: RowFunction) -> tf_internals.FlatFunction:
    """Through `tf.data` again, which gives the same bits, and has threads of its own for the rows."""
    specs = tf.nest.flatten(function.gives)
    threads = tf.config.threading.get_intra_op_parallelism_threads() or os.cpu_count()
    kinds = {"output_types": [x.dtype for x in specs], "output_shapes": [[None, *x.shape] for x in specs]}

    @tf.autograph.experimental.do_not_convert
    def of_a_row(*row: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.ensure_shape(made, spec.shape) for made, spec in zip(function.ops(row), specs))

    def of_a_batch(*columns: tf.Tensor) -> list[tf.Tensor]:
        rows = tf.data.Dataset.from_tensor_slices(columns).map(of_a_row, threads if threads != 1 else None)
        batches = tf.data.experimental.to_variant(rows.batch(tf.shape(columns[0], tf.int64)[0]))
        batches = tf.raw_ops.PrivateThreadPoolDataset(input_dataset=batches, num_threads=threads, **kinds)
        return tf.raw_ops.DatasetToSingleElement(dataset=batches, **kinds)

    return tf_internals.compiled(of_a_batch, [tf.TensorSpec([None, *x.shape], x.dtype) for x in function.takes])
