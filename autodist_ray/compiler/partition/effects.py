"""Emits the nodes that are not one of TensorFlow's ops, that only one process may run, or that have a faster form."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compat import graphs, hooks
from autodist_ray.compiler import draws, ir, kernels
from autodist_ray.compiler.ir import Node
from autodist_ray.compiler.partition import cross_entropy, dataset_loops
from autodist_ray.compiler.partition.exchanges import Collect, Request
from autodist_ray.compiler.partition.placements import Reduction

if TYPE_CHECKING:
    from autodist_ray.compiler.partition.lower import Scope

Tensors = Sequence[tf.Tensor]


def emit(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    return _once(scope, node, inputs) if node.runs_once else OPS[node.op](scope, node, inputs)


def plain(node: Node, inputs: Tensors) -> Tensors:
    return graphs.create_op(node.op, inputs, f"{node.name}_n{node.origin}", node.definition.attr).outputs


def _once(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    """Rank 0 runs it, or has the driver run it, and tells the others."""
    exchanges = scope.exchanges
    made = [tensor for tensor in (*node.inputs, *node.outputs) if tensor not in scope.propagation.step.constants]
    if any(tensor.dtype in (tf.resource, tf.variant) for tensor in made):
        return plain(node, inputs)  # Its state is made in the step, so every replica has its own.
    if exchanges.rank:
        outputs: Tensors = [tf.zeros([0], tensor.dtype) for tensor in node.outputs]
    else:
        remote = exchanges.elsewhere(node, inputs)
        outputs = _here(node, inputs) if remote is None else remote
    if exchanges.size == 1 or not outputs:
        return outputs
    shapes = map(scope.static_shape, node.outputs)
    return exchanges.exchange([Request(node, own, Collect.FIRST, shape) for own, shape in zip(outputs, shapes)])


def _here(node: Node, inputs: Tensors) -> Tensors:
    """A step is lowered for each way of splitting its batch, and all of those share a seeded op's stream."""
    if not kernels.needs_own_kernel(node):
        return plain(node, inputs)

    @hooks.unconverted
    def run(*given: tf.Tensor) -> Tensors:
        return kernels.run(node, given)

    return tf.py_function(run, list(inputs), [tensor.dtype for tensor in node.outputs], f"{node.name}_n{node.origin}")


def _apply(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    """Whoever traces the lowered step intercepts this call, as it would the user's own."""
    call, given = scope.propagation.step.calls[node.number], iter(inputs)
    gradients = [
        None if not width else next(given) if width == 1 else tf.IndexedSlices(next(given), next(given))
        for width in call.widths
    ]
    if call.method == "apply":
        call.optimizer.apply(gradients, call.variables, **call.options)
    else:
        call.optimizer.apply_gradients(zip(gradients, call.variables), **call.options)
    return []


def _summary(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    tag, values, step, metadata = inputs
    if not scope.exchanges.rank:
        name, facts = tf.get_static_value(tag), tf.get_static_value(metadata)
        tf.summary.write(np.asarray(name).item().decode(), values, step, facts.tobytes() or None)
    return []


def _all_sum(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    return scope.exchanges.exchange([Request(node, term, Reduction.SUM, term.shape) for term in inputs])


def _all_gather(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    (own, length), axis = inputs, node.number
    kept, _ = tf.split(own, [length, -1], axis, 2)
    rows = Request(node, kept, Collect.ROWS, tf.TensorShape(node.outputs[0].shape), axis)
    joined, span = scope.exchanges.exchange([rows, Request(node, length, Collect.SPAN, tf.TensorShape([2]))])
    return [joined, span[0]]


def _has_data(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    return [scope.exchanges.has_data()]


def _look_up(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    """Through the variable, so that the rows of a sharded table can be fetched."""
    variable = scope.propagation.step.variables.get(node.inputs[0])
    if variable is None or node.definition.attr["batch_dims"].i:
        return plain(node, inputs)
    return [variable.sparse_read(inputs[1], f"{node.name}_n{node.origin}")]


def _cross_entropy(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    logits, labels = inputs
    if scope.propagation.on_gpus or not cross_entropy.is_worth_it(logits):
        return plain(node, inputs)
    return cross_entropy.by_softmax(logits, labels, f"{node.name}_n{node.origin}")


def _map_rows(scope: Scope, node: Node, inputs: Tensors) -> Tensors:
    count, stacks, shared = inputs[0], inputs[1 : node.number + 1], inputs[node.number + 1 :]
    lists = [tf.TensorArray(stack.dtype, count, infer_shape=False).unstack(stack[:count]) for stack in stacks]

    def step(index: tf.Tensor, results: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        rows = [tf.ensure_shape(each.read(index), stack.shape[1:]) for each, stack in zip(lists, stacks)]
        made = scope.body(node.bodies[0], [*rows, *shared])
        return index + 1, [result.write(index, row) for result, row in zip(results, made)]

    shapes = [tf.TensorShape(tensor.shape)[1:] for tensor in node.outputs]
    empty = [tf.TensorArray(tensor.dtype, count, element_shape=shape) for tensor, shape in zip(node.outputs, shapes)]
    return [result.stack() for result in tf.while_loop(lambda index, _: index < count, step, (0, empty))[1]]


OPS: dict[str, Callable[[Scope, Node, Tensors], Tensors]] = {
    ir.APPLY: _apply,
    ir.SUMMARY: _summary,
    ir.NEXT_DRAW: lambda scope, node, inputs: draws.next_draw(node, inputs),
    ir.ALL_SUM: _all_sum,
    ir.ALL_GATHER: _all_gather,
    ir.HAS_DATA: _has_data,
    **dict.fromkeys(ir.DATASET_LOOPS, dataset_loops.emit),
    ir.OWN_ROWS: lambda scope, node, inputs: scope.body(node.bodies[0], inputs),
    ir.MAP_ROWS: _map_rows,
    "ResourceGather": _look_up,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
}
