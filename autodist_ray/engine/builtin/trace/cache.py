"""Keeps a trace of a step for each shape of batch."""

from __future__ import annotations

from typing import Callable, Mapping

import tensorflow as tf

from autodist_ray.engine.builtin.compat.tf_internals import EagerTensor, eager_type
from autodist_ray.engine.builtin.data.sources import Batch, Types, types_of
from autodist_ray.engine.builtin.trace.tracer import Traced

# Steps often rely on static shapes, so the first few get a trace each. After that, sizes are left open.
_EXACT_TRACES = 4
_MAX_REMEMBERED = 1000


class TraceCache:
    """`trace` returns the types that it traced for, which may be wider than those that it was given.

    Keras opens the sizes that vary at the second shape, so a step that `is_for_keras` can be expected to allow that.
    """

    def __init__(self, trace: Callable[[Types], tuple[Types, Traced]], is_for_keras: bool = False) -> None:
        self._trace, self._opens_early = trace, is_for_keras
        self._traced: list[tuple[Types, Traced]] = []
        self._by_shapes: dict[object, Traced] = {}

    def for_batch(self, batch: Batch) -> Traced:
        key = _outline(batch.inputs), *map(_type, batch.flat)
        traced = self._by_shapes.get(key)
        if traced is None:
            traced = self.for_types(types_of(batch.inputs))
            if len(self._by_shapes) < _MAX_REMEMBERED:
                self._by_shapes[key] = traced
        return traced

    def for_types(self, types: Types) -> Traced:
        alike = [(known, traced) for known, traced in self._traced if _outline(known) == _outline(types)]
        for known, traced in alike:
            if all(a is b or a.is_subtype_of(b) for a, b in zip(tf.nest.flatten(types), tf.nest.flatten(known))):
                return traced
        widest = tf.nest.map_structure(_widest, types, *(known for known, _ in alike), check_types=False)
        if 0 < len(alike) < _EXACT_TRACES and self._opens_early:
            # Whether the rows can be open is for the trace to find out.
            opened = tf.nest.map_structure(_with_rows_of, widest, types, check_types=False)
            try:
                self._traced.append(self._trace(opened))
                return self._traced[-1][1]
            except Exception:  # If open sizes were not the cause, the next trace raises it again.
                self._opens_early = False
        self._traced.append(self._trace(widest if len(alike) >= _EXACT_TRACES else types))
        return self._traced[-1][1]


def _type(tensor: tf.Tensor) -> object:
    return eager_type(tensor) if type(tensor) is EagerTensor else (tensor.dtype, *tensor.shape)


def _outline(nest: object) -> object:
    """The nest without its tensors. `tf.nest` would take longer than a small step."""
    if type(nest) is EagerTensor:
        return False
    if isinstance(nest, (tuple, list)):
        return tuple([_outline(item) for item in nest])
    if isinstance(nest, Mapping):
        return frozenset([(key, _outline(item)) for key, item in nest.items()])
    return nest is None


def _with_rows_of(wide: tf.TypeSpec, exact: tf.TypeSpec) -> tf.TypeSpec:
    if isinstance(wide, tf.TensorSpec) and wide.shape.rank:
        return tf.TensorSpec([exact.shape[0], *wide.shape[1:]], wide.dtype)
    return exact


def _widest(spec: tf.TypeSpec, *others: tf.TypeSpec) -> tf.TypeSpec:
    return spec and (spec.most_specific_common_supertype(others) or spec)
