"""Gives a new program's variables their values: from the driver, or from the hosts of the programs that it replaces.

Large variables are sent to the hosts with no values, which follow a batch at a time. So no process holds a second copy
of the model, and a replica never holds optimizer state that it does not update.
"""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.compat import watching
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compiler.trace.whole import WholeStep
from autodist_ray.driver.startup import Run
from autodist_ray.driver.state import state_io
from autodist_ray.driver.state.routes import Routes
from autodist_ray.driver.state.set_aside import SetAside
from autodist_ray.model import introspect
from autodist_ray.model.arrays import view
from autodist_ray.model.variables import ModelVariables


class Inherited(NamedTuple):
    """What one replaced program has set aside."""

    values: SetAside
    keys: Mapping[int, str]
    """Its key for each of those variables, by `id`."""
    newer: Collection[int]
    """Those of them whose value the driver does not have."""


def sent_without_values(inventory: ModelVariables, steps: Sequence[WholeStep]) -> set[int]:
    """The `id`s of the model's variables and optimizer slots whose values follow. The others go with the code."""
    # The hosts time the step before they have the slots.
    used = {id(variable) for whole in steps for variable in whole.held}
    slots = [slot for each in inventory.optimizers for _, _, slot in introspect.slot_state(each)]
    variables = [*(member.variable for member in inventory.members), *(slot for slot in slots if id(slot) not in used)]
    return {
        id(each) for each in variables if each.dtype.is_floating and each.shape.rank and each.shape.is_fully_defined()
    }


def needed_for_starting(inventory: ModelVariables, valueless: set[int]) -> dict[str, tf.Variable]:
    """The weights on which the step is timed, and the optimizers are built. The rest follow the start."""
    tables = {id(raw(table)) for table in inventory.sharded.values()}
    return {each.entry.key: each.variable for each in inventory.members if id(each.variable) in valueless - tables}


class FirstValues:
    """The `Change` that writes the values which those variables have now, by their keys in the new program."""

    nbytes = 0

    def __init__(self, variables: Mapping[str, tf.Variable], inherited: Sequence[Inherited]) -> None:
        self._moves = [
            (each.values, {each.keys[id(own)]: key for key, own in variables.items() if id(own) in each.keys})
            for each in inherited
        ]
        moved = {key for _, keys in self._moves for key in keys.values()}
        self._tensors = {key: view(watching.unseen_value(own)) for key, own in variables.items() if key not in moved}

    def apply(self, run: Run) -> None:
        self.write_to(state_io.routes(run))

    def write_to(self, routes: Routes) -> None:
        routes.write(state_io.blocks_of(self._tensors))
        for values, keys in self._moves:
            values.write_to(routes, keys)
