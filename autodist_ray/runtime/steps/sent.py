"""The steps that the driver has traced and sent, and the way back to it for the ops that only it can run."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.ir import Node, Types
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.payload.steps import SentStep
from autodist_ray.runtime.steps.questions import Questions
from autodist_ray.runtime.sync import bridge

Ask = Callable[[int, int, Sequence[bytes]], Sequence[bytes]]
"""Takes a trace's number, an op's origin and its inputs, and gives its outputs. Tensors are serialized."""


class SentSteps:
    """The `TraceProvider` of one step that the driver traces. `asker` is the replica's rank."""

    def __init__(self, questions: Questions, asker: int) -> None:
        self._ask: Ask = functools.partial(questions.ask, asker)
        self._traces: dict[int, WholeStep] = {}

    def add(self, sent: SentStep) -> WholeStep:
        return self._traces.setdefault(sent.whole.number, sent.opened())

    def numbered(self, number: int) -> WholeStep:
        return self._traces[number]

    def for_types(self, types: Types, takes_summaries: bool) -> WholeStep:
        return next(whole for whole in self._traces.values() if whole.types is types)

    def elsewhere(self, whole: WholeStep, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The driver runs it, where the user's Python and its state are."""
        return asking(self._ask, whole, node, inputs)


def asking(ask: Ask, whole: WholeStep, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Trace a call of `ask` in the op's place."""
    given = [value for tensor, value in zip(node.inputs, inputs) if tensor.dtype is not tf.resource]
    packed = tf.stack([tf.constant(b""), *map(tf.io.serialize_tensor, given)])
    call = lambda texts: [np.array(ask(whole.number, node.origin, texts[1:].tolist()), object)]
    (answers,) = bridge.call(call, [packed], [tf.TensorSpec([len(node.outputs)], tf.string)])
    return [tf.io.parse_tensor(answers[index], tensor.dtype) for index, tensor in enumerate(node.outputs)]
