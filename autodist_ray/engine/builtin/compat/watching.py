"""Tells a listener just before a variable is used. Nothing public does."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from autodist_ray.engine.builtin.compat.datasets import stages_of
from autodist_ray.engine.builtin.compat.tf_internals import ConcreteFunction

Listener = Callable[[str], None]
# Collecting a trainer ends its watch, which can happen while another begins.
_lock = threading.RLock()
_watches: list[tuple[Mapping[int, str], Listener]] = []
_HANDLE, _CALL = BaseResourceVariable.handle, ConcreteFunction._call_flat


@contextlib.contextmanager
def watched(variables: Mapping[str, tf.Variable], listener: Listener) -> Iterator[None]:
    """`listener` gets the key, on the thread that is about to read or write."""
    watch = {id(variable._handle): key for key, variable in variables.items()}, listener
    with _lock:
        _watches.append(watch)
        BaseResourceVariable.handle, ConcreteFunction._call_flat = property(_handle), _call
    try:
        yield
    finally:
        with _lock:
            _watches.remove(watch)
            if not _watches:
                BaseResourceVariable.handle, ConcreteFunction._call_flat = _HANDLE, _CALL


def announce(handles: Sequence[tf.Tensor]) -> None:
    for keys, listener in tuple(_watches):
        for handle in handles:
            if id(handle) in keys:
                listener(keys[id(handle)])


def _handle(variable: tf.Variable) -> tf.Tensor:
    """Every op on a variable asks for this."""
    announce([variable._handle])
    return variable._handle


def _call(function: ConcreteFunction, tensor_inputs: Sequence[tf.Tensor], captured_inputs: list[tf.Tensor]) -> object:
    """A function that was traced earlier holds the handles itself."""
    announce([*tensor_inputs, *captured_inputs])
    return _CALL(function, tensor_inputs, captured_inputs)


def handles_in(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """What a pipeline's functions have captured. They run where no Python does."""
    functions = [each.function for stage in stages_of(dataset) for each in stage.dataset._functions()]
    return [tensor for function in functions for tensor in function.captured_inputs]


def has_summary_writer() -> bool:
    return summary_ops_v2.has_default_writer()
