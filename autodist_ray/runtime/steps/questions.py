"""Lets a replica wait, in the middle of a step, for the driver to run an op that only the driver can."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Sequence

from autodist_ray.errors import TrainingError
from autodist_ray.protocol.messages import Answer, Question

_POLL_S = 0.25


class Questions:
    """The open questions of one host. The driver keeps the deadline, and halts the run if it gives up."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: dict[int, Question] = {}
        self._answers: dict[int, Answer] = {}
        self._asked: Counter[int] = Counter()
        self._chunks, self._is_halted = 0, False

    def ask(self, rank: int, trace: int, origin: int, inputs: Sequence[bytes]) -> Sequence[bytes]:
        with self._changed:
            self._asked[rank] += 1
            self._open[rank] = Question(rank, self._asked[rank], trace, origin, inputs)
            self._changed.notify_all()
            self._changed.wait_for(lambda: rank in self._answers or self._is_halted)
            answer = self._answers.pop(rank, None)
        if answer is None or answer.error:
            raise TrainingError(answer.error if answer else "Another replica has failed.")
        return answer.outputs

    def next(self, answer: Answer | None) -> Question | None:
        """Takes the answer to the last question. None after a short wait, or when the chunk ends."""
        with self._changed:
            if answer:
                del self._open[answer.rank]
                self._answers[answer.rank] = answer
                self._changed.notify_all()
            chunks = self._chunks
            self._changed.wait_for(lambda: self._open or self._chunks != chunks, _POLL_S)
            return next(iter(self._open.values()), None)

    def end_chunk(self) -> None:
        with self._changed:
            self._chunks, self._asked = self._chunks + 1, Counter()
            self._changed.notify_all()

    def halt(self) -> None:
        with self._changed:
            self._is_halted = True
            self._changed.notify_all()
