"""Which callbacks need to hear of every batch. Without any, steps loop on the hosts."""

from __future__ import annotations

import enum
from typing import Any

import keras

from autodist_ray.engine.builtin.compat import keras_loops


class Phase(enum.Enum):
    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"

    @property
    def function(self) -> str:
        """The attribute in which a Keras model keeps the traced step."""
        return f"{self.value}_function"


def listed(callbacks: Any) -> list[Any]:
    return list(getattr(callbacks, "callbacks", None) or keras.tree.flatten(callbacks or []))


def needs_batches(callbacks: object, phase: Phase, follows_bar: bool = False) -> bool:
    """`follows_bar` says that a progress bar is told of some batches in any case."""
    names = [f"on_{phase.value}_batch_{moment}" for moment in ("begin", "end")]
    names += ["on_batch_begin", "on_batch_end"] if phase is Phase.TRAIN else []
    return any(_listens(callback, name, follows_bar) for callback in listed(callbacks) for name in names)


def _listens(callback: Any, name: str, follows_bar: bool) -> bool:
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
