"""Reads and writes the variables of a transformed graph, by the names that they had before."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from autodist_ray.autodist_engine import internals

_ADDED = re.compile(r"AutoDist-Replica-\w+/")


class _Copy(NamedTuple):
    """A variable of the transformed graph, and where it lies in the original."""

    definition: Any
    place: tuple[slice, ...]


class Variables:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._copies: dict[str, list[_Copy]] = {}
        self.types: dict[str, tuple[tuple[int, ...], str]] = {}
        """The shape and the dtype of each variable."""
        definitions = list(internals.variable_definitions(session))
        parts = {_name(each): each.save_slice_info_def for each in definitions if each.HasField("save_slice_info_def")}
        for definition in definitions:
            tensor = session.graph.get_tensor_by_name(definition.snapshot_name)
            name, shape = _name(definition), tensor.shape
            place: tuple[slice, ...] = ()
            # An optimizer's state for a part has the part's name in its own, and nothing else to show it.
            part_name = max((each for each in parts if f"/{each}/" in f"/{name}/"), key=len, default=None)
            if part_name and shape == list(parts[part_name].var_shape):
                part = parts[part_name]
                name, shape = name.replace(part_name, _ADDED.sub("", part.full_name)), part.full_shape
                place = tuple(slice(at, at + size) for at, size in zip(part.var_offset, part.var_shape))
            if (tensor.dtype.is_floating or tensor.dtype.is_integer) and tensor.shape.is_fully_defined():
                self._copies.setdefault(name, []).append(_Copy(definition, place))
                self.types[name] = tuple(map(int, shape)), tensor.dtype.base_dtype.name

    def read(self, name: str) -> np.ndarray:
        """As the first replica of this host has it."""
        whole, done = np.empty(*self.types[name]), []
        for definition, place in self._copies[name]:
            if place not in done:
                done.append(place)
                whole[place] = internals.run_plainly(self._session, definition.snapshot_name)
        return whole

    def write(self, name: str, whole: np.ndarray) -> None:
        for definition, place in self._copies.get(name, ()):
            initializer = self._session.graph.as_graph_element(definition.initializer_name)
            initializer = getattr(initializer, "op", initializer)
            internals.run_plainly(self._session, initializer, {initializer.inputs[1]: whole[place]})


def _name(definition: Any) -> str:
    return _ADDED.sub("", definition.variable_name.rpartition(":")[0])
