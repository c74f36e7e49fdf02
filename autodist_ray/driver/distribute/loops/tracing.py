"""`FunctionTracing`: what a block's session needs to know of a script's function."""

from __future__ import annotations

from typing import Callable

import tensorflow as tf

from autodist_ray.compat import functions, keras_internals
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.ir import Nest, Node
from autodist_ray.compiler.notes import Update
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep
from autodist_ray.compiler.usage import only_added_to
from autodist_ray.driver.distribute.tracing import Tracing, can_send, state_around
from autodist_ray.errors import UnsupportedError
from autodist_ray.model import randomness
from autodist_ray.model.variables import StandIn
from autodist_ray.payload.batches import SentBatch
from autodist_ray.payload.steps import State, why_it_cannot_leave
from autodist_ray.protocol.messages import Phase

_MAX_METRIC_SIZE = 4096


class FunctionTracing(Tracing):
    """For the steps of one function that train, or with `Phase.PREDICT`, for its others."""

    def __init__(self, name: str, phase: Phase, draws: Draws, jit_compile: bool | None) -> None:
        super().__init__(name, phase, None, draws)
        self._jit_compile = jit_compile
        self._untouched: dict[WholeStep, Callable[[SentBatch], Nest] | None] = {}
        self._misfits: dict[WholeStep, str | None] = {}

    def add(self, whole: WholeStep, untouched: Callable[[SentBatch], Nest] | None) -> WholeStep:
        self._untouched[whole] = untouched
        self._misfits[whole] = _misfit_of(whole)
        return self._noted(whole)

    def takes_update(self, update: Update) -> bool:
        """The hosts get one copy of an optimizer, with the settings that it had in the first update that was taken."""
        for optimizer, attributes in update.settings.items():
            first = self.optimizers.setdefault(id(optimizer), (optimizer, attributes))[1]
            if not keras_internals.are_same_attributes(first, attributes):
                return False
        return can_send(update.call.optimizer)

    def for_batch(self, batch: SentBatch, settings: TraceSettings) -> WholeStep:
        raise UnsupportedError(f"Only the script can call {self.name} on other arguments.")

    def state_of(self, whole: WholeStep) -> State:
        """Small sums count as metrics, which cost no collective and come back with every call."""
        state = state_around(whole, [], [], StandIn([], ()))
        others = set(map(id, [*whole.local_state, *functions.variables_of_optimizers(state.optimizers)]))

        def is_metric(variable: tf.Variable) -> bool:
            size = variable.shape.num_elements()
            is_other = variable.trainable or randomness.is_seed(variable) or id(variable) in others
            return bool(size) and size <= _MAX_METRIC_SIZE and not is_other

        sums = [] if whole.passed else only_added_to(whole.step)
        return state._replace(rest=StandIn(list(filter(is_metric, sums)), ()))

    def jit_compile(self, on_gpus: bool) -> bool | None:
        return self._jit_compile

    def untouched(self, whole: WholeStep) -> Callable[[SentBatch], Nest] | None:
        return self._untouched[whole]

    def why_it_stays(self, whole: WholeStep) -> str | None:
        return self._misfits[whole] or self.why_its_draws_stay(whole)


def _misfit_of(whole: WholeStep) -> str | None:
    """TensorFlow made the trace for the driver's devices, and perhaps in an earlier block."""
    if whole.local_state and not whole.settings.local_statistics:
        return 'a trace that was made under batch_statistics="local"'
    if whole.settings.on_gpus:
        is_misplaced = whole.needs_cpus
    else:
        is_misplaced = bool(tf.config.list_logical_devices("GPU")) and any(map(_needs_gpu, whole.step.graph.walk()))
    return "a trace that was made for other devices" if is_misplaced else why_it_cannot_leave(whole)


def _needs_gpu(node: Node) -> bool:
    attrs = node.definition.attr
    return "Cudnn" in node.op or ("data_format" in attrs and attrs["data_format"].s.startswith(b"NC"))
