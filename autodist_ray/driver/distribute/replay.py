"""Runs a trace on the driver, whole, with the answers that its Python and its iterators have already given."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from typing import Iterable, Sequence

import tensorflow as tf

from autodist_ray.compat import tf_internals, watching
from autodist_ray.compat.keras_internals import AnyVariable, raw
from autodist_ray.compat.tf_internals import FlatFunction
from autodist_ray.compiler import ir
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace.tracer import ApplyCall, Tracer
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.data.batch import as_batch
from autodist_ray.errors import TrainingError
from autodist_ray.model import tables
from autodist_ray.payload.batches import SentBatch
from autodist_ray.protocol.messages import Answer
from autodist_ray.runtime.steps.lowering import Lowering, placements_of, unsplit
from autodist_ray.runtime.steps.messages import Messages
from autodist_ray.runtime.steps.sent import asking
from autodist_ray.runtime.sync.gradients import Rows


def needs_replay(whole: WholeStep) -> bool:
    """Whether Keras's or TensorFlow's own function would repeat an effect, or might draw or sum rows otherwise."""
    step = whole.step
    has_effects = step.run_once or any(node.op in (ir.NEXT_DRAW, ir.SUMMARY) for node in step.graph.walk())
    # XLA has generators of its own, even for stateless ops.
    is_compiled = whole.settings.is_compiled or whole.asks_for_xla
    draws_otherwise = is_compiled and any(node.op.startswith("Stateless") for node in step.graph.walk())
    sums_repeats = any(_is_sharded(variable) for call in step.calls for variable in call.variables)
    return bool(has_effects) or draws_otherwise or sums_repeats


class Replay:
    """No rule of the partitioner has a part in it, and the optimizers are the user's own."""

    def __init__(self, whole: WholeStep) -> None:
        self._whole = whole
        self._answers: dict[int, deque[Sequence[bytes]]] = defaultdict(deque)
        split, messages = unsplit(whole), Messages(None, functools.partial(asking, self._answer, whole))
        lowering = Lowering(whole, split, placements_of(whole, split, (), whole.settings.on_gpus), messages, True)
        no_summaries = lambda: {"summary": lambda *_: None}
        self._traced = Tracer("").trace(lowering.function, lowering.types, self._apply, None, no_summaries)
        self._finish = lowering.finish

    def run(self, batch: SentBatch, answers: Iterable[Answer]) -> Nest:
        """It fails where the answers end."""
        self._answers.clear()
        for answer in answers:
            self._answers[answer.origin].append(answer.outputs)
        inputs = as_batch((batch.load(),)).flat
        flat = list(self._finish(self._traced.concrete(*inputs)) or ())
        return self._whole.outputs.with_values(tf.nest.pack_sequence_as(self._whole.output_types, flat, True))

    def _apply(self, number: int, call: ApplyCall) -> None:
        keys_a_row = dict(self._whole.step.calls[number].keys_a_row)
        pairs = enumerate(zip(call.gradients, call.variables))
        call.proceed([_summed(gradient, variable, keys_a_row.get(place, 0)) for place, (gradient, variable) in pairs])

    def _answer(self, trace: int, origin: int, inputs: Sequence[bytes]) -> Sequence[bytes]:
        if not self._answers[origin]:
            raise TrainingError("The driver gave no further answer.")
        return self._answers[origin].popleft()


def on_the_driver(whole: WholeStep) -> FlatFunction:
    """For a step with no optimizer call that has not begun anywhere, and so runs its own Python."""
    split, messages = unsplit(whole), Messages(None, lambda node, inputs: None)
    lowering = Lowering(whole, split, placements_of(whole, split, (), False), messages, True, defers=False)
    with watching.only_values():
        return tf_internals.compiled(lowering.function, lowering.types)


def _summed(
    gradient: tf.Tensor | tf.IndexedSlices | None, variable: AnyVariable, keys_a_row: int
) -> tf.Tensor | tf.IndexedSlices | None:
    """A `ShardedEmbedding`'s gradient comes as terms, which the hosts would sum by key. Any other has no keys."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows = Rows(tf.cast(gradient.indices, tf.int64), gradient.values)
    return (rows.summed_by_key(keys_a_row) if keys_a_row else rows).as_slices(variable.shape)


def _is_sharded(variable: AnyVariable) -> bool:
    return isinstance(tables.around(raw(variable)), tables.Table)
