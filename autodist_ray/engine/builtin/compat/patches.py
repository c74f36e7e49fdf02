"""Puts our hooks into TensorFlow and Keras for as long as some thread needs them."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.engine.builtin.compat import devices, hooks, keras_internals, tf_internals
from autodist_ray.engine.builtin.state import memory

_SMALL_SIZE = 1 << 20
_lock = threading.Lock()
_users = 0


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Covers the classes that exist on entry. When the last user leaves, the libraries are as they were."""
    global _users
    with _lock:
        _users += 1
    try:
        with _lock:
            tf_internals.install_hooks()
            keras_internals.install_hooks()
            devices.install_hooks()
            _hook_foreign_optimizers()
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                hooks.remove_all()


@contextlib.contextmanager
def making_state() -> Iterator[None]:
    """Variables made here have no name in TensorFlow's own errors. A kernel for each name is most of their cost."""
    unnamed = lambda original, **settings: original(**{**settings, "debug_name": ""})
    with applied(), hooks.handling({"variable_handle": unnamed, "constant": _filled}):
        yield


def _filled(original: hooks.Handler, constant: Any, shape: Sequence[int], dtype: Any = None) -> object:
    """For `Constant`, Keras would multiply a tensor of ones, and so need twice the memory."""
    is_large = math.prod(shape) > _SMALL_SIZE and not np.ndim(getattr(constant, "value", 0))
    return memory.filled(shape, original(constant, (), dtype)) if is_large else original(constant, shape, dtype)


def _hook_foreign_optimizers() -> None:
    bases = [tf.compat.v1.train.Optimizer]
    if "tf_keras" in sys.modules:
        optimizers = sys.modules["tf_keras"].optimizers
        bases += [optimizers.Optimizer, optimizers.legacy.Optimizer]
    for kind in (member for base in bases for member in hooks.family(base)):
        hooks.intercept(kind, "apply_gradients", "foreign_optimizer")
