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
_thread = threading.local()
_CALL = ConcreteFunction._call_flat


@contextlib.contextmanager
def watched(variables: Mapping[str, tf.Variable], listener: Listener) -> Iterator[None]:
    """`listener` gets the key, on the thread that is about to read or write."""
    watch = {id(vars(variable)["_handle"]): key for key, variable in variables.items()}, listener
    with _lock:
        _watches.append(watch)
        BaseResourceVariable._handle, ConcreteFunction._call_flat = property(_handle, _set_handle), _call
    try:
        yield
    finally:
        with _lock:
            _watches.remove(watch)
            if not _watches:
                del BaseResourceVariable._handle
                ConcreteFunction._call_flat = _CALL


@contextlib.contextmanager
def only_values() -> Iterator[None]:
    """While this thread traces: an op that is only added to a graph needs no value yet."""
    before, _thread.is_tracing = getattr(_thread, "is_tracing", False), True
    try:
        yield
    finally:
        _thread.is_tracing = before


def announce(handles: Sequence[tf.Tensor]) -> None:
    is_muted = getattr(_thread, "is_tracing", False) and not tf.executing_eagerly()
    for keys, listener in () if is_muted else tuple(_watches):
        for handle in handles:
            if id(handle) in keys:
                listener(keys[id(handle)])


def _handle(variable: tf.Variable) -> tf.Tensor:
    """Every op on a variable asks for this, an eager op's C++ included, which passes the public `handle` by."""
    if "_handle" not in vars(variable):
        raise AttributeError("_handle")
    announce([vars(variable)["_handle"]])
    return vars(variable)["_handle"]


def _set_handle(variable: tf.Variable, handle: tf.Tensor) -> None:
    vars(variable)["_handle"] = handle


def _call(function: ConcreteFunction, tensor_inputs: Sequence[tf.Tensor], captured_inputs: list[tf.Tensor]) -> object:
    """A function that was traced earlier holds the handles itself."""
    announce([*tensor_inputs, *captured_inputs])
    return _CALL(function, tensor_inputs, captured_inputs)


def handles_in(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """What a pipeline's functions have captured. They run where no Python does."""
    functions = [each.function for stage in stages_of(dataset) for each in stage.dataset._functions()]
    return [tensor for function in functions for tensor in function.captured_inputs]


def summary_writer() -> tf.summary.SummaryWriter | None:
    """This thread's default."""
    return summary_ops_v2._summary_state.writer


def has_summary_writer() -> bool:
    return summary_writer() is not None
