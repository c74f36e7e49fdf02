"""Traces the user's step, handing its optimizer calls and table lookups to whoever asked for the trace."""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Callable, Iterable, Mapping, Optional, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import hooks, keras_internals, patches, tf_internals
from autodist_ray.compat.keras_internals import AnyVariable
from autodist_ray.compiler.ir import Nest, Types
from autodist_ray.compiler.trace import inlining, ordering
from autodist_ray.compiler.trace.outputs import Outputs
from autodist_ray.compiler.usage import WRITES
from autodist_ray.errors import AutodistRayError, UnsupportedError
from autodist_ray.protocol.step_info import GradientForm

_LOCK = threading.RLock()


@dataclass
class ApplyCall:
    """An outermost call of `apply` or `apply_gradients`."""

    optimizer: keras.Optimizer
    gradients: list[tf.Tensor | tf.IndexedSlices | None]
    variables: list[AnyVariable]
    proceed: Callable[[Sequence[tf.Tensor]], object]
    """Makes the real call, with other gradients."""
    is_nested: bool = False
    """Inside a conditional or a loop."""
    method: str = "apply"
    options: Mapping[str, object] = field(default_factory=dict)

    @property
    def forms(self) -> tuple[GradientForm, ...]:
        form_of = lambda gradient: GradientForm.ROWS if isinstance(gradient, tf.IndexedSlices) else GradientForm.DENSE
        return tuple(GradientForm.NONE if gradient is None else form_of(gradient) for gradient in self.gradients)


@dataclass
class Traced:
    concrete: tf_internals.ConcreteFunction
    outputs: Outputs
    calls: list[ApplyCall]
    tensors: list[tf.Tensor]
    """The outputs, as the step made them."""
    asks_for_xla: bool
    """Whether a function with `jit_compile=True` was inlined."""

    def __post_init__(self) -> None:
        self.run = tf_internals.flat_caller(self.concrete)


OnApply = Callable[[int, ApplyCall], None]
OnLookup = Callable[[tf.Variable, tf.Tensor], Optional[tf.Tensor]]


