"""Keeps a trace of a step for each shape of batch."""

from __future__ import annotations

from typing import Callable, Hashable, Mapping

import tensorflow as tf

from autodist_ray.compat.tf_internals import EagerTensor, eager_type
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.compiler.trace.tracer import Traced
from autodist_ray.runtime.data.batch import Batch, types_of

# Steps often rely on static shapes, so the first few get a trace each. After that, sizes are left open.
_EXACT_TRACES = 4
_MAX_REMEMBERED = 1000


class TraceCache:
    def __init__(self, trace: Callable[[Types], Traced]) -> None:
        self._trace = trace
        self._traced: list[tuple[Types, Traced]] = []
        self._by_shapes: dict[Hashable, Traced] = {}

    def for_batch(self, batch: Batch) -> Traced:
        key = outline(batch.inputs), *map(_type, batch.flat)
        traced = self._by_shapes.get(key)
        if traced is None:
            traced = self.for_types(types_of(batch.inputs))
            if len(self._by_shapes) < _MAX_REMEMBERED:
                self._by_shapes[key] = traced
        return traced

    def for_types(self, types: Types) -> Traced:
        alike = [(known, traced) for known, traced in self._traced if outline(known) == outline(types)]
        for known, traced in alike:
            if all(a is b or a.is_subtype_of(b) for a, b in zip(tf.nest.flatten(types), tf.nest.flatten(known))):
                return traced
        if len(alike) >= _EXACT_TRACES:
            types = tf.nest.map_structure(_widest, types, *(known for known, _ in alike), check_types=False)
        self._traced.append((types, self._trace(types)))
        return self._traced[-1][1]


def _type(tensor: tf.Tensor) -> Hashable:
    return eager_type(tensor) if type(tensor) is EagerTensor else (tensor.dtype, *tensor.shape)


def outline(nest: Nest) -> Hashable:
    """The nest without its tensors. `tf.nest` would take longer than a small step."""
    if type(nest) is EagerTensor:
        return False
    if isinstance(nest, (tuple, list)):
        return tuple([outline(item) for item in nest])
    if isinstance(nest, Mapping):
        return frozenset([(key, outline(item)) for key, item in nest.items()])
    return nest is None


def _widest(spec: tf.TypeSpec, *others: tf.TypeSpec) -> tf.TypeSpec:
    return spec and (spec.most_specific_common_supertype(others) or spec)
