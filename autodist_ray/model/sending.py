"""Sends a model that exists on the driver, with all that its code refers to, and makes copies of it on the hosts."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
import types
import weakref
from typing import Any, Callable, Collection, Container, NamedTuple, NoReturn, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.common.tracebacks import is_users
from autodist_ray.compat import pickling
from autodist_ray.errors import ConfigError, UnsupportedError
from autodist_ray.model import tables
from autodist_ray.shipping.packing import Packed, Recorder

_PARTS = (keras.Variable, keras.optimizers.Optimizer, keras.metrics.Metric)


class Reached(NamedTuple):
    """A model, and the state that it reaches: by attributes, or by the globals and closures of its code."""

    variables: list[tf.Variable]
    parts: list[object]
    """Keras's variables, optimizers and metrics."""
    model: Any

    @property
    def known(self) -> list[object]:
        """For a later `send`, and for opening what that sends."""
        return [*self.variables, *self.parts]


class SentModel(Packed):
    """Called, it is a `model_creator`."""

    def __call__(self) -> object:
        return self.open().model

    def open(self, known: Sequence[object] = ()) -> Reached:
        """A new copy. `known` stands for what `send` was told of."""
        reader = _Reader(self.pickled, known)
        model, entries = reader.load(), list(iter(reader.load, None))
        variables, parts, by_old_key = reader.load()
        for _, item, contents in entries:
            pickling.fill(item, contents)
        pickling.renumber({old_id: item for old_id, item, _ in entries}, by_old_key)
        return Reached(variables, parts, model)


def send(model: object, known: Sequence[object] = (), valueless: Collection[int] = ()) -> tuple[SentModel, Reached]:
    """The `known` variables and parts go by their place in that list, and are not among those reached.

    Those whose `id` is in `valueless` arrive unallocated.
    """
    buffer = io.BytesIO()
    writer = _Writer(buffer, known, valueless)
    parts = writer.write(model, known)
    return SentModel(buffer.getvalue(), writer.modules, writer.filenames), Reached(writer.variables, parts, model)


def can_send(optimizer: keras.Optimizer) -> bool:
    """Whether all that it refers to can leave this process."""
    try:
        return not _tried(optimizer).has_left_out
    except ConfigError:
        return False


def variables_in(optimizer: keras.Optimizer) -> list[tf.Variable]:
    """All that it refers to, as by its schedule."""
    return _tried(optimizer).variables


def _tried(optimizer: keras.Optimizer) -> _Writer:
    writer = _Writer(io.BytesIO(), (), _Everything())
    writer.write(optimizer, ())
    return writer


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


def _is_users_code(item: type | types.FunctionType | types.ModuleType) -> bool:
    name = item.__name__ if isinstance(item, types.ModuleType) else str(item.__module__)
    package = getattr(sys.modules.get(name.partition(".")[0]), "__dict__", {})
    place = package.get("__file__") or next(iter(package.get("__path__", ())), None)
    return place is not None and not place.endswith((".so", ".pyd")) and is_users(place)


class _Writer(Recorder):
    def __init__(self, file: io.BytesIO, known: Sequence[object], valueless: Container[int]) -> None:
        super().__init__(file)
        self._valueless, self.has_left_out = valueless, False
        self.skeletons: list[object] = []
        self.variables: list[tf.Variable] = []
        self._known = {id(variable): place for place, variable in enumerate(known)}

    def write(self, model: object, known: Sequence[object]) -> list[object]:
        """Returns the variables, optimizers and metrics of Keras that it has reached."""
        try:
            self.dump(model)
            for item in self.skeletons:  # It grows.
                self.dump((id(item), item, pickling.contents(item)))
            self.dump(None)
            parts = [item for item in self.skeletons if isinstance(item, _PARTS)]
            variables = [item for item in (*known, *self.variables) if isinstance(item, tf.Variable)]
            self.dump((self.variables, parts, {pickling.key_of(each): each for each in variables}))
        except (pickle.PickleError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ConfigError(f"The model cannot be sent to the hosts: {type(error).__name__}: {error}") from error
        return parts

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, (type, types.FunctionType, types.ModuleType)):
            reduced = super().reducer_override(item)
            if reduced is NotImplemented and _is_users_code(item):
                # Imported again on a host, a module would lose what the script has changed in it.
                reduced = pickling.by_value(self, item)
            return pickling.as_a_new_class(reduced)
        if id(item) in self._known:
            return _known_variable, (self._known[id(item)],)
        if pickling.is_sent_as_skeleton(item):
            self.skeletons.append(item)
            return pickling.skeleton, (type(item), pickling.is_functional(item))
        if isinstance(item, tf.Variable):
            self.variables.append(item)
            name = item.name.rpartition(":")[0]
            if id(item) in self._valueless:
                return tables.unallocated_variable, (item.shape, item.dtype, name, item.trainable, item.constraint)
            return _variable, (item.numpy(), item.dtype, item.shape, name, item.trainable, item.constraint)
        if pickling.is_bound_to_process(item):
            return self._left_out(item)
        reduced = _of_tensorflow(item) or super().reducer_override(item)
        if reduced is not NotImplemented or type(item) in self.dispatch_table or (callable(item) and _is_plain(item)):
            return reduced
        try:
            return item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            # Such as a lock or an open file. Most are never used by the step.
            return self._left_out(item)

    def _left_out(self, item: object) -> tuple[type, tuple[str]]:
        self.has_left_out = True
        return _NotSent, (type(item).__name__,)


def _is_plain(function: object) -> bool:
    return type(function) in copyreg.dispatch_table or type(function).__name__.endswith(("function", "or_method"))


def _of_tensorflow(item: Any) -> tuple[Callable[..., object], tuple[object, ...]] | None:
    if tf.is_symbolic_tensor(item):
        return type(None), ()
    if isinstance(item, tf.lookup.StaticHashTable):
        return _static_table, (*item.export(), item.default_value)
    if isinstance(item, tf.lookup.experimental.MutableHashTable):
        return _mutable_table, (*item.export(), pickling.default_of(item))
    if item is tf.distribute.get_strategy():
        return tf.distribute.get_strategy, ()
    if isinstance(item, weakref.ref) and item() is not None:
        return weakref.ref, (item(),)
    return None


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        is_ours = (module, name) == (__name__, _known_variable.__name__)
        return self._known.__getitem__ if is_ours else super().find_class(module, name)


def _known_variable(place: int) -> NoReturn:
    raise LookupError(f"Variable {place} is known only to a reader that was given the list.")


def _variable(
    values: np.ndarray, dtype: tf.DType, shape: tf.TensorShape, name: str, trainable: bool, constraint: object
) -> tf.Variable:
    return tf.Variable(values, trainable, name=name, dtype=dtype, constraint=constraint, shape=shape)


def _static_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> object:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _mutable_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> object:
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


class _NotSent:
    """Stands for an object that cannot leave the driver. Using it is the error."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self()

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(
            f"The model uses a {self._kind}, which cannot be sent to the hosts. "
            "Use TFTrainer, and make that object inside model_creator."
        )

    __enter__ = __exit__ = __iter__ = __next__ = __getitem__ = __call__
