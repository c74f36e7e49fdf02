"""Runs a step of the user's own, traced with its communication for each shape of batch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Mapping, NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.compat import hooks
from autodist_ray.compat.tf_internals import FlatFunction
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.trace import normalization
from autodist_ray.compiler.trace.crossing import Crossing
from autodist_ray.compiler.trace.outputs import Outputs
from autodist_ray.compiler.trace.tracer import ApplyCall, Traced, Tracer
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.compiler.walk import all_nodes
from autodist_ray.compiler.xla import rewrite
from autodist_ray.compiler.xla.compiled_step import CompiledStep
from autodist_ray.runtime.analysis.dry_steps import DryStep
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.data.batch import Batch, emptied, made_up, types_of
from autodist_ray.runtime.metrics import preserved
from autodist_ray.runtime.steps.cache import TraceCache
from autodist_ray.runtime.summaries import Summaries
from autodist_ray.runtime.sync.build import Links
from autodist_ray.runtime.sync.plan import SyncPlan
from autodist_ray.runtime.sync.step import SyncedStep


@dataclass(frozen=True)
class StepContext:
    """What a replica's traces are made with."""

    analysis: StepAnalysis
    plan: SyncPlan
    synced: SyncedStep
    links: Links
    summaries: Summaries

    @property
    def tracer(self) -> Tracer:
        return self.analysis.tracer

    def can_run(self, whole: WholeStep) -> bool:
        """Not if it needs all of a table that only owners hold, or writes a variable that is updated elsewhere."""
        step, plan, position = whole.step, self.plan, lambda variable: self.analysis.model.position(variable)
        lookups = {node for node in step.graph.nodes if node.op == "ResourceGather"}
        for handle, variable in step.variables.items():
            if position(variable) in plan.remote and not lookups.issuperset(step.consumers[handle]):
                return False
        written = [at for at in map(position, whole.written) if at is not None]
        return not any(at in plan.split or any(each.owner or each.runs for each in plan.shards[at]) for at in written)


class Result(NamedTuple):
    outputs: Outputs
    tensors: Sequence[tf.Tensor]


def updates_only(context: StepContext, calls: Sequence[ApplyCall]) -> FlatFunction:
    """The step of a replica that has no rows, and need not run the user's code."""

    @hooks.unconverted
    def idle() -> None:
        with hooks.handling({}):
            context.synced.idle(calls)

    return context.tracer.trace(idle, (), lambda number, call: None).run


class OwnTraces:
    joins = weighs_rows = False

    def __init__(self, context: StepContext, dry: DryStep) -> None:
        self._context, self._analysis, self._dry, self._plan = context, context.analysis, dry, context.plan
        self._is_training = is_training = dry is context.analysis.training
        communicates = dry.marks.crosses and context.plan.size > 1
        self.in_lockstep = context.plan.is_lockstep if is_training else communicates
        self.assigned = self._assigned_in_step() if is_training and context.plan.size > 1 else []
        """The model's variables that every replica writes alike, such as a slow copy of the weights, or a counter."""
        self._runs_when_idle = bool(self.assigned) or (communicates and self.in_lockstep)
        self._cache = TraceCache(functools.partial(self._trace, {}))
        self._with_summaries = TraceCache(functools.partial(self._trace, context.summaries.handlers()))
        self.compile_s: list[float] = []
        """For each shape of batch that XLA has compiled for, the seconds of its first step."""
        self._last: Batch | None = None

    def prepare(self) -> None:
        self._cache.for_types(self._dry.first_types)

    def run(self, batch: Batch) -> Result:
        cache = self._with_summaries if self._context.summaries.is_on else self._cache
        traced, self._last = cache.for_batch(batch), batch
        try:
            return Result(traced.outputs, traced.run(batch.flat) or ())
        except tf.errors.InvalidArgumentError as error:
            raise self._with_its_op(error, batch) from None

    def run_idle(self) -> None:
        """The step of a replica that has no rows: it adds nothing, but stays in step with the others."""
        if not self._runs_when_idle:
            self._updates_only([])
            return
        # Steps are seldom written for no rows, so it runs on any, which count for nothing. But those would be gathered.
        batch = self._last or self._made_up
        batch = emptied(batch) if self._dry.marks.gathers else batch
        with preserved(self._own_variables):
            self._cache.for_batch(batch).run(batch.flat)

    @functools.cached_property
    def _made_up(self) -> Batch:
        """Zeros suit every table and class, but they are all masked, which Keras's path to cuDNN asserts against."""
        nodes = all_nodes(self._dry.traced.concrete.graph.as_graph_def())
        return made_up(self._dry.first_types, any(node.op == "Assert" or "CudnnRNN" in node.op for node in nodes))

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
        in_step = self._model_variables_in_step()
        return [variable for variable in self._analysis.changed if id(variable) not in in_step]

    @functools.cached_property
    def _updates_only(self) -> FlatFunction:
        return updates_only(self._context, self._dry.traced.calls)

    def _assigned_in_step(self) -> list[tf.Variable]:
        alike, members = self._model_variables_in_step(), self._analysis.model.members
        return [m.variable for m in members if m.position in self._plan.step.assigned or id(m.variable) in alike]

    def _model_variables_in_step(self) -> set[int]:
        moving = {id(self._analysis.model.members[position].variable) for position in self._plan.step.moving}
        return moving & self._analysis.in_step(self._dry) if moving else moving

    def _trace(self, more: Mapping[str, hooks.Handler], types: Types) -> Traced:
        dry, context = self._dry, self._context
        if types != dry.first_types:
            dry = self._analysis.again(dry, types, self._plan.remote)
        # XLA fuses for itself.
        fused = dict if dry.jit_compile else functools.partial(normalization.handlers, context.tracer.device)
        handlers = lambda: {**Crossing(context.links.across(), self._plan.size).handlers(), **fused(), **more}
        traced = context.tracer.trace(dry.step, types, context.synced.apply, context.synced.lookup, handlers)
        if dry.jit_compile or (dry.jit_compile is None and self._plan.strategy.xla and self._is_training):
            usual = None if dry.jit_compile else self._dry.first_types
            traced.run = CompiledStep(traced.concrete, context.tracer.device, usual, self.compile_s.append)
        else:
            traced.run = rewrite.sending_early(traced.concrete)
        return traced
