"""Decides whether a nested `tf.function` is inlined into the step, or stays a call.

Its own trace would hold none of our synchronisation, so it is inlined. But one that asks for XLA may need it, to run at
all or to get the same numbers, and so stays a call unless something in it must be ours. Then the step's regions are
compiled instead.
"""

from typing import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat import hooks, tf_internals
from autodist_ray.compat.hooks import jit_compile_of
from autodist_ray.compiler.ir import Nest


class _NeedsInlining(Exception):
    pass


def call(
    original: Callable[..., Nest],
    function: tf.types.experimental.PolymorphicFunction,
    /,
    *args: Nest,
    **kwargs: Nest,
) -> Nest:
    """The handler of a call."""
    if tf.executing_eagerly() or tf_internals.is_restored(function):
        return original(function, *args, **kwargs)
    body = function.python_function
    given = [tf.convert_to_tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    for index, spec in enumerate((function.input_signature or ())[: len(given)]):
        if isinstance(spec, tf.TensorSpec):
            given[index] = tf.convert_to_tensor(args[index], spec.dtype)
    if jit_compile_of(function):
        if (getattr(body, "__module__", None) or "").startswith("keras."):
            return original(function, *args, **kwargs)
        # A new function: the user's may hold a trace from before, with its own random state.
        fresh = tf.function(body, jit_compile=True)
        if _can_stand_alone(fresh, given, kwargs):
            return original(fresh, *given, **kwargs)
        hooks.offer("asks_for_xla", None)
    with tf_internals.own_op_seeds():
        return tf_internals.call_converted(body, *given, **kwargs)


def _can_stand_alone(
    function: tf.types.experimental.PolymorphicFunction, args: Sequence[Nest], kwargs: Mapping[str, Nest]
) -> bool:
    """Not if it calls an optimizer, a metric or other replicas, looks rows up, writes, or sums over an open batch."""

    def stop(value: None) -> None:
        raise _NeedsInlining

    try:
        with hooks.handling({**hooks.current(), "needs_inlining": stop}):
            concrete = function.get_concrete_function(*args, **kwargs)
    except Exception:  # If it is the user's own, inlining raises it again.
        return False
    graph = concrete.graph
    if any(op.type.startswith(("ResourceGather", "Assign")) for op in graph.get_operations()):
        return False
    is_open = any(not tensor.shape.is_fully_defined() for tensor in graph.inputs)
    return not (is_open and any(tensor.shape.is_fully_defined() for tensor in graph.outputs))
