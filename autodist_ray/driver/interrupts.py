"""Defers Ctrl-C and SIGTERM until the step has ended, and then runs their handlers."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Callable, Iterator, Optional

_Handler = Callable[[int, Optional[FrameType]], object]
_handlers: dict[int, _Handler] = {}
"""Those that are being held back."""
_pending: list[int] = []
_is_allowed = False
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_forking = threading.local()


class Terminated(SystemExit):
    """SIGTERM came, and the script has no handler for it."""


def is_pending() -> bool:
    return bool(_pending) and _is_main()


def is_ctrl_c() -> bool:
    return any(_handlers.get(number) is signal.default_int_handler for number in _pending)


@contextlib.contextmanager
def ending_gently() -> Iterator[None]:
    """Where the script has no handler of its own, SIGTERM raises `Terminated`, once."""
    before = signal.getsignal(signal.SIGTERM)
    # A script that calls `ray.init` itself gets Ray's.
    if not _is_main() or not (before is signal.SIG_DFL or getattr(before, "__module__", "") == "ray._private.worker"):
        yield
        return
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) in (_terminate, _ignore):
            signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A signal's handler runs on leaving, as it would after a step in one process. A second signal does not wait."""
    global _is_allowed
    if not _is_main():
        yield
    elif _handlers:
        was_allowed, _is_allowed = _is_allowed, False
        try:
            yield
        finally:
            _is_allowed = was_allowed
    else:
        with ending_gently(), _held():
            yield


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For a long wait inside `deferred`, in which nothing can be lost."""
    global _is_allowed
    if not _is_main() or not _handlers:
        yield
        return
    was_allowed, _is_allowed = _is_allowed, True
    try:
        while _pending:
            number = _pending.pop(0)
            _handlers[number](number, None)
        yield
    finally:
        _is_allowed = was_allowed


@contextlib.contextmanager
def _held() -> Iterator[None]:
    for number in map(int, _SIGNALS):
        if callable(handler := signal.getsignal(number)):
            _handlers[number] = handler
            signal.signal(number, _note)
    try:
        yield
    finally:
        for number, handler in _handlers.items():
            if signal.getsignal(number) is _note:
                signal.signal(number, handler)
        due = [(each, _handlers[each]) for each in _pending]
        _handlers.clear()
        _pending.clear()
        for each, handler in due:
            handler(each, None)


def _note(number: int, frame: FrameType | None) -> None:
    is_repeated = number in _pending
    if _is_allowed or (is_repeated and _handlers[number] is not _terminate):
        if is_repeated:
            _pending.remove(number)
        _handlers[number](number, frame)
    elif not is_repeated:
        _pending.append(number)


def _terminate(number: int, frame: FrameType | None) -> None:
    # Schedulers send it again, which must not cut the saving short.
    signal.signal(signal.SIGTERM, _ignore)
    raise Terminated(128 + number)


def _ignore(number: int, frame: FrameType | None) -> None:
    """Unlike `SIG_IGN`, it is not handed down to new processes."""


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _before_fork() -> None:
    """A signal that reached the child before it had the script's handlers back would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """A worker of the script's, such as a `PyDataset`'s, takes no steps. Its pool must be able to terminate it."""
    for number, handler in _handlers.items():
        if signal.getsignal(number) is _note:
            signal.signal(number, handler)
    if signal.getsignal(signal.SIGTERM) in (_terminate, _ignore):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _handlers.clear()
    _pending.clear()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
