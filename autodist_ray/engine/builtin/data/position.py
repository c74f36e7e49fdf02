"""A replica's state that is not a tensor: its place in the data, and its running metrics."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import tensorflow as tf

from autodist_ray.engine.builtin import loop
from autodist_ray.engine.builtin.replica import Replica


def bookmark(replica: Replica) -> dict[str, Any]:
    return {
        "data_seed": replica.data_seed,
        "position": replica.feed.position,
        "sums": replica.tally.sums.tolist(),
        "has_trained": replica.has_trained,
    }


def return_to(replica: Replica, bookmarks: Sequence[Mapping[str, Any]]) -> None:
    """Take up where a run left off. Its tensors are written afterwards."""
    same_replicas = len(bookmarks) == replica.size
    own = bookmarks[replica.rank if same_replicas else 0]
    replica.has_trained = own["has_trained"]
    replica.tally.reset()
    if same_replicas and len(own["sums"]) == len(replica.tally.sums):
        replica.tally.sums[:] = own["sums"]
    for residual in replica.reducer.residuals.values():
        residual.assign(tf.zeros_like(residual))
    if replica.datasets:
        # A Ray dataset cannot seek, so the pass starts again.
        loop.rewind(replica, replica.feed)
        return
    position = own["position"]
    if not same_replicas and replica.program.shards_itself:
        position = [[passes, index * len(bookmarks) // replica.size] for passes, index in position]
    elif not same_replicas:
        position = [[passes, index + replica.rank] for passes, index in position]
    if (own["data_seed"], position) != (replica.data_seed, replica.feed.position):
        with tf.device(None):
            replica.open_data(own["data_seed"], replica.datasets)
        replica.feed.seek(position)
