"""Makes the user's model outside the runners, and gives it trained values."""

from __future__ import annotations

import contextlib
import pickle
import random
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import Block
from autodist_ray.engine.base import Description
from autodist_ray.engine.builtin import cells, optimizers, tf_internals
from autodist_ray.engine.builtin.blueprint import Blueprint
from autodist_ray.engine.builtin.inventory import Inventory
from autodist_ray.engine.builtin.probe import dry_trace
from autodist_ray.engine.builtin.program import Program
from autodist_ray.engine.builtin.randomness import StepRandomness
from autodist_ray.engine.builtin.tracing import Tracer
from autodist_ray.errors import ConfigError


def materialize(
    code: Mapping[str, Any],
    seed: int | None,
    size: int,
    description: Description,
    fetch: Callable[..., Mapping[str, np.ndarray]],
) -> Any:
    blueprint: Blueprint = description.blueprint
    with _random_state_kept():
        program = Program(code, 0, size, seed)
        # Variables, and a compiled model's metrics, may be built by the first step.
        if program.is_compiled or len(Inventory(program.models).members) != len(blueprint.variables):
            dry_trace(Tracer("", StepRandomness(0, 0)), program.train_step, pickle.loads(description.batch_types))
    inventory = Inventory(program.models)
    places = {index: recipe.place for index, recipe in enumerate(blueprint.recipes) if recipe.place is not None}
    held = {index: inventory.optimizers[at] for index, at in places.items() if at < len(inventory.optimizers)}
    tensors = fetch("model/", *(f"optimizer/{index}/" for index in held))
    load_weights(inventory, tensors)
    for index, optimizer in held.items():
        if not optimizer.built:
            optimizer.build([inventory.members[at].wrapper for at in blueprint.recipes[index].positions])
            optimizer.built = True
        positions = {id(member.variable): (member.position, None) for member in inventory.members}
        state = {**optimizers.control_state(optimizer), **optimizers.other_state(optimizer)}
        found = cells.of_variables(blueprint, index, state, False)
        for cell in found + cells.of_slots(blueprint, index, optimizer, positions, False):
            cell.write(Block(cell.entry.key, 0, tensors[cell.entry.key]))
    return program.created


def load_weights(inventory: Inventory, tensors: Mapping[str, np.ndarray]) -> None:
    trained = [tensors[f"model/{i}"] for i in range(sum(key.startswith("model/") for key in tensors))]
    shapes = [member.entry.shape for member in inventory.members]
    if shapes != [values.shape for values in trained]:
        raise ConfigError(
            f"model_creator made variables of shapes {shapes} here, but the trained ones have "
            f"{[values.shape for values in trained]}. It must make the same model each time."
        )
    for member, values in zip(inventory.members, trained):
        member.variable.assign(np.array(values))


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
