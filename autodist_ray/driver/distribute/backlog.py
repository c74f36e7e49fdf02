"""Runs the steps of a loop that does not wait for them: in order, on a thread, and many to a call of the hosts."""

from __future__ import annotations

import threading
import time
import weakref
from concurrent import futures
from typing import NamedTuple, Sequence

from autodist_ray.driver.distribute.epoch_iterator import MAX_CHUNK_BYTES, Pace
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.distribute.remote_step import Batches, RemoteStep, TracedBatch
from autodist_ray.errors import TrainingError
from autodist_ray.protocol.messages import Returned

_LATE = "\nThis is the error of an earlier call, whose result had not been read. The calls since then were not run."


class Result:
    """What a step returns, if this is still held when the step runs."""

    value: Returned = None
    is_there = False


class _Call(NamedTuple):
    traced: TracedBatch
    result: weakref.ref[Result]


class Backlog:
    """While one chunk is on the hosts, the next fills up. An error waits for the next `add` or `finish`."""

    def __init__(self) -> None:
        self._lock, self._thread = threading.RLock(), futures.ThreadPoolExecutor(1, "autodist-backlog")
        self._local, self._pace = threading.local(), Pace()
        self._target: tuple[Program, RemoteStep] | None = None
        self._filling: list[_Call] = []
        self._nbytes = 0
        self._running: futures.Future[None] | None = None
        self._error: BaseException | None = None

    def add(self, program: Program, step: RemoteStep, traced: TracedBatch) -> Result:
        with self._lock:
            if self._error or self._target != (program, step):
                self.finish()
                self._target, self._pace = (program, step), Pace()
            # Without this call: the script still holds the last one's result, which would cut the chunk in two.
            if len(self._filling) >= self._pace.steps or self._nbytes > MAX_CHUNK_BYTES:
                self._send()
            result = Result()
            self._filling.append(_Call(traced, weakref.ref(result)))
            self._nbytes += traced.batch.nbytes
            if self._running is None or self._running.done():
                self._send()
            return result

    def wait(self) -> None:
        """Until every call has been run, or one has failed."""
        if (self._filling or self._running) and not getattr(self._local, "is_worker", False):
            with self._lock:
                self._send()
                self._join()

    def finish(self) -> None:
        self.wait()
        error, self._error, self._target = self._error, None, None
        if error:
            raise error

    def _join(self) -> None:
        if self._running:
            self._running.result()
        self._running = None

    def _send(self) -> None:
        self._join()
        if self._filling and self._target and not self._error:
            self._running = self._thread.submit(self._run, *self._target, self._filling)
        self._filling, self._nbytes = [], 0

    def _run(self, program: Program, step: RemoteStep, calls: Sequence[_Call]) -> None:
        self._local.is_worker, start, begin = True, time.monotonic(), 0
        try:
            for end, call in enumerate(calls, 1):
                result = call.result()
                # The hosts give only the result of a chunk's last step.
                if result or end == len(calls):
                    outcome = program.run(Batches(step, [each.traced for each in calls[begin:end]], bool(result)))
                    if result:
                        result.value, result.is_there = outcome.value, True
                    begin = end
            self._pace.learn(len(calls), time.monotonic() - start)
        except BaseException as error:
            if isinstance(error, TrainingError):
                error.args = (f"{error}{_LATE}",)
            self._error = error
