"""Times the user's step for `Auto`. It uses up no data and changes no variable."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
import timeit
from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.autotune.hardware import finish, seconds_of
from autodist_ray.compat import hooks, tf_internals
from autodist_ray.compiler.ir import Nest
from autodist_ray.compiler.trace.tracer import ApplyCall, OnLookup, Traced
from autodist_ray.compiler.xla import rewrite
from autodist_ray.data.batch import Batch
from autodist_ray.model import introspect, tables, variable_files
from autodist_ray.model.arrays import static_bytes
from autodist_ray.model.values import preserved
from autodist_ray.protocol.messages import TableRows
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.sync.lookups import as_rows_of, read_and_indexed

Inputs = Sequence[tf.Tensor]
_XLA_TURNS = 9
_STAND_IN_ROWS = 1024


class GradientsOnly:
    """A replica's step without its updates. Tracing takes long, so a host's other replicas run this one's too.

    Call its methods inside `unchanged`. They take the `inputs_for` a replica's first few batches.
    """

    def __init__(self, analysis: StepAnalysis) -> None:
        self._analysis = analysis
        self._step, self._types = analysis.training.lowering.function, analysis.training.lowering.types
        self._ids: dict[str, tf.Tensor] = {}
        self._may_compile = analysis.training.jit_compile is None

    def unchanged(self) -> contextlib.AbstractContextManager[Mapping[int, np.ndarray]]:
        analysis = self._analysis
        kept = [*analysis.changed, *(analysis.model.members[at].variable for at in analysis.info.assigned)]
        return preserved([*kept, *(v for each in analysis.optimizers for v in introspect.control_state(each).values())])

    def inputs_for(self, batches: Sequence[Batch]) -> list[Inputs]:
        fitting = [inputs for inputs in map(self._analysis.training.trial_inputs, batches) if inputs is not None]
        # A pass may end with a smaller batch. Any more shapes would each be compiled for.
        self._may_compile &= not fitting or len(batches) - len(fitting) <= 1
        return fitting

    def rows(self, batches: Sequence[Inputs]) -> TableRows | None:
        """None if there is no batch that it can try the step on."""
        try:
            found = [self._traced.run(batch) for batch in batches]
        except tf.errors.OpError:
            training = self._analysis.training
            if not (training.is_global or training.whole.step.run_once):
                raise
            # What stands in for the other replicas, or for the user's Python, may not suit the step.
            return None
        if not found:
            return None
        return {name: [np.unique(outputs[i].numpy()) for outputs in found] for i, name in enumerate(self._ids)}

    def seconds(self, batch: Inputs) -> float:
        return seconds_of(lambda: self._traced.run(batch), 0.3, 100)

    def compile(self, batch: Inputs) -> float:
        """The seconds that XLA takes, which are infinite if it may not or cannot compile the step."""
        start = time.perf_counter()
        with contextlib.suppress(tf.errors.OpError):
            if self._may_compile:
                self._compiled(batch)
                return time.perf_counter() - start
        return math.inf

    def compiled_fraction(self, batch: Inputs) -> float:
        """After `compile`: the step's time with XLA, over that without. They take turns."""

        def timed(run: tf_internals.FlatFunction) -> float:
            return timeit.timeit(lambda: finish(lambda: run(batch)), number=1)

        return statistics.median(timed(self._compiled) / timed(self._traced.run) for _ in range(_XLA_TURNS))

    @functools.cached_property
    def _compiled(self) -> tf_internals.FlatFunction:
        return rewrite.compiled(self._traced.concrete, self._analysis.tracer.device)

    @functools.cached_property
    def _traced(self) -> Traced:
        analysis = self._analysis
        gradients: list[tf.Tensor] = []

        def keep(index: int, call: ApplyCall) -> None:
            keys_a_row = analysis.info.calls[index].keys_a_row
            for place, (gradient, variable) in enumerate(zip(() if call.is_nested else call.gradients, call.variables)):
                member = analysis.model.find(variable)
                if gradient is not None and isinstance(gradient, tf.IndexedSlices) and member:
                    self._ids[member.name], gradient = gradient.indices // keys_a_row.get(place, 1), gradient.values
                gradients.append(gradient)

        @hooks.unconverted
        def gradients_only(*batch: Nest) -> Nest:
            self._step(*batch)
            return list(self._ids.values()), gradients

        return analysis.tracer.trace(gradients_only, self._types, keep, _lookups(analysis))


def _lookups(analysis: StepAnalysis) -> OnLookup:
    """A few rows stand in for an unallocated table, unless every replica will need a copy of it anyway."""
    info, members, stand_ins = analysis.info, analysis.model.members, {}
    for position, first_rows in info.first_rows.items():
        if info.is_table(position) and position not in info.read_whole:
            stand_ins[id(members[position].variable)] = tf.constant(first_rows.between(0, _STAND_IN_ROWS))
        else:
            analysis.model.sharded[position].fill_if_unallocated()
    swept = {id(members[position].variable) for position in info.swept}

    def look_up(variable: tf.Variable, ids: tf.Tensor) -> tf.Tensor | None:
        if id(variable) in stand_ins:
            return as_rows_of(variable, ids, tf.gather(stand_ins[id(variable)], ids % _STAND_IN_ROWS))
        return read_and_indexed(swept, variable, ids)

    return look_up


def held_bytes(analysis: StepAnalysis) -> int:
    """Of the variables and optimizer state that the cost model counts, what this replica has already made."""
    slots = [slot for optimizer in analysis.optimizers for _, _, slot in introspect.slot_state(optimizer)]
    made = [*slots, *(member.variable for member in analysis.model.members)]
    return sum(static_bytes(each) for each in made if not (tables.is_unallocated(each) or variable_files.has(each)))
