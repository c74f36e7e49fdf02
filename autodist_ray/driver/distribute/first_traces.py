"""The traces that a program is planned for, and the payload that is made of them."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler import editing
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver.distribute.tracing import TRACE_NUMBERS, Tracing
from autodist_ray.model.variables import StandIn
from autodist_ray.payload.arguments import InSequence
from autodist_ray.payload.batches import SentBatch, TensorBatch
from autodist_ray.payload.steps import Shipped, State, for_sending
from autodist_ray.protocol.messages import Phase


class FirstTrace(NamedTuple):
    tracing: Tracing
    whole: WholeStep
    example: TensorBatch

    @classmethod
    def of(cls, tracing: Tracing, whole: WholeStep, batch: SentBatch) -> FirstTrace:
        return cls(tracing, whole, batch if isinstance(batch, TensorBatch) else TensorBatch(batch.load()))

    @property
    def nbytes(self) -> int:
        """Of every tensor in a step, which bounds its memory and tells of its time."""
        made = (tensor for node in self.whole.step.graph.walk() for tensor in node.outputs)
        shapes = [(each, [self.example.rows if size is None else size for size in each.shape or ()]) for each in made]
        return sum(tf.TensorShape(shape).num_elements() * each.dtype.size for each, shape in shapes)


def shipped(firsts: Sequence[FirstTrace], on_gpus: bool) -> Shipped:
    """Steps that take turns, as a GAN's two do, get one plan: that of a step which runs them all."""
    states = [first.tracing.state_of(first.whole) for first in firsts]
    optimizers = {id(vars(optimizer)): optimizer for state in states for optimizer in state.optimizers}
    metrics = {id(variable): variable for state in states for variable in state.rest.variables}
    rest = StandIn(list(metrics.values()), {name for state in states for name in state.rest.sequences})
    state = State([each for own in states for each in own.variables], list(optimizers.values()), rest)
    choices = {first.tracing.jit_compile(on_gpus) for first in firsts}
    payload = Shipped(state, jit_compile=choices.pop() if len(choices) == 1 else False)
    payload.is_waited_for = firsts[0].tracing.is_waited_for
    if len(firsts) > 1:
        whole = editing.in_sequence([first.whole for first in firsts], next(TRACE_NUMBERS))
        payload.first, payload.example = for_sending(whole), InSequence([each.example for each in firsts])
    elif firsts[0].tracing.phase is Phase.TRAIN:
        payload.first, payload.example = for_sending(firsts[0].whole), firsts[0].example
    return payload


def first_calls(firsts: Sequence[FirstTrace]) -> list[int]:
    """For each, the place of its first optimizer call in their plan."""
    return [0, *itertools.accumulate(len(first.whole.step.calls) for first in firsts[:-1])]


def variables_of(tracing: Tracing, whole: WholeStep) -> list[tf.Variable]:
    """All that a step could change, and that its program holds. The order is the same in every run of a script."""
    state = tracing.state_of(whole)
    return list(map(raw, [*state.variables, *(each for own in state.optimizers for each in own.variables)]))
