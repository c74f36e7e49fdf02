"""Gives a graph's calls into Python one order, which is the order in which they were traced.

Every collective is such a call, and all replicas must meet their collectives in the same order. TensorFlow chains
stateful ops by itself, except those that use a variable, which it orders by that variable alone. So a loop that reads
weights and holds a collective would otherwise run beside the collectives that stand outside it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Callable

import tensorflow as tf

from autodist_ray.compat import graphs, tf_internals

_CALLS_OF_PYTHON = ("PyFunc", "EagerPyFunc")


def finish_graph(
    original: Callable[..., None],
    dependencies: AbstractContextManager[None],
    kind: type[BaseException] | None,
    error: BaseException | None,
    traceback: TracebackType | None,
) -> None:
    """Runs just before TensorFlow adds its own control edges to a function, a loop's body or a branch."""
    if error is None and not tf.executing_eagerly():
        calls = list(filter(_calls_python, tf.compat.v1.get_default_graph().get_operations()))
        for earlier, later in zip(calls, calls[1:]):
            if graphs.has_bodies(earlier) or graphs.has_bodies(later):
                tf_internals.run_after(later, earlier)
    original(dependencies, kind, error, traceback)


def _calls_python(op: tf.Operation) -> bool:
    """Whether the op does, or any op in its bodies."""
    if not (graphs.has_bodies(op) and graphs.is_stateful(op)):
        return op.type in _CALLS_OF_PYTHON
    return any(_calls_python(inner) for body in graphs.bodies_of(op) for inner in body.get_operations())
