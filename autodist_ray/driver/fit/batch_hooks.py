"""Finds the callbacks that have batch hooks. Without any, many steps run in one call to the hosts."""

from __future__ import annotations

from typing import Sequence, Union

import keras

from autodist_ray.compat import keras_loops
from autodist_ray.protocol.messages import Phase

Callbacks = Union[Sequence[keras.callbacks.Callback], keras.callbacks.CallbackList, None]


def listed(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    return list(getattr(callbacks, "callbacks", None) or keras.tree.flatten(callbacks or []))


def needs_batches(callbacks: Callbacks, phase: Phase, follows_bar: bool = False) -> bool:
    """`follows_bar` says that a progress bar is told of some batches in any case."""
    names = [f"on_{phase.value}_batch_{moment}" for moment in ("begin", "end")]
    names += ["on_batch_begin", "on_batch_end"] if phase is Phase.TRAIN else []
    return any(_listens(callback, name, follows_bar) for callback in listed(callbacks) for name in names)


def _listens(callback: keras.callbacks.Callback, name: str, follows_bar: bool) -> bool:
    hook, stock = getattr(callback, name, None), keras.callbacks
    function = getattr(hook, "__func__", hook)
    if function in (None, getattr(stock.Callback, name)):
        return False
    if not type(callback).__module__.startswith("keras."):
        return True
    if isinstance(callback, stock.TensorBoard):
        return callback.update_freq != "epoch" or keras_loops.profiles(callback)
    is_followed = follows_bar and isinstance(callback, stock.ProgbarLogger)
    return not is_followed and getattr(callback, "save_freq", None) != "epoch"
