"""Collectives that send nothing, for traces that are only analysed or timed."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition.exchanges import Collect, Request, SliceExchanges


class FakeExchanges:
    """The others seem to have this replica's rows. What only one process may run is not run at all."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.slices: SliceExchanges | None = None
        self.messages: list[Sequence[Request]] = []
        """Those of the step, in order. The exchanges that only its logs need are left out."""

    def exchange(self, requests: Sequence[Request]) -> list[tf.Tensor]:
        if not tf.compat.v1.get_default_graph().name.startswith("finish"):
            self.messages.append(requests)
        return list(map(self._result, requests))

    def has_data(self) -> tf.Tensor:
        return tf.constant(True)

    def elsewhere(self, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [_zeros(tf.TensorShape(tensor.shape), tensor.dtype) for tensor in node.outputs]

    def _result(self, request: Request) -> tf.Tensor:
        own = request.tensor
        if request.how is Collect.ROWS and not request.runs:
            return tf.raw_ops.PlaceholderWithDefault(input=own, shape=request.shape)
        if request.how is Collect.ROWS:
            total = sum(outer * whole for outer, _, whole in request.runs)
            places = tf.range(total) % tf.maximum(tf.shape(own)[request.axis], 1)
            return tf.ensure_shape(tf.gather(own, places, axis=request.axis), request.shape)
        if request.how is Collect.SPAN:
            return own * [self.rank, self.size]
        return _zeros(request.shape, own.dtype) if request.how is Collect.FIRST else tf.identity(own)


def _zeros(shape: tf.TensorShape, dtype: tf.DType) -> tf.Tensor:
    sizes = [1 if size is None else size for size in shape] if shape.rank else []
    return tf.raw_ops.PlaceholderWithDefault(input=tf.zeros(sizes, dtype), shape=shape)
