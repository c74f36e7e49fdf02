"""Traces `all_reduce` and `all_gather` in a step of one replica's own code, and refuses `tf.distribute`'s.

Both are written in TensorFlow's ops around three of our own: `ALL_SUM`, `ALL_GATHER` and `HAS_DATA`. A replica that has
run out of data is *idle*. It makes the same calls as the others, but adds nothing to a sum or to a mean's count.

The optimizer gets the mean of the replicas' gradients. For that to be the gradient of the mean of their losses, what
comes back through a collective is the sum of all replicas' upstream gradients, or for a mean, their mean.
"""

from __future__ import annotations

from typing import Callable, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Nest
from autodist_ray.errors import UnsupportedError

Gradient = Callable[[tf.Tensor], tf.Tensor]


class Crossing:
    """The handlers of one trace, for one of `size` replicas."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._has_data_in: dict[tf.Graph, tf.Tensor] = {}

    def handlers(self) -> dict[str, hooks.Handler]:
        own: dict[str, hooks.Handler] = {"all_reduce": self._all_reduce, "all_gather": self._all_gather}
        if self._size > 1:
            own.update({"tf.distribute": _refuse, "moments": self._moments, "layer.moments": self._layer_moments})
        return own

    def _all_reduce(self, tensors: Nest, op: str) -> Nest:
        def reduce(tensor: tf.Tensor) -> tf.Tensor:
            if op == "mean" and tensor.dtype.is_integer:
                raise UnsupportedError(f"all_reduce cannot take the mean of {tensor.dtype.name}. Cast it to a float.")
            return self._reduce(tensor, op)

        return _on_each(reduce, tensors, "all_reduce")

    def _all_gather(self, tensors: Nest, axis: int) -> Nest:
        return _on_each(lambda tensor: self._gather(tensor, axis), tensors, "all_gather")

    def _layer_moments(self, original: hooks.Handler, layer: keras.Layer, *args: Nest) -> Nest:
        return self._moments(original, layer, *args) if layer.synchronized else original(layer, *args)

    def _moments(self, original: hooks.Handler, *args: Nest) -> Nest:
        """Keras's synchronised moments are made of sums over the batch, and nothing else looks across it."""

        def total(sum_: Callable[..., tf.Tensor], *given: Nest, **options: Nest) -> tf.Tensor:
            own = sum_(*given, **options)
            with hooks.handling({}):
                return self._reduce(own, "sum")

        with hooks.handling({"sum": total, "tf.distribute": lambda original, context, op, value: value}):
            return original(*args)

    def _reduce(self, tensor: tf.Tensor, op: str) -> tf.Tensor:
        @tf.custom_gradient
        def reduced(own: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                return self._reduce(tf.convert_to_tensor(upstream), op)

            has_data = self._has_data()
            wide = tf.cast(own, tf.float32) if own.dtype in (tf.float16, tf.bfloat16) else own
            terms = [tf.where(has_data, wide, tf.zeros_like(wide))]
            terms += [tf.cast(has_data, wide.dtype)] if op == "mean" else []
            total, *count = _marked(ir.ALL_SUM, "all_reduce", terms, list(map(tf.TensorSpec.from_tensor, terms)))
            return tf.cast(total / count[0] if count else total, own.dtype), gradient

        return reduced(tensor)

    def _gather(self, tensor: tf.Tensor, axis: int) -> tf.Tensor:
        specs = [tf.TensorSpec(_open_along(tensor, axis), tensor.dtype), tf.TensorSpec((), tf.int32)]

        @tf.custom_gradient
        def gathered(own: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                total = self._reduce(tf.convert_to_tensor(upstream), "sum")
                # An idle replica's rows may not be in it. Its gradient is dropped, so any will do.
                places = tf.minimum(start + tf.range(tf.shape(own)[axis]), tf.shape(total)[axis] - 1)
                return tf.ensure_shape(tf.gather(total, places, axis=axis), own.shape)

            # An idle replica's tensor may be empty along another axis, and then would not fit the others'.
            length = tf.where(self._has_data() | (tf.size(own) > 0), tf.shape(own)[axis], 0)
            joined, start = _marked(ir.ALL_GATHER, "all_gather", [own, length], specs, axis)
            return joined, gradient

        return gathered(tensor)

    def _has_data(self) -> tf.Tensor:
        """Asking is a call into Python, so each graph asks once."""
        graph = tf.compat.v1.get_default_graph()
        if graph not in self._has_data_in:
            (self._has_data_in[graph],) = _marked(ir.HAS_DATA, "has_data", [], [tf.TensorSpec((), tf.bool)])
        return self._has_data_in[graph]


def _marked(
    op: str, name: str, inputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec], number: int = 0
) -> list[tf.Tensor]:
    """Stands for one of our ops until `capture.py` reads it. TensorFlow never drops or folds a call into Python."""
    outputs = tf.raw_ops.PyFunc(input=inputs, token=f"{op} {number}", Tout=[spec.dtype for spec in specs], name=name)
    for output, spec in zip(outputs, specs):
        output.set_shape(spec.shape)
    return outputs


def _open_along(tensor: tf.Tensor, axis: int) -> tf.TensorShape:
    if tensor.shape.rank is None:
        return tensor.shape
    shape = tensor.shape.as_list()
    if not -len(shape) <= axis < len(shape):
        raise UnsupportedError(f"all_gather was given axis {axis}, for a tensor of shape {shape}.")
    shape[axis] = None
    return tf.TensorShape(shape)


def _on_each(function: Callable[[tf.Tensor], tf.Tensor], tensors: Nest, name: str) -> Nest:
    def on_one(value: tf.Tensor) -> tf.Tensor:
        if isinstance(value, (tf.RaggedTensor, tf.SparseTensor)):
            raise UnsupportedError(f"{name} takes dense tensors, not a {type(value).__name__}.")
        tensor = tf.convert_to_tensor(value)
        if tensor.dtype in (tf.string, tf.variant, tf.resource):
            raise UnsupportedError(f"{name} takes numbers, not {tensor.dtype.name}.")
        return function(tensor)

    if tf.executing_eagerly() or any(isinstance(x, keras.KerasTensor) for x in tf.nest.flatten(tensors)):
        return tensors
    is_literal = isinstance(tensors, list) and not any(map(tf.is_tensor, tf.nest.flatten(tensors)))
    hooks.offer("needs_inlining", None)
    with hooks.handling({}):
        return on_one(tensors) if is_literal else tf.nest.map_structure(on_one, tensors)


def _refuse(original: hooks.Handler, owner: object, *args: object, **kwargs: object) -> None:
    raise UnsupportedError(
        f"The step calls tf.distribute's {original.__name__}, which would see only this replica. "
        "Use autodist_ray.all_reduce or autodist_ray.all_gather."
    )
