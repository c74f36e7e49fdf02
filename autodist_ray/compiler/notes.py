"""What was seen while TensorFlow traced a script's function, and that the graph alone does not show.

A script's function is traced once, by TensorFlow, and the graph stays one that the driver can run. So an optimizer's
update is in it, op by op. A note says which ops those are, so that `capture.py` can put one node in their place, to
which a strategy applies. With no note, or one that is not taken, they are ops like any others, with the same answer.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Collection, Mapping

import keras
import tensorflow as tf

from autodist_ray.compat.keras_internals import Attributes
from autodist_ray.compiler.ir import OptimizerCall

GRADIENTS_MARK = "autodist_update"
"""The name of the op whose inputs are an optimizer call's gradients."""


@dataclass(frozen=True)
class Update:
    """One outermost call of a Keras optimizer."""

    call: OptimizerCall
    ops: Collection[tf.Operation]
    """All that the call has added to the graph."""
    gradients: Collection[tf.Operation]
    """The ops that make its gradients."""
    settings: Mapping[keras.Optimizer, Attributes]
    """The Python values that those ops hold as constants."""

    def is_self_contained(self, outputs: Collection[tf.Tensor]) -> bool:
        """Whether it takes only its gradients and variables, and leaves no tensor to the graph with these outputs."""
        made = [tensor for op in self.ops if op.type not in ("Const", "Placeholder") for tensor in op.outputs]
        if any(user not in self.ops for tensor in made for user in tensor.consumers()):
            return False
        if any(tensor.op in self.ops and tensor.op.type != "Const" for tensor in outputs):
            return False
        taken = (tensor for op in self.ops for tensor in op.inputs if tensor.dtype is not tf.resource)
        return all(self._is_own(tensor.op) for tensor in taken)

    def _is_own(self, op: tf.Operation) -> bool:
        return op in self.gradients or op.type == "Const" or (op in self.ops and op.type != "Placeholder")


@dataclass
class Notes:
    """Of one graph."""

    updates: dict[tf.Operation, Update] = field(default_factory=dict)
    """By their marks."""
    local_state: list[tf.Variable] = field(default_factory=list)
    """As in `WholeStep`."""
    needs_cpus: bool = False
    """Whether it has an op whose results mean something else on a GPU."""


def notes_of(graph: tf.Graph) -> Notes:
    if not hasattr(graph, "autodist_notes"):
        graph.autodist_notes = Notes()
    return graph.autodist_notes
