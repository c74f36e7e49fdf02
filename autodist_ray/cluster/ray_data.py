"""Deals the blocks of Ray datasets to replicas, and can deal the same ones again after a failure.

Ray's own `streaming_split` cannot: a block that it has given to a replica goes with that replica's process.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections import deque
from typing import TYPE_CHECKING, Callable, Iterator, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import ray
from ray.data import DataContext, DataIterator, Dataset, Schema
from ray.data._internal.stats import DatasetStats
from ray.data.block import BlockAccessor
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autodist_ray.cluster import connection

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.data._internal.execution.interfaces import RefBundle

_Opening = Tuple[int, int]
"""The pass of the training data, and how often the shard had been opened in it."""
_Given = Tuple[Optional["RefBundle"], bool]
"""None at the end; and whether it stands in for the one that was dealt."""
# Blocks that no step is known to have used are kept beyond the limit, up to this: a filter makes them seem so for good.
_UNUSED_BYTES = 2 << 30


class _Kept(NamedTuple):
    place: int
    nbytes: int
    rows_so_far: int
    """Of its rank, with its own."""


def reader_of(dataset: Dataset) -> tuple[list[str], Callable[[], Iterator[RefBundle]]]:
    """Its columns, and what opens a pass over its blocks in their order."""
    if not ray.util.client.ray.is_connected():
        return dataset.columns() or [], _in_order(dataset).iter_internal_ref_bundles
    # Ray Data cannot run through Ray Client, but an actor can run it.
    shard = Keeper({"": dataset}, 0).shards(0, 1)[""]
    shard.rows_used = sys.maxsize  # The caller keeps what it needs.
    return getattr(shard.schema(), "names", []), shard.bundles


class Keeper:
    """The driver's side. `most_bytes` of the blocks that were dealt last stay in the object store."""

    def __init__(self, datasets: Mapping[str, Dataset], most_bytes: int) -> None:
        # Ray Data counts the blocks that we keep against its own share of the store, and would slow down.
        self.room = int(ray.cluster_resources().get("object_store_memory", 0)) // 8
        self._contexts = {name: _in_order(dataset).context for name, dataset in datasets.items()}
        if ray.util.client.ray.is_connected():
            place = {"resources": {"node:__internal_head__": 0.001}, "scheduling_strategy": "DEFAULT"}
        else:
            here = ray.get_runtime_context().get_node_id()
            place = {"scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}
        dealer = ray.remote(_Dealer).options(num_cpus=0, max_concurrency=1000, **place)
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


class Shard(DataIterator):
    """One replica's blocks of one dataset."""

    def __init__(self, dealer: ActorHandle, name: str, rank: int, size: int, context: DataContext) -> None:
        self._dealer, self._name, self._rank, self._size, self._context = dealer, name, rank, size, context
        self.begin_pass(-1)

    def begin_pass(self, passes: int) -> None:
        self._passes, self._opened, self._rows_given = passes, 0, 0
        self.rows_used = 0
        """Of this pass, by steps. A pipeline reads ahead of them."""
        self.has_stand_ins = False
        """Whether this pass has had blocks in place of ones that were no longer kept."""

    def schema(self) -> Schema:
        return ray.get(self._dealer.schema.remote(self._name))

    def stats(self) -> str:
        return ray.get(self._dealer.stats.remote(self._name))

    def get_context(self) -> DataContext:
        return self._context

    def world_size(self) -> int:
        return self._size

    def bundles(self) -> Iterator[RefBundle]:
        return self._to_ref_bundle_iterator()[0]

    def _to_ref_bundle_iterator(self) -> tuple[Iterator[RefBundle], DatasetStats, None]:
        opening, self._opened = (self._passes, self._opened), self._opened + 1
        before = self._rows_given

        def ask(number: int) -> ray.ObjectRef:
            used = self.rows_used - before if opening[0] == self._passes else 0
            return self._dealer.get.remote(self._name, self._size, opening, self._rank, number, used)

        def bundles() -> Iterator[RefBundle]:
            for number in itertools.count():
                bundle, is_stand_in = ray.get(ask(number))
                if bundle is None:
                    return
                if opening[0] == self._passes:
                    self.has_stand_ins |= is_stand_in
                    self._rows_given += bundle.num_rows()
                yield bundle

        return bundles(), DatasetStats(metadata={}, parent=None), None


class _Deal:
    """One reading of a dataset. Each bundle of blocks goes to the replica that has had the fewest rows."""

    def __init__(self, dataset: Dataset, size: int) -> None:
        self.kept: dict[int, RefBundle] = {}
        """By their place in the dataset."""
        self.places: list[list[int]] = [[] for _ in range(size)]
        self._dataset, self._lock, self._is_over = dataset, threading.Lock(), False
        self._rows: list[int] = []
        self._totals = [0] * size
        self._live: Iterator[RefBundle] | None = None
        self._ranks: list[int] = []
        self._again: Iterator[RefBundle] | None = None
        """A second reading, which all ranks share."""
        self._read_again, self._wanted = 0, [0] * size
        self._ahead: dict[int, RefBundle] = {}

    def get(self, rank: int, number: int) -> _Given:
        own = self.places[rank]
        while number >= len(own):
            with self._lock:
                if self._is_over and number >= len(own):
                    return None, False
                if number >= len(own):
                    self._deal()
        bundle = self.kept.get(own[number])
        return (self._stand_in(own[number]), True) if bundle is None else (bundle, False)

    def pause(self) -> None:
        """Frees the workers of a reading that was left unfinished."""
        self._live, self._again, self._ahead = None, None, {}

    def _deal(self) -> None:
        live = self._live = self._live or itertools.islice(self._bundles(), len(self._rows), None)
        try:
            bundle = next(live, None)
        except Exception:
            self._live = None  # Or whoever asks next would take this for the end.
            raise
        if bundle is None:
            self._live, self._is_over = None, True
            return
        rank, place = int(np.argmin(self._totals)), len(self._rows)
        self.kept[place] = bundle
        self._ranks.append(rank)
        self._rows.append(bundle.num_rows())
        self._totals[rank] += self._rows[place]
        self.places[rank].append(place)

    def _bundles(self) -> Iterator[RefBundle]:
        return (bundle for bundle in _in_order(self._dataset).iter_internal_ref_bundles() if bundle.num_rows())

    def _stand_in(self, place: int) -> RefBundle:
        """For one from before the snapshot, which is read only to be skipped. So it needs only as many rows."""
        self._wanted[self._ranks[place]] = place
        with self._lock:
            bundle = self._ahead.pop(place, None) or self._read_again_to(place)
        if bundle.num_rows() == self._rows[place]:
            return bundle
        tables = (BlockAccessor.for_block(block).to_arrow() for block in ray.get(list(bundle.block_refs)))
        table = next(table for table in tables if len(table))
        return next(
            ray.data.from_arrow(table.take(np.arange(self._rows[place]) % len(table))).iter_internal_ref_bundles()
        )

    def _read_again_to(self, place: int) -> RefBundle:
        again = self._again
        if again is None or self._read_again > place:
            again, self._read_again, self._ahead = self._bundles(), 0, {}
        is_last = all(at in self.kept for at in range(place + 1, len(self._rows)))
        self._again = None if is_last else again
        for at, bundle in enumerate(again, self._read_again):
            self._read_again = at + 1
            if at == place:
                return bundle
            if at not in self.kept and at >= self._wanted[self._ranks[at]]:
                self._ahead[at] = bundle
        return next(self._bundles())


class _Dealer:
    """An actor on the driver's node, so that it outlives the runners."""

    def __init__(self, datasets: Mapping[str, Dataset], most_bytes: int) -> None:
        self._datasets, self._most_bytes, self._lock = datasets, most_bytes, threading.Lock()
        self._deals: dict[tuple[str, int, _Opening], _Deal] = {}
        self._reading: dict[tuple[str, int], dict[int, _Opening]] = {}
        """What each rank has opened last."""
        self._given: dict[tuple[_Deal, int], deque[_Kept]] = {}
        """For each rank, the bundles that it has had and that are kept. Old deals are first."""
        self._counted: dict[tuple[_Deal, int], tuple[int, int]] = {}
        """The bundles that it has had, and their rows."""
        self._used: dict[tuple[_Deal, int], int] = {}
        self._behind = self._used
        """The rows that it had used at the last snapshot, if there has been one."""
        self._dealt_bytes = self._kept_bytes = 0

    def get(self, name: str, size: int, opening: _Opening, rank: int, number: int, used: int) -> _Given:
        with self._lock:
            deal = self._deals.get((name, size, opening)) or _Deal(self._datasets[name], size)
            self._deals[name, size, opening] = deal
            if not number:
                self._note_opening(name, size, opening, rank)
        bundle, is_stand_in = deal.get(rank, number)
        with self._lock:
            count, rows = self._counted.get((deal, rank), (0, 0))
            if bundle is not None and number == count:
                rows += bundle.num_rows()
                self._counted[deal, rank], self._used[deal, rank] = (count + 1, rows), used
                self._keep(deal, rank, _Kept(deal.places[rank][number], bundle.size_bytes(), rows))
        return bundle, is_stand_in

    def schema(self, name: str) -> Schema:
        return self._datasets[name].schema()

    def stats(self, name: str) -> str:
        return self._datasets[name].stats()

    def dealt_bytes(self) -> int:
        return self._dealt_bytes

    def keep_from(self, passes: int, most_bytes: int) -> None:
        with self._lock:
            self._most_bytes = most_bytes
            is_read = lambda name, size, opening: opening in self._reading.get((name, size), {}).values()
            for key in [key for key in self._deals if key[2][0] < passes and not is_read(*key)]:
                deal = self._deals.pop(key)
                for rank in range(key[1]):
                    self._counted.pop((deal, rank), None)
                    self._used.pop((deal, rank), None)
                    self._kept_bytes -= sum(kept.nbytes for kept in self._given.pop((deal, rank), ()))
            self._behind = dict(self._used)

    def _note_opening(self, name: str, size: int, opening: _Opening, rank: int) -> None:
        reading = self._reading.setdefault((name, size), {})
        reading[rank] = opening
        for (its_name, its_size, its_opening), deal in self._deals.items():
            if its_name == name and (
                its_size != size or (len(reading) == size and its_opening < min(reading.values()))
            ):
                deal.pause()

    def _keep(self, deal: _Deal, rank: int, kept: _Kept) -> None:
        self._given.setdefault((deal, rank), deque()).append(kept)
        self._dealt_bytes, self._kept_bytes = self._dealt_bytes + kept.nbytes, self._kept_bytes + kept.nbytes
        while self._kept_bytes > self._most_bytes:
            held = [(key, own) for key, own in self._given.items() if own]
            spare = [(key, own) for key, own in held if own[0].rows_so_far <= self._behind.get(key, 0)]
            spare = spare or held * (self._kept_bytes > self._most_bytes + _UNUSED_BYTES)
            if not spare:
                return
            oldest = spare[0][0][0]
            dropped = min((own for (each, _), own in spare if each is oldest), key=lambda own: own[0].place).popleft()
            del oldest.kept[dropped.place]
            self._kept_bytes -= dropped.nbytes


def _in_order(dataset: Dataset) -> Dataset:
    copy = Dataset.copy(dataset, _deep_copy=True)
    copy.context.execution_options.preserve_order = True
    return copy
