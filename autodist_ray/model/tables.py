"""The variable of a `ShardedEmbedding`. It can be unallocated: of its full shape to all who ask, but with no rows."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import weakref
from typing import Any, Callable, Collection, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.compat.registry import private
from autodist_ray.protocol.first_rows import FirstRows

UninitializedVariable = private("tensorflow.python.ops.resource_variable_ops:UninitializedVariable")


class Purpose(enum.Enum):
    """What a thread is doing that makes unallocated tables."""

    CREATING = enum.auto()
    """Running the user's `model_creator`. If that needs a whole table, the table is filled."""
    TRACING = enum.auto()


_phase: contextvars.ContextVar[Purpose | None] = contextvars.ContextVar("phase", default=None)
_by_variable: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def left_unallocated(phase: Purpose) -> Iterator[None]:
    token = _phase.set(phase)
    try:
        yield
    finally:
        _phase.reset(token)


def are_left_unallocated() -> bool:
    return _phase.get() is not None


def around(variable: tf.Variable) -> tf.Variable | Table:
    """The table whose variable it is, if any."""
    return _by_variable.get(id(variable), variable)


def unallocated_variable(
    shape: Sequence[int],
    dtype: tf.DType | str,
    name: str,
    trainable: bool,
    constraint: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> tf.Variable:
    with tf.init_scope():
        variable = UninitializedVariable(
            trainable, name=name, shape=tf.TensorShape(shape), dtype=dtype, constraint=constraint
        )
        variable._validate_shape = False  # Against the tensor that it holds.
        release(variable)
    return variable


def release(variable: tf.Variable) -> None:
    """Free a variable's memory. It keeps its declared shape, so code that only asks for that still traces."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype), validate_shape=False)


def is_unallocated(variable: tf.Variable) -> bool:
    with tf.init_scope():
        held = tf.raw_ops.VariableShape(input=variable.handle, out_type=tf.int64)
        return not variable.shape.is_compatible_with(held.numpy().tolist())


def unallocated_if_shaped(shapes: Collection[tuple[int, ...]]) -> contextlib.AbstractContextManager[object]:
    """For building an optimizer whose state will be overwritten."""

    def create(next_creator: Callable[..., tf.Variable], **given: Any) -> tf.Variable:
        if tuple(given.get("shape") or ()) in shapes:
            return unallocated_variable(given["shape"], given["dtype"], given["name"], given["trainable"])
        return next_creator(**given)

    return tf.variable_creator_scope(create)


class Table(keras.Variable):
    def __init__(self, length: int, first_rows: FirstRows, sparse_updates: bool) -> None:
        self.first_rows, self.sparse_updates = first_rows, sparse_updates
        shape = length, first_rows.width
        super().__init__("zeros", shape, first_rows.dtype, autocast=False, name="embeddings")
        with tf.init_scope():
            unallocated = _phase.get() and unallocated_variable(shape, self.dtype, self.name, True)
            self._initialize(first_rows.between(0, length) if unallocated is None else unallocated)
        self._initializer, _by_variable[id(self._value)] = None, self

    def rows(self, ids: tf.Tensor, wrap: Callable[[tf.Tensor], tf.Tensor] | None = None) -> tf.Tensor:
        """Of what `wrap` makes of the table. Calling a model to build it leaves the table unallocated."""
        if _phase.get() is Purpose.CREATING and tf.executing_eagerly() and is_unallocated(self._value):
            return tf.constant(self.first_rows.at(np.asarray(ids) % self.shape[0]))
        return keras.ops.take(wrap(tf.convert_to_tensor(self)) if wrap else self, ids, axis=0)

    def fill_if_unallocated(self) -> None:
        if is_unallocated(self._value):
            self._value.assign(self.first_rows.between(0, self.shape[0]))

    def numpy(self) -> np.ndarray:
        if _phase.get() is Purpose.CREATING:
            self.fill_if_unallocated()
        return super().numpy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        # Keras traces a model to find its shapes, so a graph fills the table only when it is run.
        filled = [tf.py_function(self.fill_if_unallocated, [], [])] if _phase.get() is Purpose.CREATING else []
        with tf.control_dependencies([] if tf.executing_eagerly() else filled):
            return super().__tf_tensor__(dtype, name)

    def _initialize_with_initializer(self, initializer: object) -> None:
        """`__init__` does it, even where Keras would put it off and meanwhile make a whole table at each use."""

    def _deferred_initialize(self) -> None:
        """Likewise."""
