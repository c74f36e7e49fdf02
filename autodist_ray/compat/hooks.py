"""Lets one thread take over calls into a library, while all others see it unchanged."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator, Mapping, TypeVar

Handler = Callable[..., Any]
F = TypeVar("F", bound=Handler)
T = TypeVar("T")
_local = threading.local()


def dispatching(event: str, original: Handler) -> Handler:
    """A function that calls the thread's handler of `event`, with `original` as its first argument."""

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        handler = getattr(_local, "handlers", {}).get(event)
        return original(*args, **kwargs) if handler is None else handler(original, *args, **kwargs)

    return unconverted(wrapper)


def offer(event: str, value: T, *args: object) -> T:
    """What this thread's handler of `event` makes of a value, or with none, the value."""
    handler = getattr(_local, "handlers", {}).get(event)
    return value if handler is None else handler(value, *args)


def current() -> Mapping[str, Handler]:
    return getattr(_local, "handlers", {})


def unconverted(function: F) -> F:
    """Tell AutoGraph to call a function as it is. `do_not_convert` would also stop it for all that this one calls."""
    vars(function)["autograph_info__"] = None
    return function


@contextlib.contextmanager
def handling(handlers: Mapping[str, Handler]) -> Iterator[None]:
    """Replace this thread's handlers. With none, libraries behave as usual."""
    before = getattr(_local, "handlers", {})
    _local.handlers = handlers
    try:
        yield
    finally:
        _local.handlers = before


def jit_compile_of(function: Handler | None) -> bool | None:
    """Of a `tf.function`. None if it was not given, or this is no `tf.function`."""
    return getattr(function, "_jit_compile", None)
