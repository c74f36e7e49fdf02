"""Tells `jit_compile="auto"` from `False`. Without a GPU, Keras's `compile` turns the one into the other."""

from __future__ import annotations

import functools
import inspect

import keras

from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compat.registry import private


def _noting(event: str, original: Handler) -> Handler:
    @functools.wraps(original)
    def compile_and_note(model: keras.Model, *args: object, **kwargs: object) -> None:
        original(model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        # On an object that the next `compile` replaces, and that is saved without its attributes.
        model._compile_config.was_auto = given.get("jit_compile", "auto") == "auto"

    return compile_and_note


noting_auto = PatchSet("compile", _noting).applied
"""For the models that are compiled meanwhile, on any thread."""


def jit_compile_of_model(model: keras.Model, on_gpus: bool) -> bool | None:
    """`"auto"` follows the replicas' devices, and not this machine's. None leaves it to the strategy."""
    if getattr(getattr(model, "_compile_config", None), "was_auto", False):
        return private("keras.src.trainers.trainer:model_supports_jit")(model) if on_gpus else None
    return bool(model.jit_compile)
