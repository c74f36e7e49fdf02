"""Keeps a trace of a step for each shape of batch."""

from __future__ import annotations

from typing import Callable

import tensorflow as tf

from autodist_ray.engine.builtin.data.sources import Batch, Types, types_of
from autodist_ray.engine.builtin.trace.tracer import Traced

# Steps often rely on static shapes, so the first few get a trace each. After that, sizes are left open.
_EXACT_TRACES = 4
_MAX_REMEMBERED = 1000


class TraceCache:
    """`trace` returns the types that it traced for, which may be wider than those that it was given."""

    def __init__(self, trace: Callable[[Types], tuple[Types, Traced]]) -> None:
        self._trace = trace
        self._traced: list[tuple[Types, Traced]] = []
        self._by_shapes: dict[object, Traced] = {}

    def for_batch(self, batch: Batch) -> Traced:
        key = tuple((tensor.dtype, *tensor.shape) for tensor in batch.flat)
        traced = self._by_shapes.get(key)
        if traced is None:
            traced = self.for_types(types_of(batch.inputs))
            if len(self._by_shapes) < _MAX_REMEMBERED:
                self._by_shapes[key] = traced
        return traced

    def for_types(self, types: Types) -> Traced:
        for known, traced in self._traced:
            if all(a is b or a.is_subtype_of(b) for a, b in zip(tf.nest.flatten(types), tf.nest.flatten(known))):
                return traced
        if len(self._traced) >= _EXACT_TRACES:
            types = tf.nest.map_structure(_widest, types, *(known for known, _ in self._traced))
        self._traced.append(self._trace(types))
        return self._traced[-1][1]


def _widest(spec: tf.TypeSpec, *others: tf.TypeSpec) -> tf.TypeSpec:
    return spec and (spec.most_specific_common_supertype(others) or spec)
