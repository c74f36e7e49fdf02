"""Tells a listener just before a variable is read or written, so that its value can be fetched first."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from autodist_ray.compat.datasets import stages_of
from autodist_ray.compat.hooks import Handler
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compat.registry import private
from autodist_ray.compat.tf_internals import ConcreteFunction

summary_ops_v2 = private("tensorflow.python.ops.summary_ops_v2")
Listener = Callable[[str], None]
_watches: list[tuple[Mapping[int, str], Listener]] = []
_thread = threading.local()


@contextlib.contextmanager
def watched(variables: Mapping[str, tf.Variable], listener: Listener) -> Iterator[None]:
    """`listener` gets the key, on the thread that is about to read or write."""
    watch = {id(vars(variable)["_handle"]): key for key, variable in variables.items()}, listener
    with _PATCHES.applied():
        _watches.append(watch)
        try:
            yield
        finally:
            _watches.remove(watch)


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


def _announcing(event: str, original: Handler) -> Handler | property:
    def call(function: ConcreteFunction, tensor_inputs: list[tf.Tensor], captured_inputs: list[tf.Tensor]) -> tf.Tensor:
        announce([*tensor_inputs, *captured_inputs])
        return original(function, tensor_inputs, captured_inputs)

    return call if event == "call" else property(_handle, _set_handle)


_PATCHES = PatchSet("watching", _announcing)


def handles_in(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """What a pipeline's functions have captured. They run where no Python does."""
    functions = [each.function for stage in stages_of(dataset) for each in stage.dataset._functions()]
    return [tensor for function in functions for tensor in function.captured_inputs]


def summary_writer() -> tf.summary.SummaryWriter | None:
    """This thread's default."""
    return summary_ops_v2._summary_state.writer
