"""Which hosts hold which rows of the state, and calls that move them from host to host, past the driver."""

from __future__ import annotations

import itertools
import zlib
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import ray

from autodist_ray.checkpoint import state
from autodist_ray.checkpoint.state import Block, Entry, Holding, Span
from autodist_ray.cluster.team import PendingCall, Team
from autodist_ray.protocol.engine import Engine, StateEngine

Start = Callable[[], Sequence[PendingCall]]
"""Makes the calls of one job. The last is the one that matters."""


class KeptBatch(NamedTuple):
    """Blocks, or changed rows, that a snapshot keeps in the hosts' object stores."""

    spans: Sequence[Span]
    are_changes: bool
    copies: Mapping[str, ray.ObjectRef]
    """By the id of the node that has it. The driver owns them, so they outlive the runners."""


class KeptTables(NamedTuple):
    batches: list[KeptBatch]
    added_bytes: int
    """Of the changes among them."""


class Routes:
    """With no `holdings`, as on the AutoDist engine, any host may hold anything."""

    def __init__(self, team: Team, holdings: Sequence[Mapping[str, set[Holding]]] | None) -> None:
        self.team, self._holdings = team, holdings
        self.are_known = holdings is not None

    @classmethod
    def ask(cls, team: Team) -> Routes:
        return cls(team, team.everywhere(StateEngine.holdings))

    def holders(self, spans: Sequence[Span], only_sources: bool = False) -> list[int]:
        def holds(own: Mapping[str, set[Holding]], span: Span) -> bool:
            found = (each for each in own.get(span.entry.key, ()) if each.is_source or not only_sources)
            # A tensor with no rows is held by all who know it.
            return any(max(each.start, span.start) < min(each.stop, span.stop) or not span.stop for each in found)

        if self._holdings is None:
            return list(range(len(self.team.hosts)))
        return [index for index, own in enumerate(self._holdings) if any(holds(own, span) for span in spans)]

    def batches(self, entries: Iterable[Entry]) -> Iterator[list[Span]]:
        """Cut where one host's rows end and another's begin, so that few have two sources."""
        cuts = lambda key: {each.start for own in self._holdings or () for each in own.get(key, ()) if each.is_source}
        return state.batches(entries, cuts=cuts)

    def write(self, stream: Iterable[list[Block]]) -> None:
        for blocks in stream:
            shared, holders = ray.put(blocks), self.holders(spans_of(blocks))
            self.team.gather([self.team.submit(index, Engine.write, shared) for index in holders])

    def home(self, spans: Sequence[Span]) -> int:
        """A source of the largest. Where that has several, they take turns, so that none gets the whole state."""
        largest = max(spans, key=lambda span: span.nbytes)
        sources = self.holders([largest], only_sources=True)
        return sources[
            zlib.crc32(f"{largest.entry.key} {largest.start}".encode()) % len(sources) if self.are_known else 0
        ]

    def from_others(self, spans: Sequence[Span]) -> list[PendingCall]:
        """Have the sources other than `home` read what they hold. It stays in the object store."""
        others = set(self.holders(spans, only_sources=True)) - {self.home(spans)}
        return [self.team.keep(index, Engine.read, spans) for index in sorted(others)]


def spans_of(blocks: Sequence[Block]) -> list[Span]:
    """Good for finding their holders."""
    return [Span(Entry(block.key, (), ""), block.start, block.stop) for block in blocks]


def in_rounds(team: Team, jobs: Sequence[tuple[int, Start]]) -> list[tuple[PendingCall, object]]:
    """Each host does its jobs in order, while the others do theirs. Returns each job's last call, and its answer."""
    by_host: dict[int, list[int]] = {}
    for number, (host, _) in enumerate(jobs):
        by_host.setdefault(host, []).append(number)
    done: dict[int, tuple[PendingCall, object]] = {}
    for numbers in itertools.zip_longest(*by_host.values()):
        started = {number: jobs[number][1]() for number in numbers if number is not None}
        calls = [call for own in started.values() for call in own]
        answers = dict(zip(calls, team.gather(calls)))
        done.update({number: (own[-1], answers[own[-1]]) for number, own in started.items()})
    return [done[number] for number in range(len(jobs))]
