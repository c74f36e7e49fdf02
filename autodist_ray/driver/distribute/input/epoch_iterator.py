"""Takes the place of Keras's epoch iterator, and hands its loops chunks of batches."""

from __future__ import annotations

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Callable, ContextManager, Iterable, Iterator, NamedTuple, Sequence

from autodist_ray.compat import keras_loops, watching
from autodist_ray.data.iterators import raising
from autodist_ray.driver.distribute.input.sources import Source
from autodist_ray.payload.batches import SentBatch
from autodist_ray.protocol.messages import Phase

# A chunk is long enough for a call to cost little, and short enough for the progress bar and for Ctrl-C.
_CHUNK_S, _FIRST_READ_S = 0.4, 0.02
_MAX_CHUNK_BYTES, _MAX_STEPS = 32 << 20, 2000


class Chunk(NamedTuple):
    """What Keras's loop passes to its step function in place of an iterator. An empty one ends the data."""

    phase: Phase
    batches: Iterable[SentBatch]
    outputs: int = 0
    """For `predict`: how many batches' outputs to return now, if not all. Later chunks ask for the rest."""
    starts_epoch: bool = False


class _Execution(NamedTuple):
    """One turn of Keras's loop: `steps_per_execution` steps."""

    begin: int
    end: int
    batches: Sequence[SentBatch]


@dataclass
class Pace:
    """How many steps make a chunk. It outlives a call."""

    steps: int = 1

    def learn(self, steps: int, seconds: float) -> None:
        self.steps = max(1, min(int(steps * _CHUNK_S / seconds), 8 * self.steps, _MAX_STEPS))


class EpochIterator:
    """With a `pace`, it reads ahead and hands over many executions as one. With none, callbacks hear of each.

    `send_ahead` is given each chunk that has been read while the one before it runs. `waiting` holds while the
    steps have to wait for the reading.
    """

    def __init__(
        self,
        source: Source,
        phase: Phase,
        steps: int | None,
        per_execution: int,
        pace: Pace | None,
        send_ahead: Callable[[Sequence[SentBatch]], None],
        waiting: Callable[[], ContextManager[None]],
    ) -> None:
        self.epochs = keras_loops.Epochs(source.adapter, source.open_pass, steps, per_execution)
        self._source, self._phase, self._per_execution, self._pace = source, phase, per_execution, pace
        self._send_ahead, self._waiting = send_ahead, waiting
        self.reset, self.catch_stop_iteration = self.epochs.reset, self.epochs.catch_stop_iteration

    @property
    def num_batches(self) -> int | None:
        return self.epochs.num_batches

    def __iter__(self) -> Iterator[tuple[int | Chunk | Iterator[Chunk], ...]]:
        executions = self.epochs.executions()
        one_by_one = ((begin, end, Chunk(self._phase, self._take(batches))) for begin, end, batches in executions)
        for number, (begin, end, chunk) in enumerate(self._ahead(executions, self._pace) if self._pace else one_by_one):
            chunk = chunk._replace(starts_epoch=self._phase is Phase.TRAIN and not number)
            yield self.epochs.for_loop(begin, end, iter([chunk]) if self._phase is Phase.PREDICT else chunk)

    def _ahead(self, executions: Iterator[keras_loops.Execution], pace: Pace) -> Iterator[tuple[int, int, Chunk]]:
        reader = ThreadPoolExecutor(1, "autodist-reader")
        with self._waiting():
            read, is_last, rest = self._read(executions, pace.steps, _FIRST_READ_S)
        try:
            while True:
                following = None if is_last else reader.submit(self._read_and_send, executions, pace.steps)
                batches, start = [batch for execution in read for batch in execution.batches], time.monotonic()
                if self._phase is Phase.PREDICT:
                    for number, (begin, end, own) in enumerate(read):
                        yield begin, end, Chunk(self._phase, () if number else batches, len(own))
                elif read:
                    yield read[0].begin, read[-1].end, Chunk(self._phase, batches)
                if read:
                    pace.learn(len(batches), time.monotonic() - start)
                if following is None:
                    break
                with self._waiting():
                    read, is_last, rest = following.result()
        finally:
            reader.shutdown(wait=False)
        if rest is not None:
            yield 0, 0, Chunk(self._phase, rest)
        # The data's own `on_epoch_end` comes after the last step.
        next(executions, None)

    def _read_and_send(
        self, executions: Iterator[keras_loops.Execution], steps: int
    ) -> tuple[list[_Execution], bool, Iterable[SentBatch] | None]:
        read, is_last, rest = self._read(executions, steps, _CHUNK_S)
        self._send_ahead([batch for execution in read for batch in execution.batches])
        return read, is_last, rest

    def _read(
        self, executions: Iterator[keras_loops.Execution], steps: int, limit_s: float
    ) -> tuple[list[_Execution], bool, Iterable[SentBatch] | None]:
        """Also whether they end the epoch; and if that is early, what comes next: no batch, or an error."""
        read: list[_Execution] = []
        nbytes, deadline = 0, time.monotonic() + limit_s
        try:
            for begin, end, batches in executions:
                taken = list(self._take(batches))
                if not taken:
                    return read, True, ()
                read.append(_Execution(begin, end, taken))
                steps, nbytes = steps - len(taken), nbytes + sum(batch.nbytes for batch in taken)
                if self.num_batches and end + 1 >= self.num_batches:
                    break
                if steps <= 0 or nbytes > _MAX_CHUNK_BYTES or time.monotonic() > deadline:
                    return read, False, None
        except Exception as error:
            return read, True, raising(error)
        return read, True, None

    def _take(self, batches: Iterator[SentBatch]) -> Iterator[SentBatch]:
        watching.announce(self._source.captured)
        yield from itertools.islice(batches, self._per_execution)
