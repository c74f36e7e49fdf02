"""Brings the trained model to the driver, and gives the hosts other weights."""

import importlib
from typing import Sequence

import numpy as np

from autodist_ray.checkpoint import state
from autodist_ray.common import checks
from autodist_ray.driver.arguments import BUILTIN
from autodist_ray.driver.recovery.changes import Write
from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.job import Models
from autodist_ray.protocol.messages import Recipe


def get_model(supervisor: Supervisor, recipe: Recipe) -> Models:
    engine = "runtime" if supervisor.engine == BUILTIN else "autodist_engine"
    fetch = lambda *prefixes: supervisor.tensors(
        lambda key: key.startswith(prefixes), maps_all=supervisor.run.is_sharded
    )
    return importlib.import_module(f"autodist_ray.{engine}.export").materialize(recipe, fetch)


def set_weights(supervisor: Supervisor, arrays: Sequence[np.ndarray]) -> None:
    """If they are refused, nothing changes."""
    description = supervisor.run.description
    entries = [description.step.variables[position] for position in description.weights]
    if not isinstance(arrays, (list, tuple)) or len(arrays) != len(entries):
        given = f"{len(arrays)} arrays" if isinstance(arrays, (list, tuple)) else checks.brief(arrays)
        raise ConfigError(f"set_weights needs a list of {len(entries)} arrays, as get_weights returns, not {given}.")
    tensors = {}
    for entry, values in zip(entries, arrays):
        try:
            tensors[entry.key] = np.array(values, state.numpy_dtype(entry.dtype))
        except (TypeError, ValueError):
            raise ConfigError(f"set_weights needs numbers for {entry.name}, not {checks.brief(values)}.") from None
        if tensors[entry.key].shape != entry.shape:
            raise ConfigError(
                f"set_weights got the shape {np.shape(values)} for {entry.name}, which has {entry.shape}."
            )
    supervisor.change(Write(tensors))
