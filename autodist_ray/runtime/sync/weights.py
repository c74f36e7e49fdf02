"""The weight of each replica's gradient in the step that is running."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.means import divisor
from autodist_ray.comm.work import Work, ready
from autodist_ray.runtime.sync import bridge


class StepWeights:
    """The loop sets them before a step, and every exchange reads them here."""

    def __init__(self, rank: int, size: int) -> None:
        self.own = 1.0
        self._rank = rank
        self._by_rank: Work[Sequence[float]] = ready([1.0] * size)

    @property
    def by_rank(self) -> Sequence[float]:
        return self._by_rank.wait()

    def traced_share(self, after: tf.Tensor | None = None) -> tf.Tensor:
        """This replica's fraction of all, in float64. Asked for `after` a tensor is made, it seldom has to wait."""
        share = lambda: [np.array(self.by_rank[self._rank] / divisor(self.by_rank))]
        is_here = tf.is_symbolic_tensor(after) and getattr(after, "graph", None) is tf.compat.v1.get_default_graph()
        with tf.control_dependencies([after] if is_here else []):
            return bridge.call(share, [], [tf.TensorSpec((), tf.float64)])[0]

    def set_all(self, by_rank: Sequence[float]) -> None:
        self.own, self._by_rank = by_rank[self._rank], ready(by_rank)

    def expect(self, own: float, coming: Work[Sequence[float]]) -> None:
        """For a step that starts while the others' weights are on their way."""
        self.own, self._by_rank = own, Work(lambda: [max(weight, 0.0) for weight in coming.wait()])

    def set_own(self, weight: float) -> None:
        """For a replica that waits for no other. Only its owners learn of it."""
        self.own = weight
