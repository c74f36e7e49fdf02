"""Tells `jit_compile="auto"` from `False`. Without a GPU, Keras's `compile` turns the one into the other."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Any, Iterator

import keras
from keras.src.trainers.trainer import model_supports_jit

_TRAINER = next(kind for kind in keras.Model.__mro__[1:] if "compile" in vars(kind))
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


def jit_compile_of_model(model: keras.Model, on_gpus: bool) -> bool | None:
    """`"auto"` follows the replicas' devices, and not this machine's. None leaves it to the strategy."""
    if getattr(getattr(model, "_compile_config", None), "was_auto", False):
        return model_supports_jit(model) if on_gpus else None
    return bool(model.jit_compile)
