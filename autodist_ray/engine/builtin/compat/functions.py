"""The one private name of a `tf.function` that the driver needs too, which must not import TensorFlow for it."""

from __future__ import annotations


def uses_xla(function: object) -> bool:
    return bool(getattr(function, "_jit_compile", False))
