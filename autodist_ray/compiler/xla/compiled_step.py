"""Runs a trace with its regions compiled, and notes how long compiling takes."""

from __future__ import annotations

import functools
import time
from typing import Callable, Hashable, Sequence

import tensorflow as tf

from autodist_ray.compat.tf_internals import ConcreteFunction, FlatFunction
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.xla import rewrite

_MAX_REMEMBERED = 1000


class CompiledStep:
    """XLA compiles for each shape of batch. With `usual`, batches of other shapes are run without it."""

    def __init__(
        self, concrete: ConcreteFunction, device: str, usual: Types | None, on_compiled: Callable[[float], None]
    ) -> None:
        self._concrete, self._usual, self._on_compiled = concrete, usual, on_compiled
        self._compiled = rewrite.compiled(concrete, device)
        self._by_shapes: dict[Hashable, FlatFunction] = {}

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if shapes in self._by_shapes:
            return self._by_shapes[shapes](tensors)
        run = self._compiled if self._usual is None or _are_like(shapes, self._usual) else self._plain
        if len(self._by_shapes) < _MAX_REMEMBERED:
            self._by_shapes[shapes] = run
        start, outputs = time.perf_counter(), run(tensors)
        if run is self._compiled:
            self._on_compiled(time.perf_counter() - start)
        return outputs

    @functools.cached_property
    def _plain(self) -> FlatFunction:
        return rewrite.sending_early(self._concrete)


def _are_like(shapes: Sequence[Sequence[int]], types: Types) -> bool:
    """The rows may differ by one, as they do where a batch does not divide among the replicas."""
    specs = [spec for spec in tf.nest.flatten(types) if spec is not None]
    if len(specs) != len(shapes) or not all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in specs):
        return False
    pairs = [(tuple(shape), tuple(spec.shape)) for shape, spec in zip(shapes, specs)]
    return all(a == b or (a and b and a[1:] == b[1:] and abs(a[0] - b[0]) == 1) for a, b in pairs)
