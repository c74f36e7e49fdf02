"""The ops of a step on sharded variables, which `compiler/sharding/` has put there.

That pass has chosen them by the placements that it expected. Each rule looks again, and takes whole inputs if it must.
"""

from __future__ import annotations

import functools
from typing import Sequence

import tensorflow as tf

from autodist_ray.compat import tf_internals
from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, SLICED, SUMMED, Placement, Rows, are_alike
from autodist_ray.compiler.rules.registry import Choice, Emit, Site, SomeDims, rule
from autodist_ray.compiler.sharding import moving, ops
from autodist_ray.compiler.sharding.moving import detail_of, has_rows_outside, sums_over_rows

Tensors = Sequence[tf.Tensor]


def on_slices(site: Site) -> Choice:
    """For one of TensorFlow's own ops that is `Node.on_slices`. Its other inputs are scalars and handles."""
    inputs = [SLICED if facts.placement == SLICED else REPLICATED for facts in site.inputs]
    result = SUMMED if site.node.op in ("Sum", "L2Loss") else SLICED
    return Choice(inputs, [result] * len(site.node.outputs), can_repeat=False)


def _collective(inputs: Sequence[Placement], output: Placement, emit: Emit, dims: SomeDims = None) -> Choice:
    return Choice(inputs, [output], emit, [dims], can_repeat=False, exchanges=True)


@rule(ops.BEGIN_GATHER)
def _begin_gather(site: Site) -> Choice:
    def emit(scope: Scope, inputs: Tensors) -> Tensors:
        scope.pending[site.node.outputs[0]] = scope.slices.begin_gather(inputs[0], detail_of(site.node).cut)
        return [tf.constant(True)]

    return _collective([SLICED], SLICED, emit)


@rule(ops.BEGIN_SCATTER)
def _begin_scatter(site: Site) -> Choice:
    (facts,), cut = site.inputs, detail_of(site.node).cut
    # Terms that have been scaled do not add up to exactly the script's value.
    is_in_terms = facts.placement == SUMMED and not (facts.is_scaled or facts.is_recomputed)

    def emit(scope: Scope, inputs: Tensors) -> Tensors:
        given = inputs[0] if inputs[0].shape == cut.shape else tf.broadcast_to(inputs[0], cut.shape)
        if is_in_terms or not scope.slices.is_global:
            finish = scope.slices.begin_scatter(given, cut)
        else:
            finish = functools.partial(moving.own_part, scope, given, cut.axis, cut.length)
        scope.pending[site.node.outputs[0]] = finish
        return [tf.constant(True)]

    return _collective([SUMMED if is_in_terms else REPLICATED], SLICED, emit)


@rule(f"{ops.END_GATHER} {ops.END_SCATTER}")
def _end(site: Site) -> Choice:
    node = site.node

    def emit(scope: Scope, inputs: Tensors) -> Tensors:
        return [tf.cast(scope.pending.pop(node.inputs[0])(), node.outputs[0].dtype)]

    return _collective([SLICED], REPLICATED if node.op == ops.END_GATHER else SLICED, emit)


@rule(ops.TIMES_SLICE)
def _times_slice(site: Site) -> Choice:
    cut, letters, result = detail_of(site.node)
    sizes = {**dict(zip(letters[0], site.inputs[0].dims or ())), **dict(zip(letters[1], cut.shape))}
    rows, dims = site.rows(), [sizes.get(letter) for letter in result]

    def moved(scope: Scope, inputs: Tensors) -> Tensors:
        return [moving.times_slice(scope, site.node, *inputs)]

    def gathered(scope: Scope, inputs: Tensors) -> Tensors:
        return [
            tf.einsum(f"{letters[0]},{letters[1]}->{result}", inputs[0], scope.slices.begin_gather(inputs[1], cut)())
        ]

    if rows and has_rows_outside(site.inputs[0], *letters) and site.context.trusts(site.node):
        return _collective([rows, SLICED], Rows(result.index(letters[0][rows.axis]), rows.layout), moved, dims)
    return _collective([REPLICATED, SLICED], REPLICATED, gathered, dims)


@rule(ops.SLICE_OF_PRODUCT)
def _slice_of_product(site: Site) -> Choice:
    cut, letters, result = detail_of(site.node)

    def moved(scope: Scope, inputs: Tensors) -> Tensors:
        return [moving.slice_of_product(scope, site.node, *inputs)]

    def at_hand(scope: Scope, inputs: Tensors) -> Tensors:
        own = moving.own_part(scope, inputs[0], letters[0].index(result[cut.axis]), cut.length)
        return [tf.einsum(f"{letters[0]},{letters[1]}->{result}", own, inputs[1])]

    if sums_over_rows(site.inputs[0], site.inputs[1], letters) and site.context.trusts(site.node):
        return _collective([facts.placement for facts in site.inputs], SLICED, moved)
    return _collective([REPLICATED, REPLICATED], SLICED, at_hand)


@rule(ops.LOOK_UP)
def _look_up(site: Site) -> Choice:
    dims, placement = site.inputs[1].dims, site.rows(1) or REPLICATED

    def emit(scope: Scope, inputs: Tensors) -> Tensors:
        ids = inputs[1] if dims is None else tf.ensure_shape(inputs[1], [None] * len(dims))
        return [moving.look_up(scope, site.node, inputs[0], ids)]

    result = None if dims is None else [*dims, *detail_of(site.node).cut.shape[1:]]
    return _collective([site.inputs[0].placement, placement], placement, emit, result)


@rule(ops.SLICE_OF_ROW_SUMS)
def _slice_of_row_sums(site: Site) -> Choice:
    cut, rows = detail_of(site.node).cut, site.rows(1)
    are_rows = rows is not None and are_alike(site.inputs[0].placement, rows)

    def emit(scope: Scope, inputs: Tensors) -> Tensors:
        values, ids = tf.reshape(inputs[0], [-1, *cut.shape[1:]]), tf.reshape(tf.cast(inputs[1], tf.int64), [-1])
        if are_rows:
            values, ids = moving.all_rows(scope, values, cut), moving.all_rows(scope, ids, cut)
        return [moving.slice_of_row_sums(scope, cut, values, ids)]

    return _collective([rows if rows and are_rows else REPLICATED] * 2, SLICED, emit)


@rule(ops.TEMPORARY)
def _temporary(site: Site) -> Choice:
    def emit(scope: Scope, inputs: Tensors) -> Tensors:
        return [tf_internals.temporary_variable(inputs[0])]

    return Choice([REPLICATED], [REPLICATED], emit, can_repeat=False)
