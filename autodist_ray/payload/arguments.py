"""The arguments of a function of the user's as a batch, and the batches of several steps as one."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.partition.split import Part, Role, Split
from autodist_ray.payload.batches import TensorBatch, Weights, split_of


def rows_among(shapes: Sequence[Sequence[int]]) -> int | None:
    """The length of the largest tensor that can be split, which is taken to be the batch."""
    largest = max((shape for shape in shapes if len(shape) and shape[0] > 1), key=math.prod, default=None)
    return largest[0] if largest else None


class Arguments(TensorBatch):
    """Dense tensors, after an empty one that has the batch's rows. Those of that length are split, and no others."""

    def __init__(self, tensors: Sequence[tf.Tensor], rows: int) -> None:
        super().__init__((np.zeros((rows, 0), np.float32), *tensors))

    def split(self, size: int, tensors: int, weights: Weights = None) -> Split:
        parts = tuple(Part(Role.ROWS if each.shape[:1] == (self.rows,) else Role.WHOLE) for each in self.flat())
        return split_of(parts, (self.rows,), size, weights)


class InSequence(TensorBatch):
    """For the step that runs several. Each batch is split as it would be by itself."""

    def __init__(self, batches: Sequence[TensorBatch]) -> None:
        super().__init__(tuple(batch.load() for batch in batches))
        self._batches = batches

    def split(self, size: int, tensors: int, weights: Weights = None) -> Split:
        splits = [batch.split(size, len(batch.flat()), weights) for batch in self._batches]
        lengths = tuple(dict.fromkeys(each for split in splits for each in split.lengths))

        def regrouped(part: Part, split: Split) -> Part:
            return part if part.role is Role.WHOLE else Part(part.role, lengths.index(split.lengths[part.group]))

        return Split(tuple(regrouped(part, split) for split in splits for part in split.parts), lengths)
