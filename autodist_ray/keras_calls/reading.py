"""Takes the place of Keras's epoch iterator. Where no callback needs each batch, it hands over many at a time."""

from __future__ import annotations

import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from autodist_ray.engine.builtin.compat import keras_loops, watching
from autodist_ray.engine.builtin.data.sent import SentBatch
from autodist_ray.keras_calls.sources import Source

# A stretch is long enough for a call to cost little, and short enough for the progress bar and for Ctrl-C.
_STRETCH_S, _FIRST_READ_S = 0.4, 0.02
_MAX_BYTES, _MAX_STEPS = 32 << 20, 2000


class Ticket(NamedTuple):
    """What Keras's loop passes to its step function in place of an iterator."""

    run: Callable[[], object]


class _Execution(NamedTuple):
    begin: int
    end: int
    batches: Sequence[SentBatch]


@dataclass
class _Stretch:
    executions: list[_Execution] = field(default_factory=list)
    is_last: bool = False
    error: BaseException | None = None
    """What reading raised after these. `StopIteration` is how Keras learns that the data has ended."""


@dataclass
class Pace:
    """How many steps make a stretch. It outlives a call."""

    steps: int = 1

    def learn(self, steps: int, seconds: float) -> None:
        self.steps = max(1, min(int(steps * _STRETCH_S / seconds), 8 * self.steps, _MAX_STEPS))


class Reading:
    """`run` takes batches and returns their logs, or with `predicts`, a list of their outputs."""

    def __init__(
        self,
        source: Source,
        steps: int | None,
        per_execution: int,
        run: Callable[[Sequence[SentBatch]], Any],
        pace: Pace | None,
        predicts: bool,
    ) -> None:
        self._epochs = keras_loops.Epochs(source.adapter, source.open_pass, steps, per_execution)
        self._source, self._per_execution, self._run = source, per_execution, run
        self._pace, self._predicts = pace, predicts
        self.on_epoch: Callable[[], None] = lambda: None
        self.reset, self.catch_stop_iteration = self._epochs.reset, self._epochs.catch_stop_iteration

    @property
    def num_batches(self) -> int | None:
        return self._epochs.num_batches

    def __iter__(self) -> Iterator[tuple[object, ...]]:
        self.on_epoch()
        for begin, end, run in self._in_stretches(self._pace) if self._pace else self._one_by_one():
            yield self._epochs.for_loop(begin, end, iter([Ticket(run)]) if self._predicts else Ticket(run))

    def _one_by_one(self) -> Iterator[tuple[int, int, Callable[[], object]]]:
        def run(batches: Iterator[SentBatch]) -> object:
            result = self._run(self._take(batches))
            return keras_loops.join_outputs(result) if self._predicts else result

        for begin, end, batches in self._epochs.executions():
            yield begin, end, functools.partial(run, batches)

    def _in_stretches(self, pace: Pace) -> Iterator[tuple[int, int, Callable[[], object]]]:
        executions, reader = self._epochs.executions(), ThreadPoolExecutor(1, "autodist-reader")
        stretch = self._read(executions, pace.steps, _FIRST_READ_S)
        try:
            while True:
                following = None if stretch.is_last else reader.submit(self._read, executions, pace.steps, _STRETCH_S)
                yield from self._tickets(stretch.executions, pace)
                if following is None:
                    break
                stretch = following.result()
        finally:
            reader.shutdown(wait=False)
        if stretch.error:
            yield 0, 0, functools.partial(_raise, stretch.error)
        # The data's own `on_epoch_end` comes after the last step.
        next(executions, None)

    def _tickets(self, executions: Sequence[_Execution], pace: Pace) -> Iterator[tuple[int, int, Callable[[], object]]]:
        def run() -> Any:
            batches, start = [batch for execution in executions for batch in execution.batches], time.monotonic()
            result = self._run(batches)
            pace.learn(len(batches), time.monotonic() - start)
            return result

        if executions and not self._predicts:
            yield executions[0].begin, executions[-1].end, run
        elif executions:
            outputs = iter(run())
            for begin, end, batches in executions:
                yield begin, end, functools.partial(keras_loops.join_outputs, [next(outputs) for _ in batches])

    def _read(self, executions: Iterator[tuple[int, int, Iterator[SentBatch]]], steps: int, limit_s: float) -> _Stretch:
        stretch, nbytes, deadline = _Stretch(), 0, time.monotonic() + limit_s
        try:
            for begin, end, batches in executions:
                taken = self._take(batches)
                stretch.executions.append(_Execution(begin, end, taken))
                steps, nbytes = steps - len(taken), nbytes + sum(batch.nbytes for batch in taken)
                if self.num_batches and end + 1 >= self.num_batches:
                    break
                if steps <= 0 or nbytes > _MAX_BYTES or time.monotonic() > deadline:
                    return stretch
        except Exception as error:
            stretch.error = error
        stretch.is_last = True
        return stretch

    def _take(self, batches: Iterator[SentBatch]) -> list[SentBatch]:
        watching.announce(self._source.captured)
        return [next(batches), *itertools.islice(batches, self._per_execution - 1)]


def _raise(error: BaseException) -> None:
    raise error
