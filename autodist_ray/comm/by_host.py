"""Means over the replicas, of which one exchange crosses the network for each host."""

from __future__ import annotations

from collections import deque
from typing import Callable, Container, Sequence

import numpy as np

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.means import Counts, mean_like, rows_of_a_host, weighted_rows
from autodist_ray.comm.schedule import segment
from autodist_ray.comm.wire import MessageType, Tag
from autodist_ray.comm.work import Work

Arrays = Sequence[np.ndarray]
Weights = Sequence[float]


class ByHost:
    """One replica's side. `hosts` has the ranks of each, which follow one another. The rules of `Collectives` hold.

    A host's first replica, its leader, takes the mean of the host's in rank order, and speaks for them. Where no host
    has two replicas, or there is one host, every replica speaks for itself.
    """

    def __init__(
        self, everyone: Collectives, hosts: Sequence[Sequence[int]], speaks_for: Sequence[Sequence[int]] = ()
    ) -> None:
        """Where `everyone` is only the leaders, `speaks_for` has the ranks behind each."""
        self._speaks_for = speaks_for or [[rank] for rank in range(everyone.size)]
        self.has_leaders = 1 < len(hosts) < everyone.size
        self._everyone = everyone
        self._hosts = hosts if self.has_leaders else [[rank] for rank in range(everyone.size)]
        self._local = next(ranks for ranks in self._hosts if everyone.rank in ranks)
        leads = self.has_leaders and everyone.rank == self._local[0]
        self.leaders = everyone.among([ranks[0] for ranks in hosts]) if leads else everyone
        self._sequence = 0
        self._unsent: deque[tuple[Tag, Work[Work[Arrays]]]] = deque()

    def dense(self, flat: np.ndarray, weights: Weights, label: int, leftover: np.ndarray | None = None) -> Work[Arrays]:
        """The mean, in float32 at least. What rounding to half width loses is written to `leftover`."""
        carried = np.zeros_like(leftover) if leftover is not None and self.has_leaders else leftover

        def combine(terms: Sequence[Arrays], own: Weights) -> Arrays:
            mean = mean_like([term[0] for term in terms], own, widened=True)
            rounded = mean.astype(flat.dtype, copy=False)
            if leftover is not None:
                with np.errstate(all="ignore"):
                    leftover[...] = (mean - rounded) * len(terms)
            return [rounded]

        def exchange(arrays: Arrays, by_host: Weights) -> Work[Arrays]:
            work = self.leaders.all_reduce(arrays[0], by_host, label, carried)

            def finish() -> Arrays:
                mean = work.wait()
                if leftover is not None and carried is not None and carried is not leftover:
                    leftover[...] += carried * (
                        1 if isinstance(weights, Counts) else self._everyone.size / len(self._hosts)
                    )
                return [mean]

            return Work(finish)

        return self._through_leader([flat], weights, label, combine, exchange)

    def slices(self, gradients: Arrays, weights: Weights, label: int) -> Work[Arrays]:
        """The mean of this rank's `segment` of each."""

        def rows(array: np.ndarray, ranks: Sequence[int]) -> slice:
            behind = self._speaks_for
            ends = behind[ranks[0]][0], behind[ranks[-1]][-1]
            first, last = (segment(len(array), rank, behind[-1][-1] + 1) for rank in ends)
            return slice(first.start, last.stop)

        def exchange(arrays: Arrays, by_host: Weights) -> Work[Arrays]:
            came = self.leaders.all_to_all([[x[rows(x, ranks)] for x in arrays] for ranks in self._hosts], label)
            return Work(lambda: [mean_like(terms, by_host) for terms in zip(*came.wait())])

        def own(gradient: np.ndarray, of_host: np.ndarray) -> np.ndarray:
            wanted, start = rows(gradient, [self._everyone.rank]), rows(gradient, self._local).start
            return of_host[wanted.start - start : wanted.stop - start]

        combine = lambda terms, local: [mean_like(each, local) for each in zip(*terms)]
        work = self._through_leader(gradients, weights, label, combine, exchange)
        return Work(lambda: list(map(own, gradients, work.wait())))

    def rows(self, pairs: Arrays, weights: Weights, label: int, keeps_repeats: Container[int] = ()) -> Work[Arrays]:
        """Takes and gives row numbers, then rows, for each table. Summing repeated rows gives the mean.

        No rows are summed for the tables whose place is in `keeps_repeats`.
        """

        def by_table(terms: Sequence[Arrays]) -> list[list[Arrays]]:
            return [[term[at : at + 2] for term in terms] for at in range(0, len(pairs), 2)]

        def exchange(arrays: Arrays, by_host: Weights) -> Work[Arrays]:
            gathered = self.leaders.all_gather(arrays, label)
            return Work(lambda: [x for table in by_table(gathered.wait()) for x in weighted_rows(table, by_host)])

        def combine(terms: Sequence[Arrays], local: Weights) -> Arrays:
            tables = enumerate(by_table(terms))
            return [x for place, table in tables for x in rows_of_a_host(table, local, place in keeps_repeats)]

        return self._through_leader(pairs, weights, label, combine, exchange)

    def _through_leader(
        self,
        arrays: Arrays,
        weights: Weights,
        label: int,
        combine: Callable[[Sequence[Arrays], Weights], Arrays],
        exchange: Callable[[Arrays, Weights], Work[Arrays]],
    ) -> Work[Arrays]:
        by_host: Weights = [sum(weights[rank] for rank in ranks) for ranks in self._hosts]
        by_host = Counts(by_host) if isinstance(weights, Counts) else by_host
        if len(self._local) == 1:
            return exchange(arrays, by_host)
        self._sequence += 1
        everyone, (leader, *others) = self._everyone, self._local
        tag = Tag(MessageType.WITHIN_HOST, self._sequence)
        if everyone.rank != leader:
            everyone.endpoint.send([leader], tag, arrays, label)
            return Work(lambda: everyone.receive(leader, tag, label))

        def start() -> Work[Arrays]:
            terms = [arrays, *(everyone.receive(rank, tag, label) for rank in others)]
            own = [weights[rank] for rank in self._local]
            # A host with no data counts for nothing, whatever it sends.
            return exchange(combine(terms, own) if any(own) else arrays, by_host)

        def finish() -> Arrays:
            while self._unsent:
                self._unsent.popleft()[1].wait()
            result = started.wait().wait()
            everyone.endpoint.send(others, tag, result, label)
            return result

        started = Work(start)
        self._unsent.append((tag, started))
        while self._unsent and all(everyone.endpoint.has(rank, self._unsent[0][0]) for rank in others):
            self._unsent.popleft()[1].wait()
        return Work(finish)
