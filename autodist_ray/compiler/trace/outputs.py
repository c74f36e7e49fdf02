"""Splits a step's return value into its tensors and its structure, and joins them again."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import keras
import tensorflow as tf

from autodist_ray.common.chief import IS_AUTODIST_CHIEF
from autodist_ray.compiler.ir import Nest


class Outputs:
    def __init__(self, structure: Nest, leaves: list[Nest], outputs: list[int]) -> None:
        self._structure, self._leaves, self._outputs = structure, leaves, outputs
        self.scalars: dict[str, int] = {}
        """The outputs that count as metrics: those of a dict by key, else the first as `loss`."""
        self.metrics: dict[str, keras.Metric] = {}
        """The Keras metrics that were returned as objects."""

    @classmethod
    def split(cls, returned: Nest) -> tuple[Outputs, list[tf.Tensor]]:
        originals = tf.nest.flatten(returned)
        named = _named(returned)
        leaves = [_as_output(leaf) for leaf in originals]
        outputs = [index for index, leaf in enumerate(leaves) if tf.is_tensor(leaf)]
        tensors = [leaves[index] for index in outputs]
        results = cls(tf.nest.pack_sequence_as(returned, [None] * len(leaves)), leaves, outputs)
        for name, value in named.items():
            index = next((i for i, at in enumerate(outputs) if originals[at] is value), None)
            if isinstance(value, keras.metrics.Metric):
                results.metrics[name] = value
            elif index is not None and _is_number(tensors[index]):
                results.scalars[name] = index
        for index in outputs:
            leaves[index] = None
        return results, tensors

    @classmethod
    def flat(cls, count: int) -> Outputs:
        """For a list of so many tensors."""
        return cls([None] * count, [None] * count, list(range(count)))

    @property
    def count(self) -> int:
        return len(self._outputs)

    def without_metrics(self) -> Outputs:
        return Outputs(self._structure, self._leaves, self._outputs)

    def join(self, tensors: Sequence[tf.Tensor]) -> Nest:
        """The step's result as NumPy."""
        return self.with_values([_as_numpy(tensor) for tensor in tensors])

    def with_values(self, values: Sequence[Nest]) -> Nest:
        leaves = list(self._leaves)
        for index, value in zip(self._outputs, values):
            leaves[index] = value
        return tf.nest.pack_sequence_as(self._structure, leaves)


def _named(returned: Any) -> dict[str, tf.Tensor | keras.Metric]:
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    if isinstance(returned, Mapping):
        return {str(key): value for key, value in returned.items()}
    items = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    named = {item.name: item for item in items if isinstance(item, keras.metrics.Metric)}
    first = next((item for item in items if tf.is_tensor(item) and tf.as_dtype(item.dtype).is_floating), None)
    dicts = {str(key): value for item in items if isinstance(item, Mapping) for key, value in item.items()}
    return {"loss": first, **dicts, **named}


def _as_output(leaf: tf.Tensor | keras.Metric | tf.Operation) -> Nest:
    if isinstance(leaf, keras.metrics.Metric):
        leaf = leaf.result()
        return leaf if tf.is_tensor(leaf) else None
    if isinstance(leaf, (keras.Variable, tf.Variable, tf.IndexedSlices)):
        return tf.convert_to_tensor(leaf)
    if isinstance(leaf, type(IS_AUTODIST_CHIEF)):
        return bool(leaf)
    return None if isinstance(leaf, tf.Operation) else leaf


def _is_number(tensor: tf.Tensor) -> bool:
    return (
        isinstance(tensor, tf.Tensor)
        and not tensor.shape.rank
        and (tensor.dtype.is_floating or tensor.dtype.is_integer)
    )


def _as_numpy(tensor: tf.Tensor) -> Nest:
    return (tf.sparse.to_dense(tf.sparse.reorder(tensor)) if isinstance(tensor, tf.SparseTensor) else tensor).numpy()
