"""Reads a Ray dataset as one reader, in its order, and cuts its blocks into batches without fetching them."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Callable, Iterable, Iterator

import ray
from ray.data import Dataset

from autodist_ray.cluster.ray_data.dealer import bundles_of
from autodist_ray.cluster.ray_data.shared import SharedDatasets

if TYPE_CHECKING:
    from ray.data._internal.execution.interfaces import RefBundle


def reader_of(dataset: Dataset) -> tuple[list[str], Callable[[], Iterator[RefBundle]]]:
    """Its columns, and what opens a pass over its blocks in their order."""
    if not ray.util.client.ray.is_connected():
        return dataset.columns() or [], lambda: bundles_of(dataset)
    # Ray Data cannot run through Ray Client, but an actor can run it.
    shard = SharedDatasets({"": dataset}, 0).shards(0, 1)[""]
    shard.rows_used = sys.maxsize  # The caller keeps what it needs.
    return getattr(shard.schema(), "names", []), shard.bundles


def batches(bundles: Iterable[RefBundle], size: int) -> Iterator[tuple[list[tuple[ray.ObjectRef, int, int]], int]]:
    """For each batch: its blocks, each with the first and the end of its rows; and the bytes of those rows."""
    slices: list[tuple[ray.ObjectRef, int, int]] = []
    missing, nbytes = size, 0
    for bundle in bundles:
        for block, facts in zip(bundle.block_refs, bundle.metadata):
            start = 0
            while start < facts.num_rows:
                taken = min(missing, facts.num_rows - start)
                slices.append((block, start, start + taken))
                start += taken
                missing -= taken
                nbytes += facts.size_bytes * taken // facts.num_rows
                if not missing:
                    yield slices, nbytes
                    slices, missing, nbytes = [], size, 0
    if slices:
        yield slices, nbytes
