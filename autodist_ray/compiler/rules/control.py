"""Loops, conditionals and compiled functions. A predicate is replicated, so all replicas take the same path."""

from __future__ import annotations

import functools
from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler import ir
from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, Facts, Partial, Placement, Reduction, Rows
from autodist_ray.compiler.rules.idle import skipped_without_rows
from autodist_ray.compiler.rules.registry import Choice, Site, rule

_ALL = Partial(Reduction.MIN)


@rule(ir.WHILE)
def _loop(site: Site) -> Choice:
    """The placements of what the loop carries are found by going through its body until they stay."""
    node, context = site.node, site.context
    (condition, body), cells = node.bodies, context.cells
    keys = [("tensor", tensor.number) for tensor in node.outputs]
    carried, changes = list(map(cells.store, keys, site.inputs)), None
    while changes != cells.changes:
        changes = cells.changes
        carried = list(map(cells.store, keys, context.run(body, carried)))
    context.run(condition, carried)
    placements = [facts.placement for facts in carried]
    context.returns[condition], context.returns[body] = [REPLICATED], placements

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        shapes = [scope.static_shape(tensor) for tensor in node.outputs]
        # Iterations that overlapped could make their exchanges in another order on each replica.
        parallel = 1 if context.communicates(node) else site.attrs["parallel_iterations"].i

        def step(*tensors: tf.Tensor) -> list[tf.Tensor]:
            return list(map(_with_shape, scope.body(body, list(map(_fenced, tensors))), shapes))

        test = lambda *tensors: scope.body(condition, tensors)[0]
        return tf.while_loop(test, step, list(map(_with_shape, inputs, shapes)), shapes, parallel, name=node.name)

    return Choice(placements, placements, emit, facts=carried, can_repeat=False)


def _fenced(tensor: tf.Tensor) -> tf.Tensor:
    """If TensorFlow's optimizer finds `x + x` right at a loop's switch, it ties the 2 to the exit, and nothing runs."""
    return tf.ensure_shape(tensor, tensor.shape) if tensor.dtype.is_floating else tensor


def _with_shape(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor


def _joined(site: Site) -> list[Facts]:
    """What is known of the outputs, whichever body makes them."""
    node, context = site.node, site.context
    keys = [("tensor", tensor.number) for tensor in node.outputs]
    for body in node.bodies:
        results = list(map(context.cells.store, keys, context.run(body, [])))
    context.returns.update((body, [facts.placement for facts in results]) for body in node.bodies)
    return results


@rule(ir.BRANCH)
def _branch(site: Site) -> Choice:
    """Its input is a boolean, for which the first body is the true one, or the number of a body."""
    node = site.node
    if site.inputs[0].placement == _ALL and _is_assertion(site):
        return _assertion(site)
    results = _joined(site)

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        bodies = [functools.partial(_with_token, scope, body) for body in node.bodies]
        if node.definition.op.endswith("If"):
            return tf.cond(inputs[0], *bodies, name=node.name)["results"]
        return tf.switch_case(inputs[0], bodies, name=node.name)["results"]

    return Choice([REPLICATED], [facts.placement for facts in results], emit, facts=results, can_repeat=False)


def _with_token(scope: Scope, body: ir.Graph) -> dict[str, list[tf.Tensor]]:
    """TensorFlow unpacks a list of one result, and refuses a list of none."""
    return {"token": [tf.constant(True)], "results": scope.body(body, [])}


def _is_assertion(site: Site) -> bool:
    """Whether the conditional does nothing but fail if its predicate is false. Only then may replicas part ways."""
    node, step = site.node, site.context.step
    if not node.definition.op.endswith("If") or not step.is_unused(node.outputs):
        return False
    if any(tensor.dtype is not tf.bool for tensor in node.outputs):
        return False
    passing, failing = ([each for each in body.nodes if each.op not in ("Const", "Identity")] for body in node.bodies)
    return not passing and all(each.op == "Assert" and each.inputs[0] is node.inputs[0] for each in failing)


@rule("Assert")
def _assert(site: Site) -> Choice | None:
    """A check of all rows needs no exchange: each replica checks its own, and shows its own in the message."""
    return Choice([facts.placement for facts in site.inputs], []) if site.inputs[0].placement == _ALL else None


def _assertion(site: Site) -> Choice:
    """TensorFlow wraps an assertion in a conditional that hands its predicate on."""
    node, context = site.node, site.context
    for body in node.bodies:
        context.returns[body] = [facts.placement for facts in context.run(body, [])]

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return tf.cond(inputs[0], *(functools.partial(_with_token, scope, body) for body in node.bodies))["results"]

    return Choice([_ALL], [_ALL] * len(node.outputs), emit, can_repeat=False)


@rule(ir.COMPILED)
def _compiled(site: Site) -> Choice:
    """XLA gets the function, unless that has to wait for other replicas."""
    (body,), context = site.node.bodies, site.context
    was_compiled, context.is_compiled = context.is_compiled, True
    results = _joined(site)
    context.is_compiled = was_compiled

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        run = lambda: scope.body(body, [])
        if context.communicates(site.node):
            return run()
        return tf.function(run, autograph=False, jit_compile=True).get_concrete_function()()

    return Choice([], [facts.placement for facts in results], emit, facts=results, can_repeat=False)


@rule(ir.MAP_ROWS)
def _map_rows(site: Site) -> Choice | None:
    """The first input counts the iterations, and the next `number` have a row for each. The loop needs no others."""
    node = site.node
    rows = next((each for each in map(site.rows, range(1, node.number + 1)) if each and each.axis == 0), None)
    if rows is None or site.sizes(0) != [rows.layout.total]:
        return None
    if any(site.dims(index)[0] != rows.layout.total for index in range(1, node.number + 1)):
        return None
    inputs: list[Placement] = [rows if 1 <= index <= node.number else REPLICATED for index in range(len(node.inputs))]

    def emit(scope: Scope, given: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return scope.op(node, [tf.convert_to_tensor(scope.extent(rows.layout)), *given[1:]])

    choice = Choice(inputs, [Rows(0, rows.layout)] * len(node.outputs), emit, can_repeat=False)
    # A loop of no iterations cannot tell the shape of a row.
    return skipped_without_rows(site, choice, rows.layout)
