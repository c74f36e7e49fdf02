"""Batches that travel as they were read, such as records or JPEG files, and the tail that finishes them.

`data/cutting.py` says what a pipeline's head and tail are.
"""

from __future__ import annotations

import functools
import os
import time
from dataclasses import dataclass, field
from typing import Hashable, NamedTuple, Sequence

import numpy as np
import ray
import tensorflow as tf

from autodist_ray.compat import tf_internals
from autodist_ray.compat.pipeline_reads import with_no_reads
from autodist_ray.compiler.fragments import Fragment
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.payload.batches import Fetch, SentBatch, TensorBatch, bytes_of, checksum, own_tensor
from autodist_ray.payload.tables import Contents

_TIMED_ROWS = 8


class RowMap(NamedTuple):
    """Maps the rows of a batch one by one, and joins them again."""

    ops: Fragment
    takes: int
    """So many of the batch's first columns. Any others are not made of rows, and pass by."""
    gives: Sequence[tf.TensorSpec]
    padding: tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]] | None
    """The shapes and values of a `padded_batch`."""


@dataclass(unsafe_hash=True)
class Tail:
    """Makes a batch of the script's dataset from one of the head's. It is pure, so it can run anywhere.

    Its fragments have captured the `Contents` of lookup tables in place of the tables.
    """

    takes: Sequence[tf.TensorSpec] = field(compare=False)
    of_rows: RowMap | None = field(compare=False)
    of_batch: Fragment | None = field(compare=False)
    """It comes second."""
    token: str
    """Equal for tails that are the same, so that a later call need not trace it again."""


@dataclass(eq=False)
class TailRef:
    """What the batches of one dataset share."""

    ref: ray.ObjectRef
    token: str
    gives: Types
    """The dataset's `element_spec`."""
    works_by_rows: bool
    """Whether it makes of any rows of a batch what it makes of them in the whole batch, which has a fixed shape."""
    is_checked: bool = False
    is_trusted: bool = True
    """Until it has made a batch with other rows than it was given. The driver then runs it."""
    row_s: float | None = None
    """The processor's time for a row, once that has been measured."""

    def types_for(self, rows: int) -> Types:
        return tf.nest.map_structure(lambda spec: tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype), self.gives)


class Unfinished(SentBatch):
    """A batch of a pipeline's head."""

    def __init__(self, tail: TailRef, rows: int, nbytes: int) -> None:
        self.tail, self.rows, self.nbytes = tail, rows, nbytes
        self.is_made_whole = not tail.works_by_rows

    @property
    def outline(self) -> Hashable:
        return self.tail.token, self.rows

    def types(self) -> Types:
        return (self.tail.types_for(self.rows),)

    def on_driver(self) -> SentBatch:
        return TensorBatch(self.load()) if self.is_made_whole else self

    def is_as_foreseen(self, loaded: Nest) -> bool:
        """A map of whole batches may add or drop rows."""
        return all(tensor.shape[:1] == [self.rows] for tensor in tf.nest.flatten(loaded))


class EncodedRows(Unfinished):
    """`columns` are the tensors of the head's batch."""

    def __init__(self, tail: TailRef, columns: Sequence[np.ndarray]) -> None:
        super().__init__(tail, len(columns[0]), sum(map(bytes_of, columns)))
        self._columns = columns

    def cut(self, rows: slice) -> SentBatch:
        return self.on_driver().cut(rows) if self.is_made_whole else self.with_columns([x[rows] for x in self._columns])

    def columns(self) -> Sequence[np.ndarray] | None:
        return None if self.is_made_whole else self._columns

    def with_columns(self, columns: Sequence[np.ndarray]) -> SentBatch:
        return EncodedRows(self.tail, columns)

    def checksum(self) -> int:
        """One finished row stands for the tail, whose token may differ from one process to the next."""
        sample = self if self.is_made_whole else self.cut(slice(1))
        return checksum([*self._columns, *tf.nest.flatten(sample.load())])

    def load(self, fetch: Fetch | None = None) -> Nest:
        gives = self.tail.gives
        with tf.device("/device:CPU:0"):
            if self.rows:
                made = _compiled((fetch or ray.get)(self.tail.ref))(list(map(own_tensor, self._columns)))
            else:
                made = [tf.zeros([0, *spec.shape[1:]], spec.dtype) for spec in tf.nest.flatten(gives)]
        return tf.nest.pack_sequence_as(gives, list(made))

    def load_s(self) -> float:
        if self.tail.row_s is None:
            some = self if self.is_made_whole else self.cut(slice(_TIMED_ROWS))
            some.load()
            start = time.process_time()
            some.load()
            self.tail.row_s = (time.process_time() - start) / some.rows
        return self.tail.row_s * self.rows


@functools.lru_cache(maxsize=8)
def _compiled(tail: Tail) -> tf_internals.FlatFunction:
    """Through `tf.data` again, which gives the same bits, and has threads of its own for the rows."""
    if not (tail.of_rows or tail.of_batch):
        return list
    of_rows = tail.of_rows and tail.of_rows._replace(ops=_with_tables(tail.of_rows.ops))
    of_batch = tail.of_batch and _with_tables(tail.of_batch)
    threads = tf.config.threading.get_intra_op_parallelism_threads() or os.cpu_count() or 1

    def finish(*columns: tf.Tensor) -> list[tf.Tensor]:
        @tf.autograph.experimental.do_not_convert
        def of_a_batch(*batch: tf.Tensor) -> tuple[tf.Tensor, ...]:
            assert of_batch is not None
            return tuple(of_batch([*batch, *columns[of_rows.takes :]] if of_rows else batch))

        batches = (
            _mapped(of_rows, columns[: of_rows.takes], threads) if of_rows else tf.data.Dataset.from_tensors(columns)
        )
        batches = batches.map(of_a_batch) if of_batch else batches
        specs = batches.element_spec
        kinds = {"output_types": [spec.dtype for spec in specs], "output_shapes": [spec.shape for spec in specs]}
        variant = tf.data.experimental.to_variant(batches)
        variant = tf.raw_ops.PrivateThreadPoolDataset(input_dataset=variant, num_threads=threads, **kinds)
        return tf.raw_ops.DatasetToSingleElement(dataset=variant, **kinds)

    return tf_internals.compiled(finish, tail.takes)


def _with_tables(ops: Fragment) -> Fragment:
    return ops._replace(
        captured=[with_no_reads(each.as_table()) if isinstance(each, Contents) else each for each in ops.captured]
    )


def _mapped(row_map: RowMap, columns: Sequence[tf.Tensor], threads: int) -> tf.data.Dataset:
    """It has one batch."""

    @tf.autograph.experimental.do_not_convert
    def of_a_row(*row: tf.Tensor) -> tuple[tf.Tensor, ...]:
        made = row_map.ops(row)
        for tensor, spec in zip(made, row_map.gives):
            tensor.set_shape(spec.shape)
        return tuple(made)

    rows = tf.data.Dataset.from_tensor_slices(tuple(columns)).map(of_a_row, threads if threads != 1 else None)
    count = tf.shape(columns[0], tf.int64)[0]
    return rows.padded_batch(count, *map(tuple, row_map.padding)) if row_map.padding else rows.batch(count)
