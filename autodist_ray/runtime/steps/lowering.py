"""One replica's function for a whole step and one way of splitting its batch."""

from __future__ import annotations

import dataclasses
import functools
from typing import Callable, Collection, Mapping, Sequence, TypeVar

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.compat import graphs, hooks, tf_internals
from autodist_ray.compiler import ir
from autodist_ray.compiler.partition import schedule
from autodist_ray.compiler.partition.exchanges import Exchanges, Span
from autodist_ray.compiler.partition.lower import lower
from autodist_ray.compiler.partition.placements import SUMMED, Layout, Placement, Rows
from autodist_ray.compiler.partition.propagate import EVERY_RULE, Propagation, propagate
from autodist_ray.compiler.partition.split import Part, Role, Split, placed
from autodist_ray.compiler.sharding import rewrite
from autodist_ray.compiler.sharding.ops import Stored
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.errors import AutodistRayError

T = TypeVar("T")
Finish = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]


def unsplit(whole: WholeStep) -> Split:
    """For a replica whose own rows are the batch."""
    return Split((Part(Role.WHOLE),) * len(whole.step.graph.inputs), ())


def placements_of(whole: WholeStep, split: Split, sums: Collection[int], on_gpus: bool) -> Propagation:
    """`sums` are the `id`s of the variables of which each replica holds a term."""
    inputs, bases = placed(whole.step.graph.inputs, split.parts)
    by_rows = set(map(id, whole.row_state)) if bases else ()
    variables: dict[ir.Tensor, Placement] = {}
    for handle, variable in whole.step.variables.items():
        if id(variable) in by_rows:
            variables[handle] = Rows(0, Layout.of(bases[0]))
        elif id(variable) in sums:
            variables[handle] = SUMMED
    uses_rules = bool(bases or variables) and split.can_use_rules
    return propagate(whole.step, inputs, bases, variables, on_gpus, uses_rules, split.all_have_rows)


def on_slices(
    whole: WholeStep, split: Split, propagation: Propagation, stored: Mapping[int, Stored], is_global: bool
) -> tuple[WholeStep, Propagation]:
    """The step and its placements, where the variables with those `id`s are sharded."""
    if stored.keys().isdisjoint(map(id, whole.step.variables.values())) and not (stored and whole.step.calls):
        return whole, propagation
    step = rewrite.on_slices(propagation, stored, is_global, split.lengths)
    return dataclasses.replace(whole, step=step), propagation.of_another(step)


class Lowering:
    """Trace `function` for `types`, and call the trace with `inputs(...)`. `finish` then gives the step's outputs.

    Where `is_static`, the replica's share is a constant of the trace. Otherwise it is the shape of one more input.
    Unless it `defers`, the step makes its outputs whole itself, and `finish` has nothing left to do.
    """

    def __init__(
        self,
        whole: WholeStep,
        split: Split,
        propagation: Propagation,
        exchanges: Exchanges,
        is_static: bool,
        defers: bool = True,
    ) -> None:
        self.whole, self.propagation, self.exchanges = whole, propagation, exchanges
        self.finish: Finish = list
        self._split, self._is_static, self._defers = split, is_static, defers
        self.failed: list[ir.Node] = []
        """The node whose ops could not be emitted, and those around it."""
        self.types = tuple(map(self._local_type, whole.step.graph.inputs, split.parts))
        self.types += () if is_static else (tf.TensorSpec([None, None, None, 0], tf.int32),) * len(split.lengths)

    def with_exchanges(self, exchanges: Exchanges) -> Lowering:
        return Lowering(self.whole, self._split, self.propagation, exchanges, self._is_static, self._defers)

    def traced_safely(
        self,
        trace: Callable[[Lowering], T],
        new_exchanges: Callable[[], Exchanges],
        of_all_replicas: Callable[[list[int]], list[int]] = list,
    ) -> tuple[Lowering, T]:
        """If a rule fails as it emits its ops, the step is lowered again with that op on whole inputs.

        That changes the collectives, so `of_all_replicas` gives every replica the failures of all.
        """
        lowering = self
        while True:
            try:
                traced, suspects = trace(lowering), []
            except Exception as error:
                if isinstance(error, AutodistRayError) or not lowering.propagation.uses_rules:
                    raise
                logger.debug("A rule has failed, so the step is lowered again without it.", exc_info=True)
                suspects = [lowering.failed[0].origin if lowering.failed else EVERY_RULE]
            suspects = of_all_replicas(suspects)
            if not suspects:
                return lowering, traced
            propagation = lowering.propagation.without_rules_for(suspects)
            lowering = Lowering(self.whole, self._split, propagation, new_exchanges(), self._is_static, self._defers)

    def inputs(self, flat: Sequence[tf.Tensor], split: Split) -> Sequence[tf.Tensor]:
        if self._is_static:
            return flat
        return [*flat, *(_shaped(_span(lengths, self.exchanges.rank)) for lengths in split.lengths)]

    @hooks.unconverted
    def function(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        propagation, count = self.propagation, len(self._split.parts)
        graphs.add_functions(self.whole.step.library)
        spans = {}
        for group, base in enumerate(propagation.bases):
            if self._is_static:
                span = _span(self._split.lengths[group], self.exchanges.rank)
            else:
                span = Span(*tf.unstack(tf.shape(inputs[count + group]))[:3])
            spans[base.symbol] = span._replace(total=base.total) if isinstance(base.total, int) else span
        finish = lower(propagation, inputs[:count], spans, self.exchanges, self.failed)
        has_collectives = schedule.deferred(propagation) or propagation.exchanged_at_end(propagation.step.graph)
        if not (self._defers and has_collectives):
            return finish()
        # Logs are wanted once for many steps, so the step returns what they are made of, and exchanges nothing for it.
        self.finish, needed = tf_internals.split_off(finish)
        return needed

    def _local_type(self, tensor: ir.Tensor, part: Part) -> tf.TensorSpec:
        if part.role is not Role.ROWS or not tensor.shape:
            return tf.TensorSpec(tensor.shape, tensor.dtype)
        length = self._split.lengths[part.group][self.exchanges.rank] if self._is_static else None
        return tf.TensorSpec([length, *tensor.shape[1:]], tensor.dtype)


class Result:
    """What a step returned. For a global step, all replicas must first ask for it together."""

    def __init__(self, lowering: Lowering, tensors: Sequence[tf.Tensor]) -> None:
        self.outputs, self._lowering, self._given = lowering.whole.outputs, lowering, tensors
        self._tensors: Sequence[tf.Tensor] | None = None

    @property
    def tensors(self) -> Sequence[tf.Tensor]:
        # Not a `cached_property`, whose one lock would keep a host's other replicas out of the exchange.
        if self._tensors is None:
            types, flat = self._lowering.whole.output_types, list(self._lowering.finish(self._given) or ())
            self._tensors = flat if len(flat) == len(types) else tf.nest.pack_sequence_as(types, flat, True)
        return self._tensors


def has_static_rows(propagation: Propagation) -> bool:
    return all(isinstance(base.total, int) for base in propagation.bases)


def _span(lengths: Sequence[int], rank: int) -> Span:
    return Span(sum(lengths[:rank]), lengths[rank], sum(lengths))


@functools.lru_cache(maxsize=1024)
def _shaped(span: Span) -> tf.Tensor:
    """XLA compiles for each shape, and so takes these numbers as constants."""
    return tf.zeros([*span, 0], tf.int32)
