"""Makes the user's model outside the runners, and gives it trained values."""

from __future__ import annotations

import contextlib
import pickle
import random
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.compat import keras_internals, tf_internals
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler.trace.crossing import Crossing
from autodist_ray.compiler.trace.tracer import ApplyCall, Tracer
from autodist_ray.errors import ConfigError
from autodist_ray.model import assets, introspect, memory, tables
from autodist_ray.model.user_code import UserCode
from autodist_ray.model.variables import ModelVariables
from autodist_ray.protocol.job import Models
from autodist_ray.protocol.messages import Recipe
from autodist_ray.protocol.step_info import StepInfo
from autodist_ray.runtime.state import bindings


class Copy(NamedTuple):
    """What `model_creator` returns here, still with its first values."""

    program: UserCode
    inventory: ModelVariables
    optimizers: Mapping[int, keras.Optimizer]
    """By their index in the step."""


def make_copy(recipe: Recipe, with_steps_optimizers: bool = False) -> Copy:
    """`with_steps_optimizers` adds those that the step makes for itself."""
    code, seed, size, description, saved_assets = recipe
    step_info, made = description.step, []
    is_hidden = with_steps_optimizers and any(info.place is None for info in step_info.optimizers)
    with _random_state_kept():
        program = UserCode(code, 0, size, seed)
        assets.adopt(program.models, saved_assets)
        # Variables, and a compiled model's metrics, may be built by the first step.
        if program.is_compiled or is_hidden or len(ModelVariables(program.models).members) != len(step_info.variables):
            types = pickle.loads(description.batch_types)
            with tables.left_unallocated(tables.Purpose.TRACING):
                made = (
                    Tracer("")
                    .trace(program.train_step, types, _skip_update, None, lambda: Crossing(1).handlers())
                    .calls
                )
    inventory = ModelVariables(program.models)
    _check_shapes(inventory, [entry.shape for entry in step_info.variables])
    optimizers = held_optimizers(inventory, step_info)
    if is_hidden:
        optimizers.update({info.optimizer: call.optimizer for info, call in zip(step_info.calls, made)})
    return Copy(program, inventory, optimizers)


def _skip_update(number: int, call: ApplyCall) -> None:
    keras_internals.show_loss_scale(call.optimizer)


def held_optimizers(inventory: ModelVariables, step_info: StepInfo) -> dict[int, keras.Optimizer]:
    places = {index: info.place for index, info in enumerate(step_info.optimizers) if info.place is not None}
    return {index: inventory.optimizers[at] for index, at in places.items() if at < len(inventory.optimizers)}


def variables_by_key(
    inventory: ModelVariables, optimizers: Mapping[int, keras.Optimizer], step_info: StepInfo
) -> dict[str, tf.Variable]:
    """The variable that holds each tensor of the state. It builds the optimizers."""
    found = {member.entry.key: member.variable for member in inventory.members}
    positions = {id(member.variable): (member.position, None) for member in inventory.members}
    unallocated = {tuple(table.shape) for table in inventory.sharded.values() if tables.is_unallocated(raw(table))}
    for index, optimizer in optimizers.items():
        if not optimizer.built:
            with tables.unallocated_if_shaped(unallocated), tables.left_unallocated(tables.Purpose.CREATING):
                optimizer.build([inventory.members[at].wrapper for at in step_info.optimizers[index].positions])
            optimizer.built = True
        state = {**introspect.control_state(optimizer), **introspect.other_state(optimizer)}
        own = bindings.of_variables(step_info, index, state, False)
        own += bindings.of_slots(step_info, index, optimizer, positions, False)
        found.update({binding.entry.key: binding.variable for binding in own})
    return found


def materialize(recipe: Recipe, fetch: Callable[..., Mapping[str, np.ndarray]]) -> Models:
    program, inventory, optimizers = make_copy(recipe)
    tensors = fetch("model/", *(f"optimizer/{index}/" for index in optimizers))
    for key, variable in variables_by_key(inventory, optimizers, recipe.description.step).items():
        memory.assign(variable, tensors[key])
    return program.created


def load_weights(inventory: ModelVariables, tensors: Mapping[str, np.ndarray]) -> None:
    trained = [tensors[f"model/{i}"] for i in range(sum(key.startswith("model/") for key in tensors))]
    _check_shapes(inventory, [values.shape for values in trained])
    for member, values in zip(inventory.members, trained):
        memory.assign(member.variable, values)


def _check_shapes(inventory: ModelVariables, trained: Sequence[tuple[int, ...]]) -> None:
    shapes = [member.entry.shape for member in inventory.members]
    is_open = [not member.variable.shape.is_fully_defined() for member in inventory.members]
    if len(shapes) != len(trained) or any(
        a != b and not any_shape for a, b, any_shape in zip(shapes, trained, is_open)
    ):
        raise ConfigError(
            f"model_creator made variables of shapes {shapes} here, but the trained ones have {trained}. "
            "It must make the same model each time."
        )


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy, tensorflow = random.getstate(), np.random.get_state(), tf_internals.global_seed()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if tf_internals.global_seed() != tensorflow:
            tf.random.set_seed(tensorflow)
