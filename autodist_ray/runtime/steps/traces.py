"""Runs a step on one replica. Each trace of it is lowered once for each way of splitting a batch.

Every step runs this way. The two subclasses differ in what the batch is: under `GlobalTraces` it is the replicas' rows
joined, and under `LocalTraces` one replica's rows.
"""

from __future__ import annotations

import abc
import functools
import re
from dataclasses import dataclass
from typing import Hashable, Sequence

import tensorflow as tf

from autodist_ray.common import tracebacks
from autodist_ray.compat import hooks
from autodist_ray.compat.tf_internals import ConcreteFunction, FlatFunction
from autodist_ray.compiler import usage
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.compiler.partition.propagate import Propagation
from autodist_ray.compiler.partition.split import Split
from autodist_ray.compiler.trace.tracer import ApplyCall, Traced, Tracer
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.compiler.xla import rewrite
from autodist_ray.compiler.xla.compiled_step import CompiledStep
from autodist_ray.data.batch import Batch, Sharding
from autodist_ray.errors import TrainingError, UnsupportedError
from autodist_ray.model.values import preserved
from autodist_ray.runtime.analysis.dry_step import DryStep
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.steps.lowering import Lowering, Result, has_static_rows, on_slices, placements_of, unsplit
from autodist_ray.runtime.steps.messages import Elsewhere, Messages
from autodist_ray.runtime.steps.providers import TraceProvider
from autodist_ray.runtime.summaries import Summaries
from autodist_ray.runtime.sync.build import Links
from autodist_ray.runtime.sync.plan import SyncPlan
from autodist_ray.runtime.sync.slice_collectives import SliceCollectives
from autodist_ray.runtime.sync.step import SyncedStep

MAX_REMEMBERED = 1000
_MAX_STATIC = 4
_ORIGIN = re.compile(r"_n(\d+)\b(?!/)")
"""The end of an emitted op's name. A layer's name, which may look the same, is followed by a slash."""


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

    def can_run(self, whole: WholeStep, is_own: bool = False) -> bool:
        """Not if it needs all of a table that only owners hold, or writes a variable that is updated elsewhere."""
        plan, positions = self.plan, self.analysis.positions
        if positions(usage.read_whole(whole.step)) & plan.remote:
            return False
        written = positions(whole.writes)
        if written & plan.sharded and (is_own or written & plan.sharded & positions(usage.out_of_reach(whole.step))):
            return False
        return not any(
            at in plan.split - plan.sharded or any(each.owner or each.runs for each in plan.shards[at])
            for at in written
        )


@dataclass(frozen=True)
class _Ready:
    lowering: Lowering
    run: FlatFunction


