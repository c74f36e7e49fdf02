"""Provides the whole-batch trace of a step: from the replica's own model, or from the driver."""

from __future__ import annotations

import dataclasses
import functools
from typing import Collection, Protocol, Sequence

import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.compiler.ir import Node, Types
from autodist_ray.compiler.partition.placements import Rows
from autodist_ray.compiler.partition.split import Split
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep, WholeTracer
from autodist_ray.data.batch import rows_of_types
from autodist_ray.model.variables import ModelVariables
from autodist_ray.protocol.job import Models
from autodist_ray.runtime.steps import joining
from autodist_ray.runtime.steps.lowering import placements_of


class TraceProvider(Protocol):
    def numbered(self, number: int) -> WholeStep:
        """An earlier trace."""

    def for_types(self, types: Types, takes_summaries: bool) -> WholeStep:
        """For a batch that the replicas have read themselves."""

    def elsewhere(self, whole: WholeStep, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
        """As `Exchanges.elsewhere`."""


class TracedHere:
    """The `TraceProvider` of a model that `model_creator` made on this host."""

    def __init__(self, tracer: WholeTracer, settings: TraceSettings) -> None:
        self.tracer, self._settings = tracer, settings

    def numbered(self, number: int) -> WholeStep:
        return self.tracer.traces[number]

    def for_types(self, types: Types, takes_summaries: bool = False) -> WholeStep:
        return self.tracer.for_types(types, dataclasses.replace(self._settings, takes_summaries=takes_summaries))

    def elsewhere(self, whole: WholeStep, node: Node, inputs: Sequence[tf.Tensor]) -> None:
        return None

    def widen_row_state(self, own: Types, models: Sequence[Models]) -> bool:
        """For a model that was built for one replica's batch, as a stateful RNN is. False if it has no such state.

        From now on it is traced as if that state held the rows of the joined batch.
        """
        whole, rows = self.tracer.trace(own, self._settings), rows_of_types(own)
        split: Split = joining.assumed([own])[1]
        propagation = placements_of(whole, split._replace(lengths=((2,),) * len(split.lengths)), (), False)
        placement_of = lambda write: propagation.facts[write.inputs[-1]].placement
        by_rows = lambda write: isinstance(rows := placement_of(write), Rows) and rows.axis == 0
        inventory = ModelVariables(models)
        stateful = [layer for layer in inventory.layers if getattr(layer, "stateful", False)]
        states = {
            id(keras_internals.raw(x)) for layer in stateful for x in tf.nest.flatten(getattr(layer, "states", []))
        }
        found: Collection[int] = states | {
            id(whole.step.variables[handle])
            for handle, writes in whole.step.writers().items()
            if all(map(by_rows, writes))
        }
        members = [
            each for each in inventory.members if id(each.variable) in found and each.variable.shape[:1] == [rows]
        ]
        widened = functools.partial(keras_internals.with_rows, [each.wrapper for each in members], stateful)
        if members:
            self.tracer.around = lambda types: widened(rows_of_types(types))
        return bool(members)
