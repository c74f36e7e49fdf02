"""A step's metric variables. While steps run, each replica adds up its own terms, so they cost no exchange."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import total_of
from autodist_ray.compiler.ir import Node, Step, Tensor
from autodist_ray.runtime.metrics import get_value, set_value

Fold = Callable[[Sequence[np.ndarray]], np.ndarray]
_FOLDS: Mapping[str, Fold] = {
    **dict.fromkeys(("Add", "AddV2", "AssignAddVariableOp", "AssignSubVariableOp"), total_of),
    "Maximum": lambda terms: np.max(terms, axis=0),
    "Minimum": lambda terms: np.min(terms, axis=0),
}
_DTYPES = (tf.float32, tf.float64, tf.int32, tf.int64)


class Sums:
    """Between chunks every replica has the whole values. Call `open` before one, and `fold` after it.

    Where the replicas' batches are `joined`, every other variable is written alike. Where not, the other metric
    variables are folded too: as a maximum, a minimum, or else a mean.
    """

    def __init__(self, step: Step, metrics: Sequence[tf.Variable], joined: bool) -> None:
        known = {id(each) for each in metrics if each.shape.is_fully_defined() and each.dtype in _DTYPES}
        writers = {handle: nodes for handle, nodes in step.writers().items() if id(step.variables[handle]) in known}
        folds = [(step.variables[handle], _fold_of(step, handle, nodes)) for handle, nodes in writers.items()]
        self._folds = [(variable, fold) for variable, fold in folds if fold is total_of or not joined]
        self._zeros = {id(each): tf.zeros(each.shape, each.dtype) for each, fold in folds if fold is total_of}
        self.is_open = False

    @property
    def ids(self) -> frozenset[int]:
        return frozenset(self._zeros)

    def open(self, rank: int) -> None:
        if rank and not self.is_open:
            for variable in (variable for variable, _ in self._folds if id(variable) in self._zeros):
                set_value(variable, self._zeros[id(variable)])
        self.is_open = True

    def fold(self, collectives: Collectives) -> None:
        """All replicas call it together."""
        if self.is_open and self._folds and collectives.size > 1:
            sent = collectives.all_gather([np.asarray(get_value(each).numpy()) for each, _ in self._folds]).wait()
            for (variable, fold), terms in zip(self._folds, zip(*sent)):
                set_value(variable, np.array(fold(terms), terms[0].dtype))
        self.is_open = False

    def fold_so_far(self, collectives: Collectives) -> None:
        """Within a chunk. All replicas call it together."""
        if self.is_open:
            self.fold(collectives)
            self.open(collectives.rank)


def only_added_to(step: Step) -> list[tf.Variable]:
    is_added = lambda handle, write: _kind_of(step, handle, write) in ("Add", "AddV2", "AssignAddVariableOp")
    writers = step.writers().items()
    return [step.variables[handle] for handle, writes in writers if all(is_added(handle, each) for each in writes)]


def _kind_of(step: Step, handle: Tensor, write: Node) -> str:
    """The op that makes a variable's new value from its old one, if there is one; else the write's own."""
    update = step.producers.get(write.inputs[-1])
    if write.op != "AssignVariableOp" or update is None:
        return write.op
    reads = [step.producers.get(tensor) for tensor in update.inputs]
    is_of_old = any(read and read.op == "ReadVariableOp" and read.inputs[0] is handle for read in reads)
    return update.op if is_of_old else write.op


def _fold_of(step: Step, handle: Tensor, writers: Sequence[Node]) -> Fold:
    found = {_FOLDS.get(_kind_of(step, handle, write)) for write in writers}
    return (found.pop() if len(found) == 1 else None) or (lambda terms: np.mean(terms, axis=0))
