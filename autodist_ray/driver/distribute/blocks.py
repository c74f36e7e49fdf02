"""Which `distribute()` block a thread works in, and whether a call of its goes to the cluster."""

from __future__ import annotations

import contextlib
import os
import threading
from types import TracebackType
from typing import Iterator

from autodist_ray.driver.distribute.session import Session
from autodist_ray.errors import AutodistRayError

_open: list[Session] = []
"""On any thread."""


class _Thread(threading.local):
    is_on_driver = False

    def __init__(self) -> None:
        self.blocks: list[Session] = []


_thread = _Thread()


def _stay_on_driver() -> None:
    """A forked process has none of the threads that keep its parent's connection to Ray."""
    _thread.is_on_driver = True


os.register_at_fork(after_in_child=_stay_on_driver)


def own() -> Session | None:
    """The innermost that this thread has opened."""
    return _thread.blocks[-1] if _thread.blocks else None


def current() -> Session | None:
    """A thread that has opened none works in the latest. None inside `on_driver`."""
    return None if _thread.is_on_driver else next(reversed(_thread.blocks or _open[:]), None)


@contextlib.contextmanager
def opened(block: Session) -> Iterator[None]:
    _open.append(block)
    # The command opens its block on whichever thread first imports TensorFlow, and closes it on the main one.
    of_thread = _thread.blocks
    of_thread.append(block)
    try:
        yield
    finally:
        of_thread.remove(block)
        # A call of another thread's may be running in this block, and needs the patches to its end.
        with block.in_use:
            _open.remove(block)


@contextlib.contextmanager
def on_driver() -> Iterator[None]:
    """What this thread calls meanwhile is left to Keras and TensorFlow."""
    before, _thread.is_on_driver = _thread.is_on_driver, True
    try:
        yield
    finally:
        _thread.is_on_driver = before


@contextlib.contextmanager
def claimed(block: Session) -> Iterator[bool]:
    """For the length of a call. Gives False if another thread is in one."""
    if not block.in_use.acquire(blocking=False):
        yield False
        return
    try:
        block.connect()
        yield True
    finally:
        block.in_use.release()


class BriefErrors:
    """Drops the frames of our own errors, whose text has those that matter. `contextmanager` would put them back."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, frames: TracebackType | None) -> None:
        if isinstance(error, AutodistRayError):
            raise error.with_traceback(None) from error.__cause__
