"""Lets one thread take over calls into a library, while all others see it unchanged."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator, Mapping

Handler = Callable[..., Any]
_local = threading.local()


def _handler_for(event: str) -> Handler | None:
    return getattr(_local, "handlers", {}).get(event)


def intercept(owner: Any, name: str, event: str) -> None:
    """Send calls of `owner.name` to the thread's handler of `event`, with the original as first argument."""
    original = vars(owner).get(name)
    if original is None or hasattr(original, "autodist_event"):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        handler = _handler_for(event)
        return original(*args, **kwargs) if handler is None else handler(original, *args, **kwargs)

    # The second attribute tells AutoGraph not to convert the wrapper.
    vars(wrapper).update(autodist_event=event, autograph_info__=None)
    setattr(owner, name, wrapper)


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
