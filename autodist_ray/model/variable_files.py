"""Keeps a large model's Keras variables in temporary files, so that the process which makes it never holds it whole.

Keras makes each variable as it always does, with its own first values. Once the large ones add up to 64 MiB, each
further one then moves to a memory-mapped file. It stays an ordinary variable: TensorFlow reads the file, and copies the
values into memory if it has to change them. Loading and saving pass through memory one variable at a time.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Iterator

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint import mapped
from autodist_ray.compat import watching
from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compat.patches import PatchSet
from autodist_ray.model import memory, tables
from autodist_ray.model.arrays import static_bytes, view

_lock = threading.RLock()
_shelves: list[mapped.Shelf] = []
"""One for each use."""
_large: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()
"""Those that were made during a use, and have stayed in memory."""


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """For the variables that are made meanwhile, on any thread."""
    with _PATCHES.applied(), contextlib.closing(mapped.Shelf()) as shelf:
        _shelves.append(shelf)
        try:
            yield
        finally:
            with _lock:
                _shelves.remove(shelf)


def has(variable: tf.Variable) -> bool:
    """Whether its values are in a file now."""
    return _is_large(variable) and mapped.holds(view(watching.unseen_value(variable)))


def stay_patched_for(variable: keras.Variable) -> None:
    """For as long as it lives, so that it can be saved later."""
    patches = contextlib.ExitStack()
    patches.enter_context(_PATCHES.applied())
    weakref.finalize(variable, patches.close).atexit = False


def _is_large(variable: tf.Variable) -> bool:
    if not (isinstance(variable, tf.Variable) and tf.executing_eagerly() and "CPU" in variable.device):
        return False
    return mapped.is_worth_packing(static_bytes(variable), variable.dtype.name) and bool(variable.is_initialized())


def _move_to_a_file(variable: tf.Variable) -> None:
    with _lock:
        values = _shelves[-1].put(view(variable.value())) if _shelves else None
    if values is not None:
        memory.assign(variable, values)


def _initialize(original: Handler, variable: keras.Variable, value: tf.Tensor) -> None:
    original(variable, value)
    own = raw(variable)
    if _shelves and _is_large(own) and not tables.is_unallocated(own) and not has(own):
        if (
            static_bytes(own) + sum(static_bytes(raw(each)) for each in list(_large.values()))
            < mapped.MAPPED_FROM_BYTES
        ):
            _large[id(variable)] = variable
        else:
            _move_to_a_file(own)
            stay_patched_for(variable)


def _assign(original: Handler, variable: keras.Variable, value: tf.Tensor) -> None:
    was_in_a_file = bool(_shelves) and has(raw(variable))
    original(variable, value)
    if was_in_a_file and not has(raw(variable)):
        _move_to_a_file(raw(variable))


def _as_array(original: Handler, variable: keras.Variable, *args: object, **kwargs: object) -> np.ndarray:
    values = original(variable, *args, **kwargs)
    if has(raw(variable)):
        mapped.drop_pages()
    return values


def _fits_in_memory(original: Handler, model: keras.Model) -> bool:
    """If not, Keras saves and loads the weights through a file on disk."""
    return not any(has(raw(variable)) for variable in model.variables) and original(model)


def _patched(event: str, original: Handler) -> Handler:
    own: dict[str, Handler] = {
        "initialize": _initialize,
        "assign": _assign,
        "array": _as_array,
        "fits": _fits_in_memory,
    }

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return own[event](original, *args, **kwargs)

    return patched


_PATCHES = PatchSet("variable_files", _patched)
