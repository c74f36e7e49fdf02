"""Runs a step whose batch is one replica's rows: a step of the user's own, and any step under staleness or alone."""

from __future__ import annotations

import functools
from typing import Hashable

import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compat.tf_internals import FlatFunction, eager_type
from autodist_ray.compiler import ir
from autodist_ray.data.batch import Batch, Sharding, emptied, made_up, outline, types_of
from autodist_ray.model.values import preserved
from autodist_ray.runtime.analysis.dry_step import DryStep
from autodist_ray.runtime.steps.lowering import Result
from autodist_ray.runtime.steps.messages import Elsewhere, Messages, OwnMessages
from autodist_ray.runtime.steps.providers import TraceProvider
from autodist_ray.runtime.steps.traces import MAX_REMEMBERED, StepContext, Traces, propagation_key


class LocalTraces(Traces):
    is_global = False

    def __init__(self, context: StepContext, source: TraceProvider, jit: bool | None, dry: DryStep | None) -> None:
        super().__init__(context, source, jit, dry)
        self._shardings: dict[Hashable, Sharding] = {}
        self._last: Batch | None = None
        self.in_lockstep = (
            dry is not None and (dry.whole.has_collectives or bool(context.plan.sharded)) and context.plan.size > 1
        )
        if dry and not dry.split.lengths and not dry.sums:
            self._propagations[propagation_key(dry.whole, dry.split)] = dry.propagation

    def prepare(self) -> None:
        if self._dry and not self._dry.split.lengths:
            self._for(Sharding(self._source.for_types(self._dry.whole.types, False).number, None))

    def run(self, batch: Batch | None) -> Result | None:
        if batch is None:
            self._run_idle()
            return None
        self._last = batch
        return self._run(batch.sharding or self._sharding_of(batch), batch.flat)

    def _messages(self, elsewhere: Elsewhere) -> Messages:
        links = self._context.links
        if self.is_own and self._context.plan.size > 1:
            return OwnMessages(links.direct, links.weights, elsewhere)
        return Messages(None, elsewhere)

    def _sharding_of(self, batch: Batch) -> Sharding:
        key = self._context.summaries.is_on, outline(batch.inputs), *map(eager_type, batch.flat)
        if key in self._shardings:
            return self._shardings[key]
        sharding = Sharding(self._traced_for(types_of(batch.inputs)).number, None)
        # The shapes of a sparse or ragged tensor's parts do not tell its own.
        if len(self._shardings) < MAX_REMEMBERED and len(batch.flat) == len(tf.nest.flatten(batch.inputs)):
            self._shardings[key] = sharding
        return sharding

    def _run_idle(self) -> None:
        """Taking the others' update is enough, unless the step has collectives or writes what all must hold alike."""
        if not (self._dry and (self.in_lockstep or (self._trains and self._written_alike))):
            self._updates_only([])
            return
        # Steps are seldom written for no rows, so it runs on any, which count for nothing. But those would be gathered.
        batch = self._last or self._made_up
        if ir.ALL_GATHER in self._op_types:
            batch = emptied(batch)
        with preserved([each for each in self._context.analysis.changed if id(each) not in self._written_alike]):
            self._run(self._sharding_of(batch), batch.flat)

    @functools.cached_property
    def _written_alike(self) -> set[int]:
        return set(map(id, self._context.analysis.written_alike(self._dry))) if self._dry and self.is_own else set()

    @functools.cached_property
    def _op_types(self) -> set[str]:
        return {node.op for node in self._dry.whole.step.graph.walk()} if self._dry else set()

    @functools.cached_property
    def _made_up(self) -> Batch:
        """Zeros suit every table and class, but they are all masked, which Keras's path to cuDNN asserts against."""
        assert self._dry is not None
        return made_up(self._dry.first_types, any(op == "Assert" or "CudnnRNN" in op for op in self._op_types))

    @functools.cached_property
    def _updates_only(self) -> FlatFunction:
        @hooks.unconverted
        def idle() -> None:
            with hooks.handling({}):
                self._context.synced.idle(self._dry.traced.calls if self._dry else [])

        return self._context.tracer.trace(idle, (), lambda number, call: None).run
