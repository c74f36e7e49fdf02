"""Makes the user's model outside the runners, and gives it trained values."""

from __future__ import annotations

import contextlib
import pickle
import random
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.manifest import Asset
from autodist_ray.checkpoint.state import Block
from autodist_ray.engine.builtin.batch.study import dry_trace
from autodist_ray.engine.builtin.compat import tf_internals
from autodist_ray.engine.builtin.model import assets
from autodist_ray.engine.builtin.model.randomness import StepRandomness
from autodist_ray.engine.builtin.model.user_code import UserCode
from autodist_ray.engine.builtin.model.variables import ModelVariables
from autodist_ray.engine.builtin.state import bindings
from autodist_ray.engine.builtin.trace.tracer import Tracer
from autodist_ray.engine.builtin.update import introspect
from autodist_ray.engine.protocol import Description
from autodist_ray.errors import ConfigError
from autodist_ray.job import Code


def materialize(
    code: Code,
    seed: int | None,
    size: int,
    description: Description,
    saved_assets: Sequence[Asset],
    fetch: Callable[..., Mapping[str, np.ndarray]],
) -> Any:
    step_info = description.step
    with _random_state_kept():
        program = UserCode(code, 0, size, seed)
        assets.adopt(program.models, saved_assets)
        # Variables, and a compiled model's metrics, may be built by the first step.
        if program.is_compiled or len(ModelVariables(program.models).members) != len(step_info.variables):
            dry_trace(Tracer("", StepRandomness(0, 0)), program.train_step, pickle.loads(description.batch_types))
    inventory = ModelVariables(program.models)
    places = {index: info.place for index, info in enumerate(step_info.optimizers) if info.place is not None}
    held = {index: inventory.optimizers[at] for index, at in places.items() if at < len(inventory.optimizers)}
    tensors = fetch("model/", *(f"optimizer/{index}/" for index in held))
    load_weights(inventory, tensors)
    for index, optimizer in held.items():
        if not optimizer.built:
            optimizer.build([inventory.members[at].wrapper for at in step_info.optimizers[index].positions])
            optimizer.built = True
        positions = {id(member.variable): (member.position, None) for member in inventory.members}
        state = {**introspect.control_state(optimizer), **introspect.other_state(optimizer)}
        found = bindings.of_variables(step_info, index, state, False)
        for binding in found + bindings.of_slots(step_info, index, optimizer, positions, False):
            binding.write(Block(binding.entry.key, 0, tensors[binding.entry.key]))
    return program.created


def load_weights(inventory: ModelVariables, tensors: Mapping[str, np.ndarray]) -> None:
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
