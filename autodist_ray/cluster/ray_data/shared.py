"""The driver's side of Ray datasets: starts the dealer, and makes each replica's shards."""

from __future__ import annotations

from typing import Mapping

import ray
from ray.data import Dataset
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autodist_ray.cluster import connection
from autodist_ray.cluster.ray_data.dealer import Dealer, in_order
from autodist_ray.cluster.ray_data.shard import Shard


class SharedDatasets:
    """A run's Ray datasets. `most_bytes` of the blocks that were dealt last stay in the object store."""

    def __init__(self, datasets: Mapping[str, Dataset], most_bytes: int) -> None:
        # Ray Data counts the blocks that we keep against its own share of the store, and would slow down.
        self.room = int(ray.cluster_resources().get("object_store_memory", 0)) // 8
        self._contexts = {name: in_order(dataset).context for name, dataset in datasets.items()}
        if ray.util.client.ray.is_connected():
            place = {"resources": {"node:__internal_head__": 0.001}, "scheduling_strategy": "DEFAULT"}
        else:
            here = ray.get_runtime_context().get_node_id()
            place = {"scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}
        dealer = ray.remote(Dealer).options(num_cpus=0, max_concurrency=1000, **place)
        self._actor = dealer.remote(datasets, min(most_bytes, self.room))
        self._asked, self._dealt_bytes, self._session = self._actor.dealt_bytes.remote(), 0, connection.session()

    def shards(self, rank: int, size: int) -> dict[str, Shard]:
        return {name: Shard(self._actor, name, rank, size, context) for name, context in self._contexts.items()}

    def dealt_bytes(self) -> int:
        """In all, as of a moment ago."""
        if ray.wait([self._asked], timeout=0)[0]:
            self._dealt_bytes, self._asked = ray.get(self._asked), self._actor.dealt_bytes.remote()
        return self._dealt_bytes

    def keep_from(self, passes: int, most_bytes: int) -> None:
        self._actor.keep_from.remote(passes, min(most_bytes, self.room))

    def close(self) -> None:
        if self._session == connection.session():
            ray.kill(self._actor)
