"""Takes Keras's objects apart for pickling, and puts them together. Keras's own pickle needs `get_config`."""

from __future__ import annotations

import enum
import types
from collections import OrderedDict
from typing import Any, Iterable, Mapping, NamedTuple

import keras
import tensorflow as tf
from ray.cloudpickle import Pickler

from autodist_ray.compat.registry import private

Functional = private("keras.src.models.functional:Functional")
Function = private("keras.src.ops.function:Function")
KerasSaveable = private("keras.src.saving.keras_saveable:KerasSaveable")
Tracker = private("keras.src.utils.tracking:Tracker")
inject_functional_model_class = private("keras.src.models.model:inject_functional_model_class")
cloudpickle = private("ray.cloudpickle.cloudpickle")
# Traces, what they left behind, and the way to whatever else was built on a layer's output.
_EMPTIED = ("train_function", "test_function", "predict_function", "history", "_eval_epoch_iterator")
_CLEARED = {"_losses": list, "_loss_ids": set, "_outbound_nodes": list}
# TensorFlow's bookkeeping, which starts again when it is missing.
_OF_CHECKPOINTS = {
    f"_self_{name}"
    for name in (
        "unconditional_checkpoint_dependencies unconditional_dependency_names unconditional_deferred_dependencies "
        "update_uid name_based_restores saveable_object_factories setattr_tracking"
    ).split()
}
_COLLECTIONS = (OrderedDict, dict, list, set)


class Contents(NamedTuple):
    attributes: dict[str, object]
    items: list[Any]
    """Of a tracked list, dict or set."""


def is_sent_as_skeleton(item: object) -> bool:
    """Whether it is sent as an empty object, and filled later. That keeps pickling shallow, however deep the model."""
    is_of_keras = isinstance(item, (KerasSaveable, keras.Variable)) or type(item).__module__.startswith("keras.")
    return is_of_keras and hasattr(item, "__dict__") and not isinstance(item, (type, tuple, enum.Enum))


def is_functional(item: object) -> bool:
    return isinstance(item, Functional)


def skeleton(kind: Any, is_a_functional: bool) -> object:
    if is_a_functional and not issubclass(kind, Functional):
        # Keras changes the bases of such a class when it first makes one.
        inject_functional_model_class(kind)
    return next((base for base in _COLLECTIONS if issubclass(kind, base)), object).__new__(kind)


def contents(item: object) -> Contents:
    attributes = {name: value for name, value in vars(item).items() if name not in _OF_CHECKPOINTS}
    if isinstance(item, keras.Operation):
        attributes.update({name: None for name in _EMPTIED if name in attributes and isinstance(item, keras.Model)})
        attributes.update({name: kind() for name, kind in _CLEARED.items() if name in attributes})
    items = item.items() if isinstance(item, dict) else item if isinstance(item, (list, set)) else ()
    return Contents(attributes, list(items))


def fill(item: Any, given: Contents) -> None:
    """Past the tracking methods, whose trackers may still be empty."""
    vars(item).update(given.attributes)
    if isinstance(item, dict):
        for key, value in given.items:
            (OrderedDict if isinstance(item, OrderedDict) else dict).__setitem__(item, key, value)
    elif isinstance(item, list):
        list.extend(item, given.items)
    elif isinstance(item, set):
        set.update(item, given.items)


def key_of(variable: tf.Variable) -> str:
    """What optimizers of this process know a variable by."""
    return variable._unique_id


def renumber(by_old_id: Mapping[int, Any], by_old_key: Mapping[str, tf.Variable]) -> None:
    """Replace the `id`s and variable keys of the sending process, in the filled objects."""
    ids = {old: id(item) for old, item in by_old_id.items()}
    keys = {old: key_of(variable) for old, variable in by_old_key.items()}
    for item in by_old_id.values():
        if isinstance(item, Tracker):
            item.stored_ids = {name: set(map(id, store)) for name, (_, store) in item.config.items()}
        elif isinstance(item, keras.optimizers.Optimizer):
            _rekey(vars(item).values(), keys)
        elif isinstance(item, Function):
            places = (name.partition("_") for name in item._nodes)
            vars(item)["_nodes"] = {f"{ids.get(int(old))}_{rest}" for old, _, rest in places}


def _rekey(values: Iterable[object], keys: Mapping[str, str]) -> None:
    for value in values:
        if isinstance(value, dict):
            entries = [(keys.get(key, key), entry) for key, entry in value.items()]
            dict.clear(value)
            dict.update(value, entries)
        elif isinstance(value, set):
            members = {keys.get(key, key) for key in value}
            set.clear(value)
            set.update(value, members)


def by_value(pickler: Pickler, code: type | types.FunctionType | types.ModuleType) -> object:
    """For this pickler alone: `register_pickle_by_value` would change what every other thread pickles."""
    if isinstance(code, type):
        return cloudpickle._dynamic_class_reduce(code)
    if isinstance(code, types.FunctionType):
        return pickler._dynamic_function_reduce(code)
    names = {name: value for name, value in vars(code).items() if name != "__builtins__"}
    return cloudpickle.dynamic_subimport, (code.__name__, names)


def as_a_new_class(reduced: Any) -> object:
    """cloudpickle makes a class once in a process, so replicas would share the globals of its methods."""
    is_by_value = isinstance(reduced, tuple) and reduced[0].__name__ == "_make_skeleton_class"
    return (reduced[0], (*reduced[1][:4], None, *reduced[1][5:]), *reduced[2:]) if is_by_value else reduced


def is_bound_to_process(item: object) -> bool:
    """Graphs and resources, which would pickle into something that only looks whole."""
    kinds = (tf.Graph, tf.Operation, tf.data.Dataset, tf.types.experimental.ConcreteFunction, tf.summary.SummaryWriter)
    return isinstance(item, kinds) or type(item).__name__ == "RestoredFunction"


def default_of(table: tf.lookup.experimental.MutableHashTable) -> tf.Tensor:
    return table._default_value
