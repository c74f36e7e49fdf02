"""The actor that reads Ray datasets for a run, deals their blocks, and keeps the latest."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from typing import TYPE_CHECKING, Iterator, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import ray
from ray.data import Dataset, Schema
from ray.data.block import BlockAccessor

if TYPE_CHECKING:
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
        live = self._live = self._live or itertools.islice(bundles_of(self._dataset), len(self._rows), None)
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
            again, self._read_again, self._ahead = bundles_of(self._dataset), 0, {}
        is_last = all(at in self.kept for at in range(place + 1, len(self._rows)))
        self._again = None if is_last else again
        for at, bundle in enumerate(again, self._read_again):
            self._read_again = at + 1
            if at == place:
                return bundle
            if at not in self.kept and at >= self._wanted[self._ranks[at]]:
                self._ahead[at] = bundle
        return next(bundles_of(self._dataset))


class Dealer:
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


def bundles_of(dataset: Dataset) -> Iterator[RefBundle]:
    """One pass over its blocks, in their order. Every Ray dataset is read through this."""
    return (bundle for bundle in in_order(dataset).iter_internal_ref_bundles() if bundle.num_rows())


def in_order(dataset: Dataset) -> Dataset:
    copy = Dataset.copy(dataset, _deep_copy=True)
    copy.context.execution_options.preserve_order = True
    return copy
