"""Cuts the batches of a chunk into each host's `Shares`. Its work for a step does not grow with the hosts.

A batch that is only described goes to all hosts as it is. Batches of one shape are stacked, and cut once for all of
them.
"""

from __future__ import annotations

import itertools
from typing import Hashable, Mapping, Sequence

import numpy as np

from autodist_ray.compiler.partition.split import Split
from autodist_ray.data.batch import Sharding
from autodist_ray.payload.batches import SentBatch, held_by
from autodist_ray.payload.shares import Deal, Shares, Stack

Parts = Mapping[int, "tuple[SentBatch, Sharding]"]
"""By rank."""
# A description, pickled.
_DESCRIPTION_BYTES, _ROW_BYTES = 100, 8
# Copying a larger batch into a stack would cost more than cutting it by itself.
_MOST_STACKED_BYTES = 1 << 20


def shares_by_host(
    ranks: Sequence[Sequence[int]], batches: Sequence[SentBatch], deals: Sequence[Deal], parts: Mapping[int, Parts]
) -> list[Shares]:
    """`ranks` are by host. `parts` are by step, for the deals that have no sharding. Hosts may get the same object."""
    described = {step: batch for step, batch in enumerate(batches) if batch.is_described and step not in parts}
    nbytes = sum(_DESCRIPTION_BYTES + min(batch.nbytes, _ROW_BYTES * batch.rows) for batch in described.values())
    if len(described) == len(batches):
        return [Shares(deals, described, nbytes=nbytes)] * len(ranks)
    by_host = [Shares(deals, dict(described), nbytes=nbytes) for _ in ranks]
    by_rank = {rank: shares for shares, own in zip(by_host, ranks) for rank in own}

    def kind_of(step: int) -> Hashable:
        batch, deal = batches[step], deals[step]
        can_stack = deal.taker is None and step not in parts and batch.nbytes <= _MOST_STACKED_BYTES
        columns = batch.columns() if can_stack else None
        return (deal.sharding, batch.outline, *(column.shape for column in columns)) if columns else step

    for _, group in itertools.groupby(range(len(batches)), kind_of):
        step, *others = group
        batch, (sharding, taker, _) = batches[step], deals[step]
        if others and sharding and sharding.split:
            _add_stacks(by_rank, step, [batches[at] for at in (step, *others)], sharding.split)
        elif step in described:
            continue
        elif taker is not None:
            by_rank[taker].wholes[step] = batch
            by_rank[taker].nbytes += batch.nbytes
        else:
            if sharding and sharding.split:
                own: Parts = {rank: (batch.part(rank, sharding.split), sharding) for rank in by_rank}
            else:
                own = parts[step]
            for rank, part in own.items():
                by_rank[rank].parts.setdefault(rank, {})[step] = part
                by_rank[rank].nbytes += part[0].nbytes
    return by_host


def _add_stacks(by_rank: Mapping[int, Shares], first: int, batches: Sequence[SentBatch], split: Split) -> None:
    stacked = [np.stack(column) for column in zip(*(batch.columns() or () for batch in batches))]
    like = batches[0].with_columns([column[0, :0].copy() for column in stacked])
    row_bytes = sum(batch.nbytes for batch in batches) / batches[0].rows
    for rank, shares in by_rank.items():
        rows = held_by(split.lengths[0], rank) if split.lengths else slice(0, batches[0].rows)
        shares.stacks.setdefault(rank, {})[first] = Stack(like, [column[:, rows] for column in stacked])
        shares.nbytes += int(row_bytes * (rows.stop - rows.start))
