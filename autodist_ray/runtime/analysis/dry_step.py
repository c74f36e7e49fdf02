"""The dry run of a step: lowered for one replica, and traced without its communication."""

from __future__ import annotations

import enum
import itertools
from typing import NamedTuple, Protocol, Sequence

import tensorflow as tf

from autodist_ray.compiler import digests, ir
from autodist_ray.compiler.ir import Types
from autodist_ray.compiler.partition.placements import SUMMED
from autodist_ray.compiler.partition.split import Split
from autodist_ray.compiler.trace.tracer import Traced, Tracer
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.data.batch import Batch, types_of
from autodist_ray.model.arrays import static_bytes
from autodist_ray.model.variables import ModelVariables
from autodist_ray.protocol.job import Models
from autodist_ray.protocol.step_info import Exchanged
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.steps import joining
from autodist_ray.runtime.steps.fake_exchanges import FakeExchanges
from autodist_ray.runtime.steps.lowering import Lowering, has_static_rows, placements_of, unsplit
from autodist_ray.runtime.steps.providers import TraceProvider
from autodist_ray.runtime.steps.sums import Sums


class Semantics(enum.Enum):
    """What a step means on several replicas."""

    GLOBAL = enum.auto()
    """What one process computes on the replicas' batches joined. Under staleness, the plan runs it `BY_ROWS`."""
    BY_ROWS = enum.auto()
    """Each replica's rows are the batch, and its gradient counts by their number."""
    OWN = enum.auto()
    """It is one replica's code, and the replicas' gradients count equally."""


class ReplicaModels(Protocol):
    """The models of one of `size` replicas."""

    rank: int
    size: int
    models: Sequence[Models]


class DryStep:
    """`split` is how the replicas hold the first batch of a global step. With None, a replica's rows are the batch.

    If it `is_lazy`, the run is traced only when something is asked of it.
    """

    def __init__(
        self,
        replica: ReplicaModels,
        tracer: Tracer,
        source: TraceProvider,
        whole: WholeStep,
        split: Split | None,
        jit: bool | None,
        semantics: Semantics = Semantics.GLOBAL,
        is_lazy: bool = False,
    ) -> None:
        self.source, self.whole, self.split = source, whole, split or unsplit(whole)
        self.is_global, self.is_own = semantics is Semantics.GLOBAL, semantics is Semantics.OWN
        self.jit_compile = whole.asks_for_xla or jit
        """None leaves it to the strategy."""
        self.first_types: Types = whole.types
        """Of one replica's batch, where the replicas read their own."""
        self.warning = ""
        """Why a compiled model's step is not global."""
        metrics = ModelVariables(replica.models).metric_variables() if split else []
        self.sums = Sums(whole.step, metrics, True).ids
        self.propagation = placements_of(whole, self.split, self.sums, is_gpu(tracer.device))
        self._tracer, self._place = tracer, (replica.rank, replica.size) if split else (0, 1)
        self._traced: Traced | None = None
        self.lowering = Lowering(
            whole, self.split, self.propagation, self._new_exchanges(), has_static_rows(self.propagation)
        )
        if not is_lazy:
            self._trace()

    @property
    def traced(self) -> Traced:
        return self._traced or self._trace()

    @property
    def exchanges(self) -> tuple[Exchanged, ...]:
        if self._traced is None:
            self._trace()
        return tuple(self._exchanges())

    def _new_exchanges(self) -> FakeExchanges:
        self.others = FakeExchanges(*self._place)
        return self.others

    def _trace(self) -> Traced:
        def trace(lowering: Lowering) -> Traced:
            return self._tracer.trace(lowering.function, lowering.types, lambda number, call: None)

        self.lowering, traced = self.lowering.traced_safely(trace, self._new_exchanges)
        self.propagation, self._traced, self._messages = self.lowering.propagation, traced, list(self.others.messages)
        return traced

    @property
    def variables(self) -> list[tf.Variable]:
        """In the order in which checkpoints number them: by first use, but a global step's random state comes first."""
        step = self.whole.step
        before_draws = itertools.takewhile(lambda node: node.op != ir.NEXT_DRAW, step.graph.walk())
        early = {tensor for node in before_draws for tensor in node.inputs} if self.is_own else set()
        return [step.variables[handle] for handle in sorted(step.variables, key=lambda handle: handle not in early)]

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
        for message, requests in enumerate(self._messages):
            for source, tensor, how, *_ in requests:
                nbytes = static_bytes(tensor) if tensor.shape.is_fully_defined() and tensor.dtype != tf.string else None
                name, origin = (source.name, source.origin) if source else ("the batch", -1)
                found.append(Exchanged(message, how.value, name, nbytes, origin, self.whole.line(origin)))
        return found


class DrySteps(NamedTuple):
    training: DryStep
    validation: DryStep | None = None
