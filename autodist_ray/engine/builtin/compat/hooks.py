"""Lets one thread take over calls into a library, while all others see it unchanged."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Callable, Iterator, Mapping, TypeVar

Handler = Callable[..., object]
F = TypeVar("F", bound=Handler)
T = TypeVar("T")
_local = threading.local()
_originals: dict[tuple[object, str], Handler] = {}


def intercept(owner: object, name: str, event: str) -> None:
    """Send calls of `owner.name` to the thread's handler of `event`, with the original as first argument."""
    original = vars(owner).get(name)
    if original is None or (owner, name) in _originals:
        return

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        handler = getattr(_local, "handlers", {}).get(event)
        return original(*args, **kwargs) if handler is None else handler(original, *args, **kwargs)

    _originals[owner, name] = original
    setattr(owner, name, unconverted(wrapper))


def offer(event: str, value: T, *args: object) -> T:
    """What this thread's handler of `event` makes of a value, or with none, the value."""
    handler = getattr(_local, "handlers", {}).get(event)
    return value if handler is None else handler(value, *args)


def current() -> Mapping[str, Handler]:
    return getattr(_local, "handlers", {})


def remove_all() -> None:
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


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


def family(kind: type) -> list[type]:
    """A class and all its subclasses."""
    children: list[type] = kind.__subclasses__()
    return [kind, *(member for child in children for member in family(child))]
