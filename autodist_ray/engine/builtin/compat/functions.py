"""The one private name of a `tf.function` that the driver needs too, which must not import TensorFlow for it."""

from __future__ import annotations


def jit_compile_of(function: object) -> bool | None:
    """None if it was not given, or this is no `tf.function`."""
    return getattr(function, "_jit_compile", None)
