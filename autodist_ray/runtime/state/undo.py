"""Rolls back what a step has changed before it failed.

Usually that is little: a step fails before its one exchange, and nobody updates without it. Keeping a variable's old
value makes the step write a copy, so the weights are kept only where they could be left half updated.
"""

from __future__ import annotations

from collections import deque
from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat import keras_internals, tf_internals
from autodist_ray.compiler import usage
from autodist_ray.model.randomness import is_seed
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.state.bindings import Binding
from autodist_ray.runtime.state.replica_state import ReplicaVariables
from autodist_ray.runtime.sync.plan import SyncPlan

# Of tables and sharded variables. With more, a second copy might not fit.
_MAX_LARGE_BYTES = 16 << 20


class Undo:
    def __init__(
        self, analysis: StepAnalysis, plan: SyncPlan, variables: ReplicaVariables, bindings: Sequence[Binding]
    ) -> None:
        step, members = plan.step, analysis.model.members
        fails_late = usage.checks_beside_the_gradients(analysis.training.whole.step)
        is_in_parts = (
            fails_late or len(step.calls) > 1 or any(call.is_nested for call in step.calls) or bool(step.assigned)
        )
        large_bytes = sum(
            entry.nbytes for at, entry in enumerate(step.variables) if step.is_table(at) or at in plan.sharded
        )
        self._is_full = is_in_parts and not plan.served and large_bytes <= _MAX_LARGE_BYTES
        # No counter tells whether a write has happened.
        self._cannot_tell = bool(step.assigned and plan.sharded) and not self._is_full
        kept = [
            variables.holder_of(at) for at in sorted(step.moving) if plan.is_global or not is_seed(members[at].variable)
        ]
        self._counters: list[tf.Variable] = []
        if self._is_full:
            kept = list({id(binding.variable): binding.variable for binding in bindings}.values())
        elif is_in_parts and plan.is_lockstep:
            self._counters = [keras_internals.raw(keras_internals.counter(each)) for each in analysis.optimizers]
        self._variables = [*self._counters, *kept]
        self._read = (
            tf_internals.compiled(lambda: [v.value() for v in self._variables], ()) if self._variables else None
        )
        self._is_lockstep = plan.is_lockstep
        # When one replica fails after the exchange, the others have finished that step and begun the next.
        self._before: deque[tuple[int, Sequence[tf.Tensor]]] = deque(maxlen=1 + (fails_late and self._is_full))

    def remember(self, done: int) -> None:
        """Before each step."""
        if self._read:
            if not done:
                self._before.clear()
            self._before.append((done, self._read([])))

    def roll_back(self, done: int, target: int) -> bool:
        """From `done` steps and perhaps a part of another, to `target` steps. Returns whether that was possible."""
        if not self._is_lockstep:
            target = done
        values = dict(self._before).get(target)
        if self._cannot_tell or (done != target and not (self._is_full and values)):
            return False
        if any(not np.array_equal(counter, before) for counter, before in zip(self._counters, values or ())):
            return False
        for variable, before in zip(self._variables, values or ()):
            variable.assign(before)
        return True
