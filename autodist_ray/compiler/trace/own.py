"""Traces a step of the user's own under `TFTrainer`, which is one replica's code."""

from __future__ import annotations

import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.trace import normalization
from autodist_ray.compiler.trace.crossing import Crossing
from autodist_ray.compiler.trace.whole import TraceSettings, WholeTracer
from autodist_ray.model.user_code import Step


class OwnTracer(WholeTracer):
    """For one of `size` replicas. The replica's rows are the step's whole batch, so the trace is never split."""

    # Such steps often rely on static shapes, so the first few shapes of batch get a trace each.
    exact_traces = 4

    def __init__(self, step: Step, draws: Draws, size: int) -> None:
        super().__init__(step, draws)
        self.has_one_stream, self._size = True, size

    def handlers(self, settings: TraceSettings, local_state: list[tf.Variable]) -> dict[str, hooks.Handler]:
        # XLA and cuDNN fuse for themselves.
        fused = {} if settings.on_gpus or settings.is_compiled else normalization.own_handlers()
        return {**Crossing(self._size).handlers(), **fused}
