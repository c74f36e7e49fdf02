"""Runs a step as one process would on the global batch, which is the replicas' batches joined in rank order."""

from __future__ import annotations

from typing import Hashable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.data.batch import Batch, Sharding, outline, types_of
from autodist_ray.runtime.analysis.dry_step import DryStep
from autodist_ray.runtime.steps import joining
from autodist_ray.runtime.steps.lowering import Result
from autodist_ray.runtime.steps.messages import Elsewhere, Messages
from autodist_ray.runtime.steps.providers import TraceProvider
from autodist_ray.runtime.steps.traces import MAX_REMEMBERED, StepContext, Traces, propagation_key


class GlobalTraces(Traces):
    """Every replica runs each step, with or without rows, on the batch that `agree` has returned.

    `sums` are the `id`s of the variables of which each replica holds a term. If it `defers`, a step's results are
    made whole only when they are asked for.
    """

    is_global = in_lockstep = True

    def __init__(
        self,
        context: StepContext,
        source: TraceProvider,
        jit: bool | None,
        dry: DryStep | None,
        sums: frozenset[int],
        defers: bool = True,
    ) -> None:
        super().__init__(context, source, jit, dry)
        self._sums, self._defers = sums, defers
        self._shardings: dict[Hashable, tuple[Sharding, Sequence[tf.Tensor] | None]] = {}
        if dry and dry.sums == sums and not dry.propagation.given.distrusted:
            self._propagations[propagation_key(dry.whole, dry.split)] = dry.propagation

    def prepare(self) -> None:
        if self._dry:
            self._for(Sharding(self._source.for_types(self._dry.whole.types, False).number, self._dry.split))

    def agree(self, batch: Batch | None) -> tuple[Batch | None, int]:
        """This replica's part of the next global batch, and the rows of all: -1 if none has a batch. All call it."""
        if batch is not None and batch.sharding is not None:
            return batch, batch.sharding.rows
        collectives, own = self._context.links.collectives, joining.message(batch)
        # A replica whose evaluation has failed can give up only in place of a collective of one round.
        sent = collectives.gathered_in_pairs(own) if self._trains else collectives.all_gather(own).wait()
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
        if is_dense and len(self._shardings) < MAX_REMEMBERED:
            self._shardings[key] = sharding, flat
        return Batch(
            (), list(batch.flat if batch and flat is None else flat or ()), batch.rows if batch else 0, sharding
        ), rows

    def run(self, batch: Batch | None) -> Result:
        assert batch is not None and batch.sharding is not None
        links = self._context.links
        if not (links.siblings and self._trains):
            return self._run(batch.sharding, batch.flat)
        links.siblings.in_step[links.collectives.rank] = True
        try:
            return self._run(batch.sharding, batch.flat)
        finally:
            links.siblings.in_step[links.collectives.rank] = False

    def _messages(self, elsewhere: Elsewhere) -> Messages:
        links = self._context.links
        return Messages(links.in_graph if self._trains else links.direct, elsewhere, self._trains)

    def _of_all_replicas(self, numbers: list[int]) -> list[int]:
        sent = self._context.links.collectives.all_gather([np.array(numbers, np.int64)]).wait()
        return np.concatenate([own for (own,) in sent]).tolist()

    def _join(
        self, batch: Batch | None, sent: Sequence[Sequence[np.ndarray]], rows: int
    ) -> tuple[Sharding, Sequence[tf.Tensor] | None]:
        assert self._dry is not None
        like = types_of(batch.inputs) if batch else self._dry.first_types
        types, split, flat = joining.join(like, batch, sent, self._context.links.collectives.rank)
        return Sharding(self._traced_for(types).number, split, rows), flat