class Tracer:
    """One replica's tracer. It remembers the optimizers that the step makes, so that all traces share them."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._made: dict[tuple[type, int], keras.Optimizer] = {}

    def trace(
        self,
        function: Callable[..., Nest],
        types: Types,
        on_apply: OnApply,
        on_lookup: OnLookup | None = None,
        more_handlers: Callable[[], Mapping[str, hooks.Handler]] = dict,
    ) -> Traced:
        """`on_lookup(variable, ids)` returns the rows, or None to read them from the variable."""
        latest: list[tuple[Outputs, _Trace, list[tf.Tensor]]] = []

        def body(*inputs: Nest) -> list[tf.Tensor]:
            trace = _Trace(self._made, on_apply, on_lookup)
            handlers = {**trace.handlers(), **more_handlers()}
            with tf.device(self.device), tf.variable_creator_scope(_create_once), hooks.handling(handlers):
                outputs, tensors = Outputs.split(tf_internals.call_converted(function, *inputs))
            latest.append((outputs, trace, tensors))
            return tensors

        # The function's own graph is finished after `body` has returned.
        with _LOCK, patches.tracing(), hooks.handling({**hooks.current(), "finish_graph": ordering.finish_graph}):
            had_tf_keras = "tf_keras" in sys.modules
            try:
                concrete = tf.function(body, autograph=False).get_concrete_function(*types)
            except Exception as error:
                if not had_tf_keras and "tf_keras" in sys.modules:
                    # The step imported it. With its optimizers hooked, the error may turn into a clearer one.
                    return self.trace(function, types, on_apply, on_lookup, more_handlers)
                if isinstance(error, AutodistRayError):
                    raise
                raise tf_internals.in_user_terms(error) from error.__cause__
        outputs, trace, tensors = latest[-1]
        return Traced(concrete, outputs, trace.calls, tensors, trace.asks_for_xla)


def _create_once(next_creator: Callable[..., object], **kwargs: object) -> tf.Tensor:
    """Make variables that are built on first use outside the graph."""
    if tf.executing_eagerly() or tf.is_symbolic_tensor(kwargs.get("initial_value")):
        return next_creator(**kwargs)
    with tf.init_scope():
        return tf.Variable(**kwargs)


class _Trace:
    """The handlers of one trace."""

    def __init__(
        self, made: dict[tuple[type, int], keras.Optimizer], on_apply: OnApply, on_lookup: OnLookup | None
    ) -> None:
        self.calls: list[ApplyCall] = []
        self.asks_for_xla = False
        self._made, self._on_apply, self._on_lookup = made, on_apply, on_lookup
        self._graph = tf.compat.v1.get_default_graph()
        self._constructed: Counter[type] = Counter()
        self._reads: dict[tf.Operation, tf.Variable] = {}

    def handlers(self) -> dict[str, hooks.Handler]:
        return {
            "optimizer.__init__": self._construct,
            "optimizer.build": self._prepare,
            "optimizer.apply": self._apply,
            "optimizer.apply_gradients": self._apply_gradients,
            "foreign_optimizer": _refuse_optimizer,
            "function": inlining.call,
            "asks_for_xla": lambda _: setattr(self, "asks_for_xla", True),
            "finish_graph": ordering.finish_graph,
            # In a step of one replica's own, the rows of a sparse gradient are summed as they are sent.
            "sums_repeats": lambda _: False,
            "read": self._read,
            "gather": self._gather,
            "sparse_read": self._sparse_read,
        }

    def _construct(
        self, original: Callable[..., tf.Tensor], optimizer: keras.Optimizer, /, *args: object, **kwargs: object
    ) -> None:
        hooks.offer("needs_inlining", None)
        key = type(optimizer), self._constructed[type(optimizer)]
        self._constructed[type(optimizer)] += 1
        if key in self._made:
            object.__setattr__(optimizer, "__dict__", vars(self._made[key]))
            return
        with tf.init_scope(), hooks.handling({}):
            original(optimizer, *args, **kwargs)
        self._made[key] = optimizer

    def _prepare(
        self, original: Callable[..., tf.Tensor], optimizer: keras.Optimizer, /, *args: object, **kwargs: object
    ) -> None:
        if not optimizer.built:
            with tf.init_scope(), hooks.handling({}):
                original(optimizer, *args, **kwargs)

    def _apply(
        self,
        original: Callable[..., tf.Tensor],
        optimizer: keras.Optimizer,
        grads: Iterable[tf.Tensor],
        trainable_variables: Iterable[AnyVariable] | None = None,
        **kwargs: object,
    ) -> None:
        if trainable_variables is None:
            if not optimizer.built:
                raise ValueError("optimizer.apply(grads) needs the variables too, unless the optimizer is built.")
            trainable_variables = keras_internals.built_on(optimizer)
        variables = list(trainable_variables)
        proceed = lambda given: original(optimizer, given, variables, **kwargs)
        self._hand_over(ApplyCall(optimizer, list(grads), variables, proceed, options=kwargs))

    def _apply_gradients(
        self,
        original: Callable[..., tf.Tensor],
        optimizer: keras.Optimizer,
        grads_and_vars: Iterable[tuple[tf.Tensor, AnyVariable]],
        **kwargs: object,
    ) -> tf.Tensor:
        pairs = list(grads_and_vars)
        gradients, variables = [g for g, _ in pairs], [v for _, v in pairs]
        proceed = lambda given: original(optimizer, zip(given, variables), **kwargs)
        self._hand_over(ApplyCall(optimizer, gradients, variables, proceed, method="apply_gradients", options=kwargs))
        return keras_internals.counter(optimizer)

    def _hand_over(self, call: ApplyCall) -> None:
        gradients, variables = call.gradients, call.variables
        hooks.offer("needs_inlining", None)
        if len(gradients) != len(variables):
            raise ValueError(f"The optimizer was given {len(gradients)} gradients for {len(variables)} variables.")
        if not gradients:
            return
        if all(gradient is None for gradient in gradients):
            raise ValueError("No gradients provided for any variable. Does the loss depend on them?")
        call.is_nested = tf.compat.v1.get_default_graph() is not self._graph
        self.calls.append(call)
        self._reads.clear()  # They no longer equal their variables.
        with hooks.handling({}):
            self._on_apply(len(self.calls) - 1, self.calls[-1])

    def _read(
        self, original: Callable[..., tf.Tensor], variable: tf.Variable, *args: object, **kwargs: object
    ) -> tf.Tensor:
        value = original(variable, *args, **kwargs)
        if tf.is_symbolic_tensor(value) and variable.trainable and value.dtype.is_floating:
            self._reads[value.op] = variable
        return value

    def _gather(
        self,
        original: Callable[..., tf.Tensor],
        params: tf.Tensor,
        indices: tf.Tensor,
        axis: tf.Tensor,
        batch_dims: int = 0,
        name: str | None = None,
    ) -> tf.Tensor:
        """Look rows up in the variable itself; Keras's Embedding would read the whole table first."""
        if isinstance(params, keras.Variable):
            params = tf.convert_to_tensor(params)
        if tf.is_symbolic_tensor(params) and not batch_dims and tf.get_static_value(axis) == 0:
            op, dtypes = params.op, []
            while op not in self._reads and op.type in ("Identity", "Cast"):
                dtypes.append(op.outputs[0].dtype)
                op = op.inputs[0].op
            if op in self._reads and op.graph is tf.compat.v1.get_default_graph() and not _may_have_changed(op):
                return functools.reduce(tf.cast, reversed(dtypes), self._reads[op].sparse_read(indices))
        return original(params, indices, axis, batch_dims=batch_dims, name=name)

    def _sparse_read(
        self, original: Callable[..., tf.Tensor], variable: tf.Variable, indices: tf.Tensor, name: str | None = None
    ) -> tf.Tensor:
        if tf.executing_eagerly() or tf.compat.v1.get_default_graph() is not self._graph:
            return original(variable, indices, name)
        with hooks.handling({}):
            rows = self._on_lookup(variable, indices) if self._on_lookup else None
        return original(variable, indices, name) if rows is None else rows


def _may_have_changed(read: tf.Operation) -> bool:
    later = [op for op in read.inputs[0].consumers() if tf_internals.op_number(op) > tf_internals.op_number(read)]
    return any(op.type.startswith(WRITES) or op.type in ("If", "While", "StatefulPartitionedCall") for op in later)


def _refuse_optimizer(
    original: Callable[..., tf.Tensor], optimizer: keras.Optimizer, /, *args: object, **kwargs: object
) -> None:
    library = "tf_keras" if type(optimizer).__module__.startswith("tf_keras") else "tf.compat.v1"
    raise UnsupportedError(
        f"The {library} optimizer {type(optimizer).__name__} cannot be synchronised. Use one from keras.optimizers."
    )
