"""Gives a graph's collectives one order, which is the order in which they were traced.

They are calls into Python and uses of queues, and all replicas must meet them in the same order. TensorFlow chains
stateful ops by itself, except those that use a variable or a queue, which it orders by that resource alone. So a loop
that reads weights and holds a collective would otherwise run beside the collectives that stand outside it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Callable

import tensorflow as tf

from autodist_ray.compat import graphs, tf_internals

_CALLS_OF_PYTHON = ("PyFunc", "EagerPyFunc")
_USES_OF_QUEUES = ("QueueEnqueueV2", "QueueDequeueV2")


def finish_graph(
    original: Callable[..., None],
    dependencies: AbstractContextManager[None],
    kind: type[BaseException] | None,
    error: BaseException | None,
    traceback: TracebackType | None,
) -> None:
    """Runs just before TensorFlow adds its own control edges to a function, a loop's body or a branch."""
    if error is None and not tf.executing_eagerly():
        calls = list(filter(_meets_others, tf.compat.v1.get_default_graph().get_operations()))
        for earlier, later in zip(calls, calls[1:]):
            if earlier.type not in _CALLS_OF_PYTHON or later.type not in _CALLS_OF_PYTHON:
                tf_internals.run_after(later, earlier)
    original(dependencies, kind, error, traceback)


def _meets_others(op: tf.Operation) -> bool:
    """Whether the op does, or any op in its bodies."""
    if not (graphs.has_bodies(op) and graphs.is_stateful(op)):
        return op.type in _CALLS_OF_PYTHON or op.type in _USES_OF_QUEUES
    return any(_meets_others(inner) for body in graphs.bodies_of(op) for inner in body.get_operations())
