"""The one walk over TensorFlow's graphs, and the steps that it can take."""

from __future__ import annotations

from typing import Callable, Container, Iterable, Iterator, Sequence, TypeVar

import tensorflow as tf

T = TypeVar("T")


def walk(roots: Iterable[T], following: Callable[[T], Iterable[T]], known: Container[T] = ()) -> Iterator[T]:
    """All that can be reached from the roots, but for what is `known`. Each comes once, after all that it reaches."""
    seen, stack = set(), [(root, False) for root in roots][::-1]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            yield item
        elif item not in seen and item not in known:
            seen.add(item)
            stack += [(item, True), *[(each, False) for each in following(item)][::-1]]


def producers(op: tf.Operation) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs]


def needs(op: tf.Operation) -> list[tf.Operation]:
    return [*producers(op), *op.control_inputs]


def consumers(op: tf.Operation) -> list[tf.Operation]:
    return [user for tensor in op.outputs for user in tensor.consumers()]


def depths(tensors: Sequence[tf.Tensor | None]) -> tuple[int, ...]:
    """The length of the longest chain of ops that leads to each."""
    ops = [tensor.op if tensor is not None and tf.is_symbolic_tensor(tensor) else None for tensor in tensors]
    found: dict[tf.Operation | None, int] = {}
    for op in walk([op for op in ops if op is not None], producers):
        found[op] = 1 + max((found.get(each, 0) for each in producers(op)), default=0)
    return tuple(found.get(op, 0) for op in ops)


def all_nodes(graph: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    """With those of its functions."""
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
