"""Finds the variables, optimizers and metrics in what `model_creator` returned, in a fixed order."""

from __future__ import annotations

import types
from collections import Counter
from dataclasses import dataclass
from typing import Any, Collection, Iterable, Mapping, Sequence, Union

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.checkpoint.state import Entry
from autodist_ray.compat.keras_internals import AnyVariable, raw, sublayers
from autodist_ray.compat.tf_internals import is_trackable
from autodist_ray.model.randomness import is_seed
from autodist_ray.model.tables import Table as ShardedTable
from autodist_ray.protocol.job import Models

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, np.ndarray, str, bytes, int, float)
_HOLDERS = (
    tf.Module,
    tf.train.Checkpoint,
    tf.random.Generator,
    keras.random.SeedGenerator,
    tf.lookup.StaticVocabularyTable,
)
_TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
Table = Union[tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable]


@dataclass(frozen=True, eq=False)
class ModelVariable:
    """A variable of the model."""

    position: int
    name: str
    variable: tf.Variable
    wrapper: AnyVariable
    """The Keras variable around it, or the same again."""

    @property
    def trainable(self) -> bool:
        # `tf.Variable(0)` calls itself trainable, though no gradient can reach it.
        return bool(self.wrapper.trainable) and (self.variable.dtype.is_floating or self.variable.dtype.is_complex)

    @property
    def entry(self) -> Entry:
        return entry_of(f"model/{self.position}", self.variable, self.name)


@dataclass(frozen=True)
class StandIn:
    """Stands for the metrics and layers of a model whose objects are elsewhere."""

    variables: Sequence[tf.Variable]
    """Of the metrics."""
    sequences: Collection[str]
    """The names of the `Sequential`s."""


def entry_of(key: str, variable: AnyVariable, name: str) -> Entry:
    shape = variable.shape if variable.shape.is_fully_defined() else variable.numpy().shape
    return Entry(key, tuple(shape), variable.dtype.name, name)


def is_state(variable: AnyVariable) -> bool:
    return variable.dtype not in (tf.string, tf.variant, tf.resource)


class ModelVariables:
    """Position identifies a variable: Keras's names are not unique and change between builds."""

    def __init__(self, models: Iterable[Models]) -> None:
        self.optimizers: list[keras.Optimizer] = []
        self.metrics: list[keras.Metric] = []
        self._metric_holders: list[keras.Metric | StandIn] = []
        self.layers: list[keras.Layer] = []
        self.tables: list[Table] = []
        self._found: dict[int, AnyVariable] = {}
        self._seen: dict[int, object] = {}
        self._walk(list(models))
        owned = {id(raw(v)) for holder in (*self.optimizers, *self._metric_holders) for v in holder.variables}
        wrappers = [v for key, v in self._found.items() if key not in owned and is_state(raw(v))]
        self.sequences = {layer.name for layer in self.layers if isinstance(layer, keras.Sequential)}
        self.sequences.update(
            name for each in self._metric_holders if isinstance(each, StandIn) for name in each.sequences
        )
        names = _unique([_stem(wrapper, self.sequences) for wrapper in wrappers])
        self.members = [ModelVariable(i, names[i], raw(v), v) for i, v in enumerate(wrappers)]
        self._by_id = {id(member.variable): member for member in self.members}
        self.sharded = {m.position: m.wrapper for m in self.members if isinstance(m.wrapper, ShardedTable)}
        """The variables of `ShardedEmbedding`s, by position."""

    def find(self, variable: AnyVariable) -> ModelVariable | None:
        return self._by_id.get(id(raw(variable)))

    def position(self, variable: AnyVariable) -> int | None:
        member = self.find(variable)
        return None if member is None else member.position

    def weights(self, models: Sequence[Models]) -> list[int]:
        """The positions of what `get_weights` lists: Keras's order for one layer or model, else all but seeds."""
        own = [member.position for member in self.members if not is_seed(member.variable)]
        layers = [model for model in models if isinstance(model, keras.Layer)]
        others = [model for model in models if not isinstance(model, (keras.Layer, keras.Optimizer, keras.Metric))]
        if len(layers) != 1 or others:
            return own
        return [member.position for member in map(self.find, layers[0].weights) if member]

    def metric_variables(self) -> list[tf.Variable]:
        return list({id(raw(v)): raw(v) for metric in self._metric_holders for v in metric.variables}.values())

    def _walk(self, root: object) -> None:
        stack = [root]
        while stack:
            item = stack.pop()
            if item is not None and not isinstance(item, _OPAQUE) and id(item) not in self._seen:
                self._seen[id(item)] = item
                stack.extend(reversed(self._children(item)))

    def _children(self, item: Any) -> list[object]:
        if isinstance(item, (keras.Variable, tf.Variable)):
            if isinstance(item, keras.Variable) or id(item) not in self._found:
                self._found[id(raw(item))] = item
        elif isinstance(item, keras.optimizers.Optimizer):
            self.optimizers.append(item)
        elif isinstance(item, keras.metrics.Metric):
            self.metrics.append(item)
            self._metric_holders.append(item)
        elif isinstance(item, StandIn):
            self._metric_holders.append(item)
        elif isinstance(item, _TABLES):
            self.tables.append(item)
        elif isinstance(item, keras.Layer):
            self.layers.append(item)
            return [*item.variables, *item.metrics, *sublayers(item), *vars(item).values()]
        elif isinstance(item, Mapping):
            return list(item.values())
        elif isinstance(item, (list, tuple)):
            return list(item)
        elif isinstance(item, (*_HOLDERS, types.SimpleNamespace)) or _may_hold_variables(item):
            slots = [name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())]
            return [*getattr(item, "__dict__", {}).values(), *(getattr(item, name, None) for name in slots)]
        return []


def _may_hold_variables(item: Any) -> bool:
    """The user's own objects, and loaded SavedModels; not the libraries' bookkeeping."""
    library = type(item).__module__.partition(".")[0]
    if library == "tensorflow":
        return is_trackable(item)
    return library not in ("keras", "tf_keras", "builtins", "numpy", "logging", "threading", "ray", "pandas")


def _stem(variable: AnyVariable, sequences: set[str]) -> str:
    """A Sequential is in the path only of layers that it built itself, so it is left out."""
    if not isinstance(variable, keras.Variable):
        return variable.name.rpartition(":")[0] or variable.name
    *scopes, name = variable.path.split("/")
    return "/".join([*(scope for scope in scopes if scope not in sequences), name])


def _unique(stems: list[str]) -> list[str]:
    taken = set(stems)
    repeats: Counter[str] = Counter()
    names = []
    for stem in stems:
        name = stem
        while repeats[stem] and name in taken:
            name = f"{stem}_{repeats[stem]}"
            repeats[stem] += name in taken
        repeats[stem] += 1
        taken.add(name)
        names.append(f"{name}:0")
    return names
