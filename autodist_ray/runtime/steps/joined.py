"""Runs a compiled model's step, partitioned for each trace of it and each way of splitting a batch."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.means import Counts
from autodist_ray.common import tracebacks
from autodist_ray.compat import hooks
from autodist_ray.compat.tf_internals import FlatFunction, eager_type
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.partition.propagate import Propagation
from autodist_ray.compiler.partition.split import Split
from autodist_ray.compiler.trace.tracer import ApplyCall, Traced
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.compiler.xla import rewrite
from autodist_ray.compiler.xla.compiled_step import CompiledStep
from autodist_ray.errors import TrainingError, UnsupportedError
from autodist_ray.runtime.analysis.joined import DryJoinedStep
from autodist_ray.runtime.data.batch import Batch, Sharding, types_of
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.metrics import preserved
from autodist_ray.runtime.steps import joining
from autodist_ray.runtime.steps.cache import outline
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.steps.logs import LateResult
from autodist_ray.runtime.steps.lowering import Lowering, has_static_rows, placements_of, unsplit
from autodist_ray.runtime.steps.messages import Messages
from autodist_ray.runtime.steps.own import StepContext, updates_only
from autodist_ray.runtime.steps.providers import TraceProvider

_MAX_STATIC, _MAX_REMEMBERED = 4, 1000
_ORIGIN = re.compile(r"_n(\d+)\b(?!/)")
"""The end of an emitted op's name. A layer's name, which may look the same, is followed by a slash."""


@dataclass(frozen=True)
class _Ready:
    lowering: Lowering
    run: FlatFunction


class JoinedTraces:
    """A compiled step's traces. If it `joins`, every replica runs each step; else a replica's rows are the batch.

    `sums` are the `id`s of the variables of which each replica holds a term. `dry` is the step that the plan is for.
    If it `defers`, a step's results are made whole only when they are asked for.
    """

    def __init__(
        self,
        context: StepContext,
        source: TraceProvider,
        joins: bool,
        sums: frozenset[int],
        jit: bool | None,
        dry: DryJoinedStep | None,
        defers: bool = True,
    ) -> None:
        self.joins = self.in_lockstep = joins and context.plan.size > 1
        self.weighs_rows = True
        self.compile_s: list[float] = []
        """For each shape of batch that XLA has compiled for, the seconds of its first step."""
        self._context, self._source, self._jit, self._dry = context, source, jit, dry
        self._defers = defers
        self._sums = sums if self.joins else frozenset()
        self._propagations: dict[Hashable, Propagation] = {}
        self._ready: dict[Hashable, _Ready] = {}
        self._shardings: dict[Hashable, tuple[Sharding, Sequence[tf.Tensor] | None]] = {}
        self._by_sharding: dict[Sharding, _Ready] = {}
        self._balance = 0
        self._ones = Counts([1.0] * context.plan.size)
        if dry and self.joins and dry.sums == sums and not dry.propagation.given.distrusted:
            self._propagations[_key_of(dry.whole, dry.split)] = dry.propagation

    def prepare(self) -> None:
        if self._dry and (self.joins or not self._dry.split.lengths):
            whole, split = self._source.for_types(self._dry.whole.types, False), self._dry.split
            self._for(Sharding(whole.number, split if self.joins else None))

    def follow(self, balance: int) -> None:
        """When `Steps.balance` changes, the ways in which batches were split will not come again."""
        if balance != self._balance:
            self._balance, self._ready, self._by_sharding = balance, {}, {}

    def agree(self, batch: Batch | None) -> tuple[Batch | None, int]:
        """This replica's part of the next joined batch, and the rows of all: -1 if none has a batch. All call it."""
        self._context.links.weights.set_all(self._ones)
        if batch is not None and batch.sharding is not None:
            return batch, batch.sharding.rows
        sent = self._context.links.collectives.all_gather(joining.message(batch)).wait()
        rows = sum(int(each[0][0]) for each in sent if each) if any(sent) else -1
        if rows <= 0:
            return None, rows
        is_dense = all(len(each) <= 1 for each in sent)
        key = (
            self._context.summaries.is_on,
            batch and outline(batch.inputs),
            *(each[0].tobytes() for each in sent if each),
            *map(len, sent),
        )
        sharding, flat = self._shardings.get(key) or self._join(batch, sent, rows)
        if is_dense and len(self._shardings) < _MAX_REMEMBERED:
            self._shardings[key] = sharding, flat
        return Batch(
            (), list(batch.flat if batch and flat is None else flat or ()), batch.rows if batch else 0, sharding
        ), rows

    def run(self, batch: Batch) -> LateResult:
        sharding = batch.sharding or self._sharding_of_own(batch)
        ready = self._by_sharding.get(sharding) or self._for(sharding)
        inputs = ready.lowering.inputs(batch.flat, sharding.split) if sharding.split else batch.flat
        try:
            return LateResult(ready.lowering, ready.run(inputs) or ())
        except tf.errors.InvalidArgumentError as error:
            raise self._explained(error, ready.lowering, inputs) from None

    def run_idle(self) -> None:
        """Where batches are not joined, the step of a replica that has no rows: it only takes the others' update."""
        self._updates_only([])

    @functools.cached_property
    def _updates_only(self) -> FlatFunction:
        return updates_only(self._context, self._dry.traced.calls if self._dry else [])

    def _join(
        self, batch: Batch | None, sent: Sequence[Sequence[np.ndarray]], rows: int
    ) -> tuple[Sharding, Sequence[tf.Tensor] | None]:
        assert self._dry is not None
        like = types_of(batch.inputs) if batch else self._dry.first_types
        types, split, flat = joining.join(like, batch, sent, self._context.links.collectives.rank)
        return Sharding(self._traced_for(types).number, split, rows), flat

    def _sharding_of_own(self, batch: Batch) -> Sharding:
        key = self._context.summaries.is_on, outline(batch.inputs), *map(eager_type, batch.flat)
        if key in self._shardings:
            return self._shardings[key][0]
        sharding = Sharding(self._traced_for(types_of(batch.inputs)).number, None)
        if len(self._shardings) < _MAX_REMEMBERED and len(batch.flat) == len(tf.nest.flatten(batch.inputs)):
            self._shardings[key] = sharding, None
        return sharding

    def _traced_for(self, types: Types) -> WholeStep:
        whole = self._source.for_types(types, self._context.summaries.is_on)
        if self._dry and not (whole.does_as(self._dry.whole) and self._context.can_run(whole)):
            raise UnsupportedError(
                "For a batch of another shape, the step calls its optimizers, writes its variables or reads a sharded "
                "table differently. It must do the same for every batch."
            )
        return whole

    def _for(self, sharding: Sharding) -> _Ready:
        whole = self._source.numbered(sharding.trace)
        split = sharding.split or unsplit(whole)
        key = _key_of(whole, split)
        if key not in self._propagations:
            self._propagations[key] = placements_of(whole, split, self._sums, is_gpu(self._context.tracer.device))
        propagation = self._propagations[key]
        statics = [each[1] for each in self._ready if isinstance(each, tuple) and each[0] is propagation]
        is_static = has_static_rows(propagation) and (split.lengths in statics or len(statics) < _MAX_STATIC)
        # The same on every replica, so that all lower a step at the same time.
        wanted = propagation, split.lengths if is_static else None
        if wanted not in self._ready:
            self._ready[wanted] = self._lower(whole, split, propagation, is_static)
        if len(self._by_sharding) < _MAX_REMEMBERED:
            self._by_sharding[sharding] = self._ready[wanted]
        return self._ready[wanted]

    def _lower(self, whole: WholeStep, split: Split, propagation: Propagation, is_static: bool) -> _Ready:
        context = self._context
        elsewhere = functools.partial(self._source.elsewhere, whole)
        cpu = context.links.cpu if self._dry is context.analysis.training else None
        messages = functools.partial(Messages, context.links.collectives if self.joins else None, elsewhere, cpu)

        def apply(number: int, call: ApplyCall) -> None:
            context.synced.apply(whole.first_call + number, call)

        def trace(lowering: Lowering) -> Traced:
            handlers = context.summaries.handlers
            return context.tracer.trace(lowering.function, lowering.types, apply, context.synced.lookup, handlers)

        first = Lowering(whole, split, propagation, messages(), is_static, self._defers)
        lowering, traced = first.traced_safely(trace, messages, self._of_all_replicas)
        is_usual = bool(whole.step.calls) and all(spec.shape.is_fully_defined() for spec in lowering.types)
        if whole.asks_for_xla or self._jit or (self._jit is None and context.plan.strategy.xla and is_usual):
            return _Ready(lowering, CompiledStep(traced.concrete, context.tracer.device, None, self.compile_s.append))
        return _Ready(lowering, rewrite.sending_early(traced.concrete))

    def _of_all_replicas(self, numbers: list[int]) -> list[int]:
        if not self.joins:
            return numbers
        sent = self._context.links.collectives.all_gather([np.array(numbers, np.int64)]).wait()
        return np.concatenate([own for (own,) in sent]).tolist()

    def _explained(self, error: tf.errors.OpError, lowering: Lowering, inputs: Sequence[tf.Tensor]) -> Exception:
        """With the user's frames, or where the driver has those, with the op that they belong to."""
        if "Detected at node" not in error.message and not self._context.plan.remote:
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
        no_summaries: Callable[[], dict[str, hooks.Handler]] = lambda: {"summary": lambda *_: None}
        kept: list[tf.Tensor] = []

        @hooks.unconverted
        def step(*given: tf.Tensor) -> list[object]:
            return [alone.function(*given), [each for each in kept if each is not None]]

        keep = lambda _, call: kept.extend(() if call.is_nested else tf.nest.flatten(call.gradients, True))
        traced = self._context.tracer.trace(step, alone.types, keep, None, no_summaries)
        try:
            with preserved(lowering.whole.written):
                traced.concrete(*inputs)
        except tf.errors.InvalidArgumentError as again:
            return again
        return None


def _key_of(whole: WholeStep, split: Split) -> Hashable:
    """Equal for the splits that one propagation serves."""
    return whole, split.parts, split.can_use_rules, split.all_have_rows
