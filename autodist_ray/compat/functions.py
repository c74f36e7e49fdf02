"""Lets handlers watch `tf.function`s being traced and take the place of their eager calls, and reads signatures."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Callable, Iterator, Mapping, NamedTuple, Optional, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import graphs, hooks, patches, watching
from autodist_ray.compat.keras_internals import raw
from autodist_ray.compat.patches import PatchSet
from autodist_ray.compat.registry import private
from autodist_ray.compat.tf_internals import ConcreteFunction

if TYPE_CHECKING:
    from typing_extensions import TypeAlias

record = private("tensorflow.python.eager.record")
Function: TypeAlias = tf.types.experimental.PolymorphicFunction
Value: TypeAlias = "tf.Tensor | Sequence[Value] | Mapping[str, Value] | None"
_thread = threading.local()


class FunctionCall(NamedTuple):
    """One that is under way."""

    function: Function
    arguments: tuple[Sequence[Value], Mapping[str, Value]]
    traces_before: int

    def variables_among(self, inputs: Sequence[tf.Tensor]) -> dict[int, tf.Variable]:
        """Those that are arguments, by the `id` of their handles."""
        has_resources = any(each.dtype == tf.resource for each in inputs)
        leaves = tf.nest.flatten(self.arguments) if has_resources else ()
        return {id(graphs.handle_of(each)): each for each in leaves if isinstance(each, tf.Variable)}


Diverter = Callable[[ConcreteFunction, Sequence[tf.Tensor], Optional[FunctionCall], Callable[[], "Value"]], "Value"]
"""It takes a call's trace, its flat inputs, the call if a `tf.function` made it, and what runs it as usual."""


HandlersFor = Callable[[], Mapping[str, hooks.Handler]]
_handlers_for: list[HandlersFor] = []


@contextlib.contextmanager
def diverted(diverter: Diverter, handlers_for: HandlersFor = dict) -> Iterator[None]:
    """If an eager call has to trace its function first, it does so under what `handlers_for` gives."""

    def divert(concrete: ConcreteFunction, inputs: Sequence[tf.Tensor], here: Callable[[], Value]) -> Value:
        call = getattr(_thread, "call", None)
        # The first call of a function runs others, which initialise its variables.
        is_own = call is not None and concrete.graph.name == call.function._name
        _thread.call = None
        try:
            return diverter(concrete, inputs, call if is_own else None, here)
        finally:
            _thread.call = call

    with _PATCHES.applied(), watching.diverted(divert):
        _handlers_for.append(handlers_for)
        try:
            yield
        finally:
            _handlers_for.remove(handlers_for)


def _noting(event: str, original: hooks.Handler) -> hooks.Handler | property:
    @hooks.unconverted
    def call(function: Function, /, *args: Value, **kwargs: Value) -> Value:
        if not tf.executing_eagerly():
            return original(function, *args, **kwargs)
        before = getattr(_thread, "call", None)
        traces = function.experimental_get_tracing_count()
        _thread.call = FunctionCall(function, (args, kwargs), traces)
        try:
            with watching.only_values():
                return original(function, *args, **kwargs)
        finally:
            _thread.call = before

    def trace(*args: Value, **kwargs: Value) -> ConcreteFunction:
        is_outermost = getattr(_thread, "call", None) and tf.executing_eagerly() and not hooks.current()
        handlers = _handlers_for[-1]() if is_outermost and _handlers_for else {}
        if not handlers:
            return original(*args, **kwargs)
        with patches.tracing(), hooks.handling(handlers):
            return original(*args, **kwargs)

    return property(graphs.noted_handle) if event == "handle" else trace if event == "trace" else call


_PATCHES = PatchSet("functions", _noting)


def call_flat(
    concrete: ConcreteFunction, variables: Sequence[tf.Variable], inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """`variables` are those whose handles are among the inputs."""
    for variable in variables:
        graphs.watch(variable)
    return _flat(concrete._call_flat(list(inputs), concrete.captured_inputs))


def input_specs(concrete: ConcreteFunction) -> list[tf.TensorSpec]:
    own = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    return [tf.TensorSpec(each.shape, each.dtype) for each in own]


def is_being_recorded() -> bool:
    """Whether a tape is open on this thread."""
    return record.could_possibly_record()


def variables_of_optimizers(optimizers: Sequence[keras.Optimizer]) -> list[tf.Variable]:
    return [raw(variable) for optimizer in optimizers for variable in optimizer.variables]


def _flat(returned: Value) -> list[tf.Tensor]:
    """As `tf.function` converts what a function returns."""

    def converted(leaf: Value) -> Value:
        if leaf is None or isinstance(leaf, tf.Operation):
            return None
        is_composite = isinstance(leaf, tf.__internal__.CompositeTensor) and not isinstance(leaf, tf.Variable)
        return leaf if is_composite else tf.convert_to_tensor(leaf)

    leaves = tf.nest.flatten(list(map(converted, tf.nest.flatten(returned))), expand_composites=True)
    return [leaf for leaf in leaves if leaf is not None]
