"""The only way from a traced step into Python. It copies as little as TensorFlow allows."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.schedule import EARLY_BYTES
from autodist_ray.comm.work import Work
from autodist_ray.compiler.xla import names
from autodist_ray.model.arrays import COPY_BYTES, static_bytes, view


def call(
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
    name: str | None = None,
) -> list[tf.Tensor]:
    """Run `function(*arrays)` at each step. Aligned results become tensors without a copy.

    TensorFlow runs such calls in the order in which they were traced.
    """

    def run(*arrays: np.ndarray) -> Sequence[np.ndarray | np.bool_] | np.ndarray | np.bool_:
        # The op needs an output even when `specs` is empty. TensorFlow takes a single one without a list around it.
        results = function(*map(np.asarray, arrays))
        return list(results) if len(specs) > 1 else results[0] if specs else np.True_

    dtypes = [spec.dtype for spec in specs] or [tf.bool]
    outputs = tf.nest.flatten(tf.numpy_function(run, list(inputs), dtypes, name=name))[: len(specs)]
    for output, spec in zip(outputs, specs):
        output.set_shape(spec.shape)
    return outputs


def hand_over(function: Callable[..., None], inputs: Sequence[tf.Tensor], cpu: str, name: str | None = None) -> None:
    """Run `function(*arrays)` at each step, with large inputs not copied."""

    def copied(*arrays: np.ndarray) -> list[np.ndarray]:
        function(*arrays)
        return []

    @tf.autograph.experimental.do_not_convert
    def viewed(*tensors: tf.Tensor) -> None:
        function(*map(view, tensors))

    # `numpy_function` copies its inputs, and `py_function` its outputs; the second also costs more a call.
    if sum(map(static_bytes, inputs)) <= COPY_BYTES:
        call(copied, inputs, [], name)
    else:
        with tf.device(cpu):
            tf.py_function(viewed, list(inputs), [], name=name)


@dataclass
class Pending:
    """A wait that has not been traced yet, so that it can share one call with others."""

    send: Callable[..., Work[Sequence[np.ndarray]]] | None = None
    """Runs at each step, on the values of `inputs`. With None, `outputs` are there from the start."""
    inputs: Sequence[tf.Tensor] = ()
    specs: Sequence[tf.TensorSpec] = ()
    outputs: Sequence[tf.Tensor] = ()
    then: Sequence[Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]] = ()
    """Each is traced after the wait, and makes new `outputs` of the last."""

    def followed_by(self, *functions: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]) -> Pending:
        return replace(self, then=(*self.then, *functions))


def sent_early(pending: Pending, cpu: str, name: str | None = names.SEND) -> Pending:
    """Trace its sending now, to run as soon as its inputs are made. What is returned only waits."""
    send, started = pending.send, []
    assert send is not None
    hand_over(lambda *arrays: started.append(send(*arrays)), pending.inputs, cpu, name)
    return replace(pending, send=started.pop, inputs=())


def sent_early_if_large(pending: Pending, cpu: str) -> Pending:
    """Small inputs share the call that waits. Their shapes must be static, for all replicas to decide alike."""
    return sent_early(pending, cpu) if sum(map(static_bytes, pending.inputs)) > EARLY_BYTES else pending


def wait_together(everything: Sequence[Pending]) -> None:
    """Trace one call that sends for all and then waits for all, and fill in their `outputs`."""
    waiting = [pending for pending in everything if pending.send]
    senders = [(pending.send, len(pending.inputs)) for pending in everything if pending.send]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        given = iter(arrays)
        works = [send(*itertools.islice(given, count)) for send, count in senders]
        return [array for work in works for array in work.wait()]

    if waiting:
        outputs = iter(call(run, [x for p in waiting for x in p.inputs], [x for p in waiting for x in p.specs]))
        for pending in waiting:
            pending.outputs = list(itertools.islice(outputs, len(pending.specs)))
    for pending in everything:
        for function in pending.then:
            pending.outputs = function(pending.outputs)
