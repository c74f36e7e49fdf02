"""Tells `jit_compile="auto"` from `False`. Without a GPU, Keras's `compile` turns the one into the other."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Any, Iterator

import keras

_TRAINER = next(kind for kind in keras.Model.__mro__ if "compile" in vars(kind))
_lock = threading.Lock()
_plain, _users = _TRAINER.compile, 0


@functools.wraps(_plain)
def _compile_and_note(model: Any, *args: object, **kwargs: object) -> None:
    _plain(model, *args, **kwargs)
    given = inspect.signature(_plain).bind(model, *args, **kwargs).arguments
    # On an object that the next `compile` replaces, and that is saved without its attributes.
    model._compile_config.was_auto = given.get("jit_compile", "auto") == "auto"


@contextlib.contextmanager
def noting_auto() -> Iterator[None]:
    """For the models that are compiled meanwhile, on any thread."""
    global _users
    with _lock:
        _users += 1
        _TRAINER.compile = _compile_and_note
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _TRAINER.compile = _plain


def jit_compile_of_model(model: keras.Model) -> bool | None:
    """None if it was left to `"auto"`, and Keras has not turned it on."""
    was_auto = getattr(getattr(model, "_compile_config", None), "was_auto", False)
    return bool(model.jit_compile) or (None if was_auto else False)
