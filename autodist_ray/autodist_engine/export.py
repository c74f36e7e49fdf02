"""Tells the model's variables from the optimizer's, and makes the model again with trained values."""

from __future__ import annotations

import contextlib
import inspect
import pickle
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from autodist_ray.errors import ConfigError
from autodist_ray.protocol.job import Context, Models, as_arguments, call_creator
from autodist_ray.protocol.messages import Recipe


@contextlib.contextmanager
def model_variables(found: list[tf.Variable], values: Mapping[str, np.ndarray] | None = None) -> Iterator[None]:
    """Collect the variables that are made, less an optimizer's. With `values`, they start from those."""

    def create(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        if _inside_optimizer():
            return next_creator(**kwargs)
        if values is None:
            found.append(next_creator(**kwargs))
        else:
            with tf.init_scope():
                value = np.array(values[f"model/{len(found)}"])
                found.append(next_creator(**{**kwargs, "initial_value": value}))
        return found[-1]

    with tf.variable_creator_scope(create):
        yield


def _inside_optimizer() -> bool:
    frame, kinds = inspect.currentframe(), (tf.keras.optimizers.Optimizer, tf.compat.v1.train.Optimizer)
    while frame is not None and not isinstance(frame.f_locals.get("self"), kinds):
        frame = frame.f_back
    return frame is not None


def materialize(recipe: Recipe, fetch: Callable[..., Mapping[str, np.ndarray]]) -> Models:
    code, _, size, description, _ = recipe
    values, found = fetch("model/"), []  # type: ignore[var-annotated]
    with model_variables(found, values):
        created = call_creator(code["model_creator"], code["config"], Context(0, size))

    def build() -> None:
        """The rest are built by the first step, which is traced but not run."""
        types = pickle.loads(description.batch_types)
        with model_variables(found, values):
            code["train_step"](*as_arguments(created), *placeholders(types))

    if len(found) < len(values):
        tf.compat.v1.wrap_function(build, [])
    if [tuple(v.shape) for v in found] != [values[f"model/{i}"].shape for i in range(len(values))]:
        raise ConfigError("model_creator made other variables here than on the hosts. It must make the same each time.")
    return created


def placeholders(types: Any) -> Any:
    return tf.nest.map_structure(lambda spec: tf.compat.v1.placeholder(spec.dtype, spec.shape, "input"), types)
