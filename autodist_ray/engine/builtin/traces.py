"""A step with its communication, traced for each shape of batch."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

import tensorflow as tf

from autodist_ray.engine.builtin.batch.study import dry_trace
from autodist_ray.engine.builtin.compat import hooks
from autodist_ray.engine.builtin.data.sources import Batch, Types, emptied, types_of, zeros_of
from autodist_ray.engine.builtin.graph import rewrite
from autodist_ray.engine.builtin.graph.compiled_step import CompiledStep
from autodist_ray.engine.builtin.metrics import preserved
from autodist_ray.engine.builtin.plan import SyncPlan
from autodist_ray.engine.builtin.summaries import Summaries
from autodist_ray.engine.builtin.sync.build import Links
from autodist_ray.engine.builtin.sync.step import SyncedStep
from autodist_ray.engine.builtin.trace import normalization
from autodist_ray.engine.builtin.trace.analysis import DryStep, StepAnalysis
from autodist_ray.engine.builtin.trace.cache import TraceCache
from autodist_ray.engine.builtin.trace.tracer import Traced


class Traces:
    def __init__(
        self,
        analysis: StepAnalysis,
        dry: DryStep,
        plan: SyncPlan,
        synced: SyncedStep,
        links: Links,
        summaries: Summaries,
    ) -> None:
        self._analysis, self._dry, self._plan, self._synced, self._links = analysis, dry, plan, synced, links
        self._is_training = is_training = dry is analysis.training
        self.joins, self._summaries = dry.joins, summaries
        is_shared = dry.study.size > 1 and (dry.joins or dry.study.communicates)
        self.in_lockstep = plan.is_lockstep if is_training else is_shared
        self.assigned = self._assigned_in_step() if is_training and plan.size > 1 else []
        """The model's variables that every replica writes alike, such as a slow copy of the weights, or a counter."""
        self._runs_when_idle = bool(self.assigned) or (dry.study.communicates and self.in_lockstep and plan.size > 1)
        self._cache = TraceCache(functools.partial(self._trace, {}), dry.joins)
        self._with_summaries = TraceCache(functools.partial(self._trace, summaries.handlers()), dry.joins)
        self.compile_s: list[float] = []
        """For each shape of batch that XLA has compiled for, the seconds of its first step."""
        self._last: Batch | None = None

    def prepare(self) -> None:
        self._cache.for_types(self._dry.first_types)

    def run(self, batch: Batch) -> tuple[Traced, Sequence[tf.Tensor]]:
        cache = self._with_summaries if self._summaries.is_on else self._cache
        traced, self._last = cache.for_batch(batch), batch
        try:
            return traced, traced.run(batch.flat) or ()
        except tf.errors.InvalidArgumentError as error:
            raise self._with_its_op(error, batch) from None

    def run_idle(self) -> None:
        """The step of a replica that has no rows: it adds nothing, but stays in step with the others."""
        if not self._runs_when_idle:
            self._updates_only.run([])
            return
        # Steps are seldom written for no rows, so it runs on any, which count for nothing. But those would be gathered.
        batch = self._last or zeros_of(self._dry.first_types)
        batch = emptied(batch) if self._dry.study.record.gathers else batch
        with preserved(self._own_variables) as before:
            self._links.peers.idle_state = before
            try:
                self._cache.for_batch(batch).run(batch.flat)
            finally:
                self._links.peers.idle_state = {}

    def _with_its_op(self, error: tf.errors.OpError, batch: Batch) -> Exception:
        """Ops that run in turn do not say which of them failed, so the step is tried again without its updates."""
        if "Detected at node" in error.message or self._plan.remote:
            return error
        dry = self._analysis.again(self._dry, types_of(batch.inputs), self._plan.remote)
        written = [variable for variable in dry.traced.concrete.graph.variables if id(variable) in dry.usage.written]
        try:
            with preserved(written):
                dry.traced.concrete(*batch.inputs)
        except tf.errors.InvalidArgumentError as again:
            return again
        return error

    @functools.cached_property
    def _own_variables(self) -> list[tf.Variable]:
        in_step = self._analysis.in_step(self._dry) if self._dry.joins else self._model_variables_in_step()
        return [variable for variable in self._analysis.changed if id(variable) not in in_step]

    @functools.cached_property
    def _updates_only(self) -> Traced:
        @hooks.unconverted
        def idle() -> None:
            with hooks.handling({}):
                self._synced.idle(self._dry.traced.calls)

        return dry_trace(self._analysis.tracer, idle, ())

    def _assigned_in_step(self) -> list[tf.Variable]:
        alike, members = self._model_variables_in_step(), self._analysis.model.members
        return [m.variable for m in members if m.position in self._plan.step.assigned or id(m.variable) in alike]

    def _model_variables_in_step(self) -> set[int]:
        moving = {id(self._analysis.model.members[position].variable) for position in self._plan.step.moving}
        return moving & self._analysis.in_step(self._dry) if moving else moving

    def _trace(self, more: Mapping[str, hooks.Handler], types: Types) -> tuple[Types, Traced]:
        dry = self._dry
        if types != dry.first_types:
            dry = self._analysis.again(dry, types, self._plan.remote)
        own = dry.study.handlers(self._links.across(dry.study.size), self.in_lockstep)
        # XLA fuses for itself.
        fused = dict if dry.jit_compile else functools.partial(normalization.handlers, self._analysis.tracer.device)
        handlers = lambda: {**own(), **fused(), **more}
        traced = self._analysis.tracer.trace(
            dry.step, dry.study.types, self._synced.apply, self._synced.lookup, handlers
        )
        if dry.jit_compile or (dry.jit_compile is None and self._plan.strategy.xla and self._is_training):
            usual = None if dry.jit_compile else self._dry.first_types
            traced.run = CompiledStep(traced.concrete, self._analysis.tracer.device, usual, self.compile_s.append)
        else:
            traced.run = rewrite.sending_early(traced.concrete)
        return dry.study.types, traced
