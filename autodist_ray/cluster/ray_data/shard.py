"""One replica's side of a Ray dataset: a `DataIterator` over the blocks that the dealer gives it."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Iterator

import ray
from ray.data import DataContext, DataIterator, Schema

from autodist_ray.compat.registry import private

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.data._internal.execution.interfaces import RefBundle

DatasetStats = private("ray.data._internal.stats:DatasetStats")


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

    def _to_ref_bundle_iterator(self) -> tuple[Iterator[RefBundle], object, None]:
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
