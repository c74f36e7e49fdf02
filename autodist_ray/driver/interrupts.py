"""Holds Ctrl-C back while the state is in no shape to be kept."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Iterator

_pressed = threading.Event()


def is_pending() -> bool:
    return _pressed.is_set() and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The first press is raised on leaving, and a second at once. A handler of the user's own is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        was_pressed = _pressed.is_set()
        _pressed.clear()
    if was_pressed:
        raise KeyboardInterrupt


def _note(*details: object) -> None:
    if _pressed.is_set():
        raise KeyboardInterrupt
    _pressed.set()
