"""Calls `model_creator`, and binds the training and validation steps to what it returns."""

from __future__ import annotations

import functools
from typing import Sequence

import keras
import tensorflow as tf

from autodist_ray.compat.hooks import jit_compile_of
from autodist_ray.compat.keras_compile import jit_compile_of_model, noting_auto
from autodist_ray.errors import ConfigError
from autodist_ray.model import randomness, tables, variable_files
from autodist_ray.protocol.job import Code, Context, Models, StepFunction, as_arguments, call_creator, shards_itself

Step = StepFunction


class UserCode:
    """Calls `model_creator`. The steps then take only a batch."""

    def __init__(self, given: Code, rank: int, size: int, seed: int | None) -> None:
        self.given, self.rank, self.size = given, rank, size
        with randomness.CREATOR_LOCK, noting_auto(), tables.left_unallocated(
            tables.Purpose.CREATING
        ), variable_files.in_use():
            if seed is not None:
                keras.utils.set_random_seed(seed)
            self.created = call_creator(given["model_creator"], given["config"], Context(rank, size))
        if self.created is None:
            raise ConfigError("model_creator returned None. Return the model.")
        self.models: Sequence[Models] = as_arguments(self.created)
        self.is_compiled = given["train_step"] is None
        self.compiled = compiled = next((m for m in self.models if isinstance(m, keras.Model) and m.compiled), None)
        can_train = compiled and (compiled.optimizer or type(compiled).train_step is not keras.Model.train_step)
        train_step = self._step(given["train_step"], compiled.train_step if compiled and can_train else None)
        if train_step is None:
            raise ConfigError(
                "With train_step=None, model_creator must return a compiled Keras model. "
                "Call model.compile(optimizer, loss) in it, or pass a train_step."
            )
        self.train_step = train_step
        self.validation_step = self._step(given["validation_step"], compiled.test_step if compiled else None)

    @property
    def shards_itself(self) -> bool:
        return shards_itself(self.given)

    def jit_compile(self, is_training: bool, on_gpus: bool) -> bool | None:
        """What a step says of XLA. None leaves it to the strategy."""
        own = self.given["train_step" if is_training else "validation_step"]
        return jit_compile_of_model(self.compiled, on_gpus) if own is None and self.compiled else jit_compile_of(own)

    def _step(self, given: Step | None, of_model: Step | None) -> Step | None:
        if given is not None:
            return functools.partial(given, *self.models)
        return functools.partial(_on_one_batch, of_model) if of_model else None


def _on_one_batch(step: Step, *inputs: tf.Tensor) -> tf.Tensor:
    return step(inputs[0] if len(inputs) == 1 else inputs)
