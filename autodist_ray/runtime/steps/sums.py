"""A step's metric variables. While steps run, each replica adds up its own terms, so they cost no collective."""

from __future__ import annotations

from typing import Callable, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import total_of
from autodist_ray.compiler import usage
from autodist_ray.compiler.ir import Step
from autodist_ray.compiler.usage import Update
from autodist_ray.model.values import get_value, set_value

_FOLDS: Mapping[Update, Callable[[Sequence[np.ndarray]], np.ndarray]] = {
    Update.ADD: total_of,
    Update.MAX: lambda terms: np.max(terms, axis=0),
    Update.MIN: lambda terms: np.min(terms, axis=0),
    Update.OTHER: lambda terms: np.mean(terms, axis=0),
}
_DTYPES = (tf.float32, tf.float64, tf.int32, tf.int64)


class Sums:
    """Merges the replicas' copies of those `metrics` that a step writes.

    Between chunks every replica has the merged values: call `open` before one, and `fold` after it. A step of the
    user's own may look at its replica's values, so its logs take `merged` and leave the variables as they are.

    A step that `is_global` writes alike whatever it does not add to. Otherwise the other metric variables are merged
    too: as a maximum, a minimum, or else a mean.
    """

    def __init__(self, step: Step, metrics: Iterable[tf.Variable], is_global: bool) -> None:
        known = {id(each) for each in metrics if each.shape.is_fully_defined()}
        updates = usage.updates(step) if known else {}
        self.variables: list[tf.Variable] = []
        for handle, variable in step.variables.items():
            update = updates.get(id(variable)) if id(variable) in known else None
            can_be_terms = variable.dtype in _DTYPES and all(
                x.op in usage.ON_TERMS for x in step.consumers.get(handle, ())
            )
            if (update is Update.ADD and can_be_terms) if is_global else update in _FOLDS:
                self.variables.append(variable)
        self._updates = [updates[id(variable)] for variable in self.variables]
        added = [variable for variable in self.variables if updates[id(variable)] is Update.ADD]
        self._zeros = {id(variable): tf.zeros(variable.shape, variable.dtype) for variable in added}
        self.ids = frozenset(self._zeros)
        """Of the variables that are added to."""
        self.is_open = False

    def open(self, rank: int) -> None:
        if rank and not self.is_open:
            for variable in self.variables:
                if id(variable) in self._zeros:
                    set_value(variable, self._zeros[id(variable)])
        self.is_open = True

    def terms(self) -> list[np.ndarray]:
        """This replica's values, in dtypes that can travel."""
        return [np.asarray(get_value(x).numpy(), None if x.dtype in _DTYPES else np.float64) for x in self.variables]

    def merged(self, by_rank: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """From every replica's `terms`."""
        given = zip(self.variables, self._updates, zip(*by_rank))
        return [np.array(_FOLDS[update](terms)).astype(each.dtype.as_numpy_dtype) for each, update, terms in given]

    def fold(self, collectives: Collectives) -> None:
        """All replicas call it together."""
        if self.is_open and self.variables and collectives.size > 1:
            for variable, value in zip(self.variables, self.merged(collectives.all_gather(self.terms()).wait())):
                set_value(variable, value)
        self.is_open = False

    def fold_so_far(self, collectives: Collectives) -> None:
        """Within a chunk. All replicas call it together."""
        if self.is_open:
            self.fold(collectives)
            self.open(collectives.rank)
