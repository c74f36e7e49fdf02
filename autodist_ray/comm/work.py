"""A handle on a collective that has been started, and can be waited for."""

from __future__ import annotations

from typing import Callable, Generic, TypeVar

T = TypeVar("T")


class Work(Generic[T]):
    """A collective whose sends are queued. Its inputs must not change until `wait` returns."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish = finish
        self._result: list[T] = []

    def wait(self) -> T:
        """Block until the result is here. Later calls return it again."""
        if not self._result:
            self._result.append(self._finish())
            del self._finish
        return self._result[0]


def ready(result: T) -> Work[T]:
    return Work(lambda: result)