class Traces(abc.ABC):
    """`dry` is the step that the plan was made for. A step that the driver has added since has none."""

    is_global: bool
    in_lockstep: bool
    """Whether the step has collectives of its own, so that every replica must run it each time."""

    def __init__(self, context: StepContext, source: TraceProvider, jit: bool | None, dry: DryStep | None) -> None:
        self.compile_s: list[float] = []
        """For each shape of batch that XLA has compiled for, the seconds of its first step."""
        self.is_own = dry is not None and dry.is_own
        self._context, self._source, self._jit, self._dry = context, source, jit, dry
        self._trains = dry is context.analysis.training
        self._sums: frozenset[int] = frozenset()
        self._defers = False
        self._propagations: dict[Hashable, Propagation] = {}
        self._on_slices: dict[Hashable, tuple[WholeStep, Propagation]] = {}
        self._ready: dict[Hashable, _Ready] = {}
        self._by_sharding: dict[Sharding, _Ready] = {}
        self._balance = 0
        self.used: frozenset[int] = frozenset()
        """The `id`s of the lowered steps that have run."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Lower the step for the first batch, if its shapes are known."""

    @abc.abstractmethod
    def run(self, batch: Batch | None) -> Result | None:
        """With no batch, the replica is idle: it adds nothing, but stays in step with the others."""

    def follow(self, balance: int) -> None:
        """When `Steps.balance` changes, the ways in which batches were split will not come again."""
        if balance != self._balance:
            self._balance, self._ready, self._by_sharding = balance, {}, {}

    @abc.abstractmethod
    def _messages(self, elsewhere: Elsewhere) -> Messages:
        """For one lowering."""

    def _of_all_replicas(self, numbers: list[int]) -> list[int]:
        """As `Lowering.traced_safely` takes it."""
        return numbers

    def _run(self, sharding: Sharding, flat: Sequence[tf.Tensor]) -> Result:
        ready = self._by_sharding.get(sharding) or self._for(sharding)
        if id(ready) not in self.used:
            self.used |= {id(ready)}
        inputs = ready.lowering.inputs(flat, sharding.split) if sharding.split else flat
        try:
            return Result(ready.lowering, ready.run(inputs) or ())
        except tf.errors.InvalidArgumentError as error:
            raise self._explained(error, ready.lowering, inputs) from None

    def _traced_for(self, types: Types) -> WholeStep:
        """For a batch that the replicas have read themselves. Python may take another path for another shape."""
        whole, dry = self._source.for_types(types, self._context.summaries.is_on), self._dry
        if dry is None or whole is dry.whole:
            return whole
        if dry.is_own:
            self._context.analysis.check_writes(dry, whole)
        is_alike = whole.calls_as(dry.whole) if dry.is_own else whole.does_as(dry.whole)
        if not (is_alike and self._context.can_run(whole, not dry.is_global)):
            raise UnsupportedError(
                "For a batch of another shape, the step calls its optimizers, writes its variables or reads a sharded "
                "table differently. It must do the same for every batch."
            )
        return whole

    def _for(self, sharding: Sharding) -> _Ready:
        whole = self._source.numbered(sharding.trace)
        split = sharding.split or unsplit(whole)
        key = propagation_key(whole, split)
        if key not in self._propagations:
            self._propagations[key] = placements_of(whole, split, self._sums, is_gpu(self._context.tracer.device))
        if key not in self._on_slices:
            stored = self._context.synced.stored
            self._on_slices[key] = on_slices(whole, split, self._propagations[key], stored, self.is_global)
        whole, propagation = self._on_slices[key]
        statics = [each[1] for each in self._ready if isinstance(each, tuple) and each[0] is propagation]
        is_static = has_static_rows(propagation) and (split.lengths in statics or len(statics) < _MAX_STATIC)
        # The same on every replica, so that all lower a step at the same time.
        wanted = propagation, split.lengths if is_static else None
        if wanted not in self._ready:
            self._ready[wanted] = self._lower(whole, split, propagation, is_static)
        if len(self._by_sharding) < MAX_REMEMBERED:
            self._by_sharding[sharding] = self._ready[wanted]
        return self._ready[wanted]

    def _lower(self, whole: WholeStep, split: Split, propagation: Propagation, is_static: bool) -> _Ready:
        context = self._context
        reach = context.links.in_graph if self.is_global and self._trains else context.links.direct

        def messages() -> Messages:
            made = self._messages(functools.partial(self._source.elsewhere, whole))
            made.slices = SliceCollectives(reach, self._trains, self.is_global)
            return made

        def apply(number: int, call: ApplyCall) -> None:
            context.synced.apply(whole.first_call + number, call)

        def trace(lowering: Lowering) -> Traced:
            handlers = context.summaries.handlers
            return context.tracer.trace(lowering.function, lowering.types, apply, context.synced.lookup, handlers)

        first = Lowering(whole, split, propagation, messages(), is_static, self._defers)
        lowering, traced = first.traced_safely(trace, messages, self._of_all_replicas)
        return _Ready(lowering, self._runner(lowering, traced.concrete))

    def _runner(self, lowering: Lowering, concrete: ConcreteFunction) -> FlatFunction:
        """XLA compiles for each shape of batch. Where only the strategy asks for it, it gets the usual ones."""
        whole, device = lowering.whole, self._context.tracer.device
        if whole.asks_for_xla or self._jit:
            return CompiledStep(concrete, device, None, self.compile_s.append)
        if self._jit is None and self._context.plan.strategy.xla and whole.step.calls:
            if self._dry and self._dry.is_own:
                return CompiledStep(concrete, device, self._dry.first_types, self.compile_s.append)
            if all(spec.shape.is_fully_defined() for spec in lowering.types):
                return CompiledStep(concrete, device, None, self.compile_s.append)
        return rewrite.sending_early(concrete)

    def _explained(self, error: tf.errors.OpError, lowering: Lowering, inputs: Sequence[tf.Tensor]) -> Exception:
        """With the user's frames, or where the driver has those, with the op that they belong to."""
        if "Detected at node" not in error.message and not (self._context.plan.remote or self._context.plan.sharded):
            error = self._again(lowering, inputs) or error
        found = _ORIGIN.search(error.message)
        if found is None:
            return error
        origin, whole = int(found[1]), lowering.whole
        text = _ORIGIN.sub("", tracebacks.message(error))
        explained = TrainingError("\n".join([text, *whole.frames(origin)]))
        explained.origin = None if whole.ops else (whole.number, origin)
        return explained

    def _again(self, lowering: Lowering, inputs: Sequence[tf.Tensor]) -> tf.errors.OpError | None:
        """Ops that run in turn do not say which of them failed, so the step is tried again by itself."""
        alone = lowering.with_exchanges(FakeExchanges(lowering.exchanges.rank, lowering.exchanges.size))
        kept: list[tf.Tensor] = []

        @hooks.unconverted
        def step(*given: tf.Tensor) -> Nest:
            return [alone.function(*given), [each for each in kept if each is not None]]

        def keep(number: int, call: ApplyCall) -> None:
            kept.extend(() if call.is_nested else tf.nest.flatten(call.gradients, True))

        traced = self._context.tracer.trace(step, alone.types, keep, None, lambda: {"summary": lambda *_: None})
        try:
            with preserved(lowering.whole.written):
                traced.concrete(*inputs)
        except tf.errors.InvalidArgumentError as again:
            return again
        return None


def propagation_key(whole: WholeStep, split: Split) -> Hashable:
    """Equal for the splits that one propagation serves."""
    return whole, split.parts, split.can_use_rules, split.all_have_rows
