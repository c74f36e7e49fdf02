"""Tells a listener just before a variable is read or written, so that its value can be fetched first."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from autodist_ray.compat import pipeline_reads
from autodist_ray.compat.hooks import Handler, unconverted
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compat.registry import private
from autodist_ray.compat.tf_internals import ConcreteFunction, is_ours

summary_ops_v2 = private("tensorflow.python.ops.summary_ops_v2")
Listener = Callable[[str], None]
_watches: list[tuple[Mapping[int, str], Listener]] = []
Diverter = Callable[[ConcreteFunction, Sequence[tf.Tensor], Callable[[], tf.Tensor]], tf.Tensor]
_diverters: list[Diverter] = []
_thread = threading.local()


@contextlib.contextmanager
def watched(variables: Mapping[str, tf.Variable], listener: Listener) -> Iterator[None]:
    """`listener` gets the key, on the thread that is about to read or write."""
    watch = {id(vars(variable)["_handle"]): key for key, variable in variables.items()}, listener
    with _CALLS.applied(), _HANDLES.applied():
        _watches.append(watch)
        try:
            yield
        finally:
            _watches.remove(watch)


@contextlib.contextmanager
def diverted(diverter: Diverter) -> Iterator[None]:
    """It gets each eager call of a trace, before any listener does, with what runs the call as usual."""
    with _CALLS.applied():
        _diverters.append(diverter)
        try:
            yield
        finally:
            _diverters.remove(diverter)


@contextlib.contextmanager
def only_values() -> Iterator[None]:
    """While this thread traces: an op that is only added to a graph needs no value yet."""
    before, _thread.is_tracing = getattr(_thread, "is_tracing", False), True
    try:
        yield
    finally:
        _thread.is_tracing = before


def announce(handles: Sequence[tf.Tensor]) -> None:
    """Of variables, or of pipelines, which stand for the variables that they read."""
    is_muted = getattr(_thread, "is_tracing", False) and not tf.executing_eagerly()
    told: list[tuple[Mapping[int, str], Listener]] = []
    # A listener may keep this thread waiting while another watch takes the variable over.
    while not is_muted and (watches := [each for each in _watches if not any(each is own for own in told)]):
        for keys, listener in watches:
            for handle in pipeline_reads.expanded(handles):
                if handle is pipeline_reads.ANY_VARIABLE:
                    for key in keys.values():
                        listener(key)
                elif id(handle) in keys:
                    listener(keys[id(handle)])
        told += watches


def unseen_value(variable: tf.Variable) -> tf.Tensor:
    """What the variable holds in this process, with no listener told."""
    with tf.init_scope():
        return tf.raw_ops.ReadVariableOp(resource=vars(variable)["_handle"], dtype=variable.dtype)


def _handle(variable: tf.Variable) -> tf.Tensor:
    """Every op on a variable asks for this, an eager op's C++ included, which passes the public `handle` by."""
    if "_handle" not in vars(variable):
        raise AttributeError("_handle")
    announce([vars(variable)["_handle"]])
    return vars(variable)["_handle"]


def _set_handle(variable: tf.Variable, handle: tf.Tensor) -> None:
    vars(variable)["_handle"] = handle


def _iterator_resource(iterator: tf.data.Iterator) -> tf.Tensor:
    """Every op on an iterator asks for this."""
    if "_iterator_resource" not in vars(iterator):
        raise AttributeError("_iterator_resource")
    handle = vars(iterator)["_iterator_resource"]
    pipeline_reads.note_iterator(handle, getattr(iterator, "_dataset", None))
    announce([handle])
    return handle


def _set_iterator_resource(iterator: tf.data.Iterator, handle: tf.Tensor) -> None:
    vars(iterator)["_iterator_resource"] = handle


def _variant_tensor(dataset: tf.data.Dataset) -> tf.Tensor:
    """Every op on a dataset asks for this, such as `reduce`, `save` and `get_single_element`."""
    announce(pipeline_reads.of_dataset(dataset))
    return dataset._variant_tensor_attr


def _announcing(event: str, original: Handler) -> Handler | property:
    def call(function: ConcreteFunction, tensor_inputs: list[tf.Tensor], captured_inputs: list[tf.Tensor]) -> tf.Tensor:
        def here() -> tf.Tensor:
            if _watches:
                announce(pipeline_reads.of_call(function, [*tensor_inputs, *captured_inputs]))
            return original(function, tensor_inputs, captured_inputs)

        diverters = _diverters[-1:] if tf.executing_eagerly() and not is_ours(function) else ()
        return diverters[0](function, tensor_inputs, here) if diverters else here()

    if event == "iterator":
        return property(_iterator_resource, _set_iterator_resource)
    return property(_variant_tensor) if event == "dataset" else unconverted(call)


_CALLS = PatchSet("calls", _announcing)
_HANDLES = PatchSet("watching", lambda event, original: property(_handle, _set_handle))


def summary_writer() -> tf.summary.SummaryWriter | None:
    """This thread's default."""
    return summary_ops_v2._summary_state.writer
