"""The handlers under which TensorFlow traces a script's function. They leave the notes of `compiler/notes.py`."""

from __future__ import annotations

import functools
from typing import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from autodist_ray.compat import graphs, hooks, keras_internals
from autodist_ray.compiler.ir import Nest, OptimizerCall
from autodist_ray.compiler.notes import GRADIENTS_MARK, Update, notes_of
from autodist_ray.compiler.trace import normalization, own_rows
from autodist_ray.compiler.trace.whole import tensors_of, widths_of

_PARAMETERS = ("grads", "trainable_variables")


def handlers(has_only_cpus: Callable[[], bool], local_statistics: bool) -> dict[str, hooks.Handler]:
    """`has_only_cpus` tells of the driver and the hosts. It is asked only if the function normalizes a batch."""

    def fuses(layer: keras.Layer, inputs: tf.Tensor) -> bool:
        if not (graphs.is_outside_loops_and_xla() and has_only_cpus()):
            return False
        for graph in _graphs_being_traced():
            notes_of(graph).needs_cpus = True
        return True

    return {
        **own_rows.handlers(),
        **normalization.whole_batch_handlers(fuses, _note_local_state if local_statistics else None),
        "optimizer.apply": _apply,
        "optimizer.apply_gradients": _apply_gradients,
    }


def _graphs_being_traced() -> Iterator[tf.Graph]:
    """The innermost first. The outer ones get a note too, as TensorFlow may make a loop's body again."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph


def _note_local_state(variables: Sequence[tf.Variable]) -> None:
    for graph in _graphs_being_traced():
        notes_of(graph).local_state += variables


def _apply(original: hooks.Handler, optimizer: keras.Optimizer, /, *args: Nest, **kwargs: Nest) -> Nest:
    """A subclass may take other arguments than Keras's. Such a call gets no note."""
    update = functools.partial(original, optimizer, *args, **kwargs)
    named = {**dict(zip(_PARAMETERS, args)), **kwargs}
    gradients, variables = map(named.get, _PARAMETERS)
    variables = keras_internals.built_on(optimizer) if variables is None else variables
    is_usual = len(args) <= len(_PARAMETERS) and named.keys() <= set(_PARAMETERS)
    if not (is_usual and isinstance(gradients, (list, tuple)) and isinstance(variables, (list, tuple))):
        return _unnoted(update)
    return _noted(OptimizerCall(optimizer, "apply", list(variables), widths_of(gradients), {}), list(gradients), update)


def _apply_gradients(original: hooks.Handler, optimizer: keras.Optimizer, /, *args: Nest, **kwargs: Nest) -> Nest:
    given = [*args, *kwargs.values()]
    if len(given) != 1 or kwargs.keys() - {"grads_and_vars"} or not isinstance(given[0], (list, tuple, Iterator)):
        return _unnoted(functools.partial(original, optimizer, *args, **kwargs))
    pairs = list(given[0])
    update = functools.partial(original, optimizer, pairs)
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs):
        return _unnoted(update)
    gradients = [gradient for gradient, _ in pairs]
    call = OptimizerCall(optimizer, "apply_gradients", [variable for _, variable in pairs], widths_of(gradients), {})
    return _noted(call, gradients, update)


def _unnoted(update: Callable[[], Nest]) -> Nest:
    """Traces an update as it is alone. The calls that it makes of other optimizers are a part of it."""
    with hooks.handling({}):
        return update()


def _noted(call: OptimizerCall, gradients: Sequence[tf.Tensor | None], update: Callable[[], Nest]) -> Nest:
    given = [each for each in gradients if each is not None]
    if tf.executing_eagerly() or not given or not all(map(tf.is_tensor, given)):
        return _unnoted(update)
    graph = tf.compat.v1.get_default_graph()
    mark = tf.raw_ops.IdentityN(input=tensors_of(gradients), name=GRADIENTS_MARK)[0].op
    count = len(graph.get_operations())
    result = _unnoted(update)
    optimizers = call.optimizer, keras_internals.inner(call.optimizer)
    sources = [each for each in (*mark.inputs, *tf.nest.flatten(given, True)) if tf.is_symbolic_tensor(each)]
    notes_of(graph).updates[mark] = Update(
        call,
        set(graph.get_operations()[count:]),
        {tensor.op for tensor in sources},
        {each: keras_internals.python_attributes(each) for each in optimizers},
    )
    return result
