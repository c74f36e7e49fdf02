"""Counts a run's steps, and where its time goes. A run is a `distribute()` block, or a trainer."""

from __future__ import annotations

import contextlib
import enum
import time
from typing import Iterator, Mapping, Sequence

from autodist_ray.protocol.messages import Effort, Progress

# A longer pause between two steps of a loop is not the reading of a batch.
_LONGEST_READ_S = 5.0
# A host counts as slow if a row takes it so many times as long as it takes the fastest.
SLOW_FROM = 1.3


class Spent(enum.Enum):
    COMPUTING = "computing"
    DATA = "waiting for data"
    COLLECTIVES = "collectives"
    UPKEEP = "starting and recovering"


class Tally:
    """The thread that makes the run's calls writes it, and any thread may read it."""

    def __init__(self) -> None:
        self.steps_on_hosts = self.steps_on_driver = self.rows = self.failures = 0
        self.hosts = self.most_hosts = 0
        self.seconds: dict[Spent, float] = dict.fromkeys(Spent, 0.0)
        self.lost_to_slow_hosts_s = 0.0
        """Of the computing and the collectives, what the steps would save if every host were as fast as the fastest."""
        self.row_s: Mapping[str, float] = {}
        """By host, the seconds that a row takes to compute. Recent chunks count most."""
        self.snapshot_at: float | None = None
        """By `time.monotonic`."""
        self.state = "starting"
        self.running = 0, 0
        """The steps and the rows of the chunk that is running, as far as they are known."""
        self._first_seen: tuple[int, int] | None = None
        self._ended_at: float | None = None

    @property
    def slowest_host(self) -> str | None:
        return max(self.row_s, key=self.row_s.__getitem__) if len(self.row_s) > 1 else None

    @contextlib.contextmanager
    def timing(self, kind: Spent, state: str | None = None) -> Iterator[None]:
        """What is counted meanwhile, under any kind, is not counted twice."""
        start, counted, before = time.monotonic(), sum(self.seconds.values()), self.state
        self.state = state or before
        try:
            yield
        finally:
            self.seconds[kind] += max(time.monotonic() - start - (sum(self.seconds.values()) - counted), 0)
            self.state = before if self.state == state else self.state

    def follow(self, progress: Sequence[Progress]) -> None:
        """While a chunk runs."""
        if progress:
            now = max(each.steps for each in progress), sum(each.rows for each in progress)
            first = self._first_seen = self._first_seen or now
            self.running = max(now[0] - first[0], 0), max(now[1] - first[1], 0)

    def note_chunk(self, efforts: Mapping[str, Sequence[Effort]], steps: int, rows: int) -> None:
        """`efforts` are by host. There are none on the AutoDist engine."""
        self.running, self._first_seen, self.state = (0, 0), None, "training"
        self.steps_on_hosts, self.rows = self.steps_on_hosts + steps, self.rows + rows
        self.hosts, self.most_hosts = len(efforts), max(self.most_hosts, len(efforts))
        every = [effort for own in efforts.values() for effort in own]
        if not every:
            return
        # Replicas that share a host wait for its first, so they seem as busy as that.
        busiest = max(every, key=lambda effort: effort.busy_s)
        longest_s = max(effort.seconds + effort.closing_s for effort in every)
        if any(effort.has_traced for effort in every):
            self.seconds[Spent.UPKEEP] += longest_s
            return
        self.seconds[Spent.DATA] += busiest.input_s
        self.seconds[Spent.COMPUTING] += busiest.busy_s - busiest.input_s
        self.seconds[Spent.COLLECTIVES] += longest_s - busiest.busy_s
        row_s = {
            host: (own[0].busy_s - own[0].input_s) / own[0].rows for host, own in efforts.items() if own and own[0].rows
        }
        weight = min(longest_s / 5, 1)
        self.row_s = {host: weight * now + (1 - weight) * self.row_s.get(host, now) for host, now in row_s.items()}
        if len(row_s) > 1 and max(row_s.values()) >= SLOW_FROM * min(row_s.values()):
            at_best_s = min(row_s.values()) * sum(effort.rows for effort in every) / len(every)
            self.lost_to_slow_hosts_s += max(busiest.busy_s - busiest.input_s - at_best_s, 0)

    @contextlib.contextmanager
    def step_of_a_loop(self) -> Iterator[None]:
        """The script's own code between two such steps is taken to be its reading of a batch."""
        if self._ended_at and time.monotonic() - self._ended_at < _LONGEST_READ_S:
            self.seconds[Spent.DATA] += time.monotonic() - self._ended_at
        self._ended_at = None
        yield
        self._ended_at = time.monotonic()
