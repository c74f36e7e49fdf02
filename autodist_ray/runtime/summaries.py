"""Carries what a step gives to `tf.summary` to the driver, where the writers are."""

from __future__ import annotations

from typing import Callable

import numpy as np
import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compiler.ir import NO_STEP
from autodist_ray.protocol.messages import Summary
from autodist_ray.runtime.sync import bridge


class Summaries:
    """Collects one replica's summaries."""

    def __init__(self) -> None:
        self.is_on = False
        self.batch = (0, 0)
        """The number and the rows of the batch that is running."""
        self._taken: list[Summary] = []

    def handlers(self) -> dict[str, hooks.Handler]:
        return {"summary": self._write}

    def take(self) -> list[Summary]:
        taken, self._taken = self._taken, []
        return taken

    def _write(
        self,
        original: Callable[..., tf.Tensor],
        tag: str,
        tensor: tf.Tensor | Callable[[], tf.Tensor],
        step: int | tf.Tensor | None = None,
        metadata: tf.compat.v1.SummaryMetadata | bytes | None = None,
        name: str | None = None,
    ) -> tf.Tensor:
        facts = metadata if metadata is None or isinstance(metadata, bytes) else metadata.SerializeToString()

        def keep(values: np.ndarray, number: np.ndarray) -> list[np.ndarray]:
            if self.batch[1]:
                given = None if number == NO_STEP else int(number)
                self._taken.append(Summary(*self.batch, tag, np.array(values), given, facts))
            return []

        with hooks.handling({}):
            values = tf.convert_to_tensor(tensor() if callable(tensor) else tensor)
            bridge.call(keep, [values, tf.cast(NO_STEP if step is None else step, tf.int64)], [])
        return tf.constant(True)
