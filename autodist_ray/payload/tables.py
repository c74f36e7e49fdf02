"""Copies a static lookup table to another process, as its contents."""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple

import tensorflow as tf

from autodist_ray.errors import UnsupportedError

_DTYPES = (tf.int64, tf.string, tf.int32, tf.float32, tf.float64, tf.bool)


class Contents(NamedTuple):
    keys: tf.Tensor
    values: tf.Tensor

    def as_table(self) -> tf.Tensor:
        """The handle of a new one."""
        handle = tf.raw_ops.AnonymousHashTable(key_dtype=self.keys.dtype, value_dtype=self.values.dtype)
        tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=self.keys, values=self.values)
        return handle


def contents_of(handle: tf.Tensor) -> Contents:
    """A handle does not tell its table's dtypes, but a lookup with others is refused. An export would abort."""
    for keys, values in itertools.product(_DTYPES[:3], _DTYPES):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros([0], keys), default_value=tf.zeros([], values)
            )
            return Contents(*tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values))
    raise UnsupportedError("A lookup table cannot be read, as its keys or values are of an unusual dtype.")


def is_static_table(handle: tf.Tensor) -> bool:
    """Only such a table refuses to change. A mutable one checks the dtype of the keys first, and changes nothing."""
    for dtype in (tf.string, tf.int64, tf.int32):
        try:
            tf.raw_ops.LookupTableRemoveV2(table_handle=handle, keys=tf.zeros([0], dtype))
        except tf.errors.UnimplementedError:
            return True
        except tf.errors.OpError:
            continue
    return False
