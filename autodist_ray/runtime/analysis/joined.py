"""The dry run of a compiled model's step: partitioned and traced without its communication."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.compiler import digests, ir
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.partition.placements import SUMMED
from autodist_ray.compiler.partition.split import Split
from autodist_ray.compiler.trace import graph_scan
from autodist_ray.compiler.trace.tracer import Traced, Tracer
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.errors import AutodistRayError
from autodist_ray.model.user_code import UserCode
from autodist_ray.model.variables import ModelVariables
from autodist_ray.protocol.step_info import Exchanged
from autodist_ray.runtime.data.batch import Batch, types_of
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.steps import joining
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.steps.lowering import Lowering, has_static_rows, placements_of, unsplit
from autodist_ray.runtime.steps.providers import TracedHere, TraceProvider
from autodist_ray.runtime.steps.sums import Sums
from autodist_ray.runtime.sync.bridge import static_bytes

_NOT_JOINED = (
    "The replicas' batches cannot be joined, as {}. So each replica's rows are the batch: gradients are averaged by "
    "rows, and whatever looks across the batch sees one replica's. distribute() has no such limit."
)


class DryJoinedStep:
    """With no `split`, there is no joined batch: `why_apart` says why, or there is only one replica."""

    def __init__(
        self,
        code: UserCode,
        tracer: Tracer,
        source: TraceProvider,
        whole: WholeStep,
        split: Split | None,
        jit: bool | None,
    ) -> None:
        self.source, self.whole, self.split = source, whole, split or unsplit(whole)
        self.jit_compile = whole.asks_for_xla or jit
        self.first_types: Types = whole.types
        """Of one replica's batch, where the replicas read their own."""
        self.why_apart, self.joins = "", True
        self.sums = Sums(whole.step, ModelVariables(code.models).metric_variables(), True).ids if split else frozenset()
        propagation = placements_of(whole, self.split, self.sums, is_gpu(tracer.device))

        def new_exchanges() -> FakeExchanges:
            self.others = FakeExchanges(*((code.rank, code.size) if split else (0, 1)))
            return self.others

        def trace(lowering: Lowering) -> Traced:
            return tracer.trace(lowering.function, lowering.types, lambda number, call: None)

        first = Lowering(whole, self.split, propagation, new_exchanges(), has_static_rows(propagation))
        self.lowering, self.traced = first.traced_safely(trace, new_exchanges)
        self.propagation = self.lowering.propagation
        self.usage = graph_scan.scan(self.traced.concrete, self.traced.lookups)
        changing = (node.op for node in whole.step.graph.walk() if node.op.startswith(graph_scan.TABLE_WRITES))
        self.changes_tables = next(changing, None) if whole.ops else None
        """A table that stays on the driver may change."""
        self.exchanges = tuple(self._exchanges())
        self.variables = list(whole.step.variables.values())
        """In the order of first use."""

    def trial_inputs(self, batch: Batch) -> Sequence[tf.Tensor] | None:
        """What `lowering` takes, if the others had a batch like this one. None if it was not traced for that."""
        flat, split = batch.flat, batch.sharding.split if batch.sharding and batch.sharding.split else self.split
        if batch.sharding is None and self.others.size > 1:
            sent = [joining.message(batch)] * self.others.size
            _, split, own = joining.join(types_of(batch.inputs), batch, sent, self.others.rank)
            flat = list(own or flat)
        inputs, types = self.lowering.inputs(flat, split), self.lowering.types
        fits = len(inputs) == len(types) and all(spec.is_compatible_with(x) for spec, x in zip(types, inputs))
        return inputs if fits else None

    def summed_in(self, number: int) -> dict[int, str]:
        """The gradients of an optimizer call that one process would have summed at half width, by their place."""
        step, found = self.whole.step, {}
        given = iter(next(node for node in step.graph.walk() if node.op == ir.APPLY and node.number == number).inputs)
        for index, width in enumerate(step.calls[number].widths):
            tensors = [next(given) for _ in range(width)]
            cast = step.producers.get(tensors[0]) if width == 1 else None
            term = cast.inputs[0] if cast and cast.op == "Cast" else None
            if term and term.dtype in (tf.float16, tf.bfloat16) and self.propagation.facts[term].placement == SUMMED:
                found[index] = term.dtype.name
        return found

    def digests(self) -> list[tuple[bytes, str]]:
        """For each node, what must be the same on every replica, and what to call it if it is not."""
        step = self.whole.step
        return [(digests.of_node(step, node), node.name) for node in step.graph.walk()]

    def _exchanges(self) -> list[Exchanged]:
        found = []
        for message, requests in enumerate(self.others.messages):
            for source, tensor, how, *_ in requests:
                nbytes = static_bytes(tensor) if tensor.shape.is_fully_defined() and tensor.dtype != tf.string else None
                name, origin = (source.name, source.origin) if source else ("the batch", -1)
                found.append(Exchanged(message, how.value, name, nbytes, origin, self.whole.line(origin)))
        return found


def of_own_model(
    code: UserCode, tracer: Tracer, source: TracedHere, by_rank: Sequence[Types], jit: bool | None
) -> DryJoinedStep:
    """`by_rank` are the types of each replica's first batch."""
    own, why = by_rank[0], "their tensors differ in length"

    def dry(types: Types, split: Split | None) -> DryJoinedStep:
        source.tracer.forget()
        step = DryJoinedStep(code, tracer, source, source.for_types(types), split, jit)
        step.first_types = own
        return step

    if code.size == 1:
        return dry(own, None)
    layers = ModelVariables(code.models).layers
    if any(getattr(layer, "stateful", False) and not layer.built for layer in layers):
        source.for_types(own)  # Each replica's state is for its own rows.
    if joining.can_join(own):
        for attempt in range(2):
            try:
                if attempt and not source.widen_row_state(own, code.models):
                    break
                return dry(*joining.assumed(by_rank))
            except AutodistRayError:
                raise
            except Exception as error:  # If joining was not the cause, the last trace raises it again.
                why = (
                    f"the step fails on a joined batch ({type(error).__name__}: {str(error).strip().splitlines()[-1]})"
                )
    source.tracer.around = lambda types: keras_internals.with_rows([], [], None)
    step = dry(own, None)
    step.why_apart, step.joins = _NOT_JOINED.format(why), False
    return step
