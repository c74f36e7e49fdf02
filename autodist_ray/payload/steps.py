"""The payload of `distribute()`: a model's variables, its optimizers and its traced steps."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import sys
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import graphs
from autodist_ray.compat.keras_internals import AnyVariable
from autodist_ray.compiler.ir import Step, Tensor
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.errors import UnsupportedError
from autodist_ray.model.variables import StandIn
from autodist_ray.payload.batches import TensorBatch
from autodist_ray.payload.tables import Contents, contents_of


class State(NamedTuple):
    """A model's variables and optimizers, in place of what `model_creator` returns. Their order fixes positions."""

    variables: list[AnyVariable]
    optimizers: list[keras.Optimizer]
    rest: StandIn


class SentStep(NamedTuple):
    whole: WholeStep
    """Static lookup tables are in it as their contents. Other resources stay on the driver."""
    libraries: Sequence[str]
    """The driver's packages that may register ops."""

    def opened(self) -> WholeStep:
        step = self.whole.step
        for library in self.libraries if _unknown_ops(step) else ():
            with contextlib.suppress(ImportError):
                importlib.import_module(library)
        for op in _unknown_ops(step):
            raise UnsupportedError(f"The step uses the op {op}, which no package on this host has. Install it there.")
        step.constants = {
            key: each.as_table() if isinstance(each, Contents) else each for key, each in step.constants.items()
        }
        return self.whole


@dataclass
class Shipped:
    """A model as the hosts get it. With no `first`, it does not train."""

    state: State
    first: SentStep | None = None
    example: TensorBatch | None = None
    jit_compile: bool | None = None
    is_waited_for: bool = False
    """As in the `Steps` that will come first."""


def for_sending(whole: WholeStep) -> SentStep:
    step = whole.step
    constants = {
        key: _contents(step, key) if key.dtype is tf.resource else each for key, each in step.constants.items()
    }
    kept = dataclasses.replace(whole, step=dataclasses.replace(step, constants=constants), ops=(), traced=None)
    kept.outputs = whole.outputs.without_metrics()
    return SentStep(kept, [name for name in list(sys.modules) if name.startswith("tensorflow_") and "." not in name])


def why_it_cannot_leave(whole: WholeStep) -> str | None:
    """Only numbers and text can pass between the driver and the hosts."""
    step = whole.step
    for node in step.run_once.values():
        passed = [tensor for tensor in (*node.inputs, *node.outputs) if tensor not in step.constants]
        if any(tensor.dtype in (tf.resource, tf.variant) for tensor in passed):
            return f"the op {node.op} in its step"
    if any(tensor.dtype is tf.variant for tensor in step.graph.outputs):
        return "a dataset or a list among its results"
    return "a dataset or a list in its step" if any(key.dtype is tf.variant for key in step.constants) else None


def _unknown_ops(step: Step) -> list[str]:
    ops = {node.op for node in step.graph.walk() if not (node.runs_once or node.op.startswith("Autodist"))}
    return sorted(op for op in ops if not graphs.is_registered(op))


def _contents(step: Step, handle: Tensor) -> Contents | None:
    is_used_on_hosts = any(not node.runs_once for node in step.consumers[handle])
    return contents_of(step.constants[handle]) if is_used_on_hosts else None
