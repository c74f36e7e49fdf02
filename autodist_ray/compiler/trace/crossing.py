"""Intercepts `all_reduce` and `all_gather` in a step of the user's own, and refuses `tf.distribute`'s."""

from __future__ import annotations

from typing import Callable, Protocol

import keras
import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compiler.ir import Nest
from autodist_ray.errors import UnsupportedError


class Across(Protocol):
    """Traces operations across replicas."""

    def reduce(self, tensor: tf.Tensor, op: str) -> tf.Tensor:
        """As `autodist_ray.all_reduce`."""

    def gather(self, tensor: tf.Tensor, axis: int) -> tf.Tensor:
        """As `autodist_ray.all_gather`."""


class Marking:
    """An `Across` for traces that send nothing. It notes where each operation would be."""

    def __init__(self) -> None:
        self.ops: list[tf.Operation] = []
        """Their results are the same on every replica, whatever goes in."""
        self.gathers = False

    @property
    def crosses(self) -> bool:
        return bool(self.ops)

    def reduce(self, tensor: tf.Tensor, op: str) -> tf.Tensor:
        return self._mark(tf.identity(tensor))

    def gather(self, tensor: tf.Tensor, axis: int) -> tf.Tensor:
        self.gathers = True
        return self._mark(tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=open_along(tensor, axis)))

    def _mark(self, tensor: tf.Tensor) -> tf.Tensor:
        self.ops.append(tensor.op)
        return tensor


def open_along(tensor: tf.Tensor, axis: int) -> tf.TensorShape:
    if tensor.shape.rank is None:
        return tensor.shape
    shape = tensor.shape.as_list()
    if not -len(shape) <= axis < len(shape):
        raise UnsupportedError(f"all_gather was given axis {axis}, for a tensor of shape {shape}.")
    shape[axis] = None
    return tf.TensorShape(shape)


class Crossing:
    """The handlers of a trace of a step of the user's own."""

    def __init__(self, across: Across, size: int) -> None:
        self._across, self._size = across, size

    def handlers(self) -> dict[str, hooks.Handler]:
        own: dict[str, hooks.Handler] = {"all_reduce": self._reduce, "all_gather": self._gather}
        if self._size > 1:
            own.update({"tf.distribute": _refuse, "moments": self._moments, "layer.moments": self._layer_moments})
        return own

    def _reduce(self, tensors: Nest, op: str) -> Nest:
        def reduce(tensor: tf.Tensor) -> tf.Tensor:
            if op == "mean" and tensor.dtype.is_integer:
                raise UnsupportedError(f"all_reduce cannot take the mean of {tensor.dtype.name}. Cast it to a float.")
            return self._across.reduce(tensor, op)

        return _on_each(reduce, tensors, "all_reduce")

    def _gather(self, tensors: Nest, axis: int) -> Nest:
        return _on_each(lambda tensor: self._across.gather(tensor, axis), tensors, "all_gather")

    def _layer_moments(self, original: hooks.Handler, layer: keras.Layer, *args: object) -> Nest:
        return self._moments(original, layer, *args) if layer.synchronized else original(layer, *args)

    def _moments(self, original: hooks.Handler, *args: object) -> Nest:
        """Keras's synchronised moments are made of sums over the batch, and nothing else looks across it."""

        def total(sum_: Callable[..., tf.Tensor], *given: object, **options: object) -> tf.Tensor:
            own = sum_(*given, **options)
            with hooks.handling({}):
                return self._across.reduce(own, "sum")

        with hooks.handling({"sum": total, "tf.distribute": lambda original, context, op, value: value}):
            return original(*args)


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
