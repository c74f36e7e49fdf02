"""Ops that measure tensors, or rearrange them."""

from __future__ import annotations

import functools
import itertools
from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, Layout, Rows, Run
from autodist_ray.compiler.partition.sizes import Size, is_not_one, product, quotient
from autodist_ray.compiler.rules.registry import ADDS, MOVES, Choice, Signature, Site, linear, rule, signature
from autodist_ray.compiler.rules.signatures import along_batch, along_input

linear(MOVES, "ExpandDims Reshape Squeeze Transpose Unpack ReverseV2 BroadcastTo Tile", slice(1))
linear(ADDS, "Pack", slice(None))
linear(ADDS, "ConcatV2", slice(-1))


@rule("Shape ShapeN Size Rank")
def _measure(site: Site) -> Choice | None:
    """Shapes are those of the whole tensors, so `tf.shape(x)[0]` counts every replica's rows."""
    node, placements = site.node, [facts.placement for facts in site.inputs]
    if node.op == "Rank" or not any(isinstance(placement, Rows) for placement in placements):
        return Choice(placements, [REPLICATED] * len(node.outputs))
    every = [site.dims(index) for index in range(len(site.inputs))]

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if node.op == "Size":
            return [tf.reduce_prod(scope.shape(every[0], node.outputs[0].dtype))]
        return [scope.shape(dims, node.outputs[0].dtype) for dims in every]

    return Choice(placements, [REPLICATED] * len(node.outputs), emit)


def _target(site: Site) -> list[Size | None]:
    """A reshape's result, with its -1 worked out. A computed size may turn out to be that -1."""
    given = site.sizes(1)
    wanted = [None if size == -1 else size for size in given] if -1 in given else site.shape(1)
    if wanted.count(None) != 1 or site.inputs[0].dims is None:
        return wanted
    rest = quotient(product(site.dims()), product(size for size in wanted if size is not None))
    return [rest if size is None else size for size in wanted]


@signature("Reshape")
def _reshape_dims(site: Site) -> Signature:
    return Signature([], [[None] * len(site.sizes(1))], dims=[_target(site)])


@rule("Reshape")
def _reshape(site: Site) -> Choice | None:
    """The rows must end up within one axis. Whatever is folded in before them is `outer`, and after them `block`."""
    rows, target = site.rows(), _target(site)
    if rows is None or (None in target and -1 in site.sizes(1)):
        return None
    dims = [size for size in itertools.takewhile(lambda size: size is not None, target) if size is not None]
    before = product(site.dims()[: rows.axis])
    for axis, size in enumerate(dims):
        layout = _refolded(rows.layout, before, product(dims[:axis]), size)
        if layout:
            output = Rows(axis, layout)
            return Choice([rows, REPLICATED], [output], functools.partial(_reshaped, site, dims, output), [target])
    return None


def _reshaped(
    site: Site, dims: Sequence[Size], output: Rows, scope: Scope, inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """`dims` are the sizes that are known, up to the first that is not."""
    shape = scope.local_shape(dims, output)
    if len(dims) < len(site.sizes(1)):
        # TensorFlow works out a -1 for the whole tensor, on one of no elements that has the same other sizes.
        empty = tf.zeros(scope.shape([0, *site.dims()]), tf.bool)
        whole = tf.shape(tf.reshape(empty, tf.pad(inputs[1], [[1, 0]])))[1:]
        shape = tf.concat([shape, whole[len(dims) :]], 0)
    return [tf.reshape(inputs[0], shape)]


def _refolded(layout: Layout, before: Size, after: Size, length: Size) -> Layout | None:
    """`before` and `after` count the elements of the axes in front of the split one, in the input and the output."""
    if len(layout.runs) == 1:
        (run,) = layout.runs
        outer = quotient(before * run.outer, after)
        block = None if outer is None else quotient(length, outer * run.base.total)
        return None if outer is None or block is None else Layout.of(run.base, outer, block)
    factor = quotient(length, layout.total) if before == after else None
    return None if factor is None else Layout(tuple(run._replace(block=run.block * factor) for run in layout.runs))


@signature("Transpose ConjugateTranspose")
def _transpose(site: Site) -> Signature:
    return Signature([site.axes()], [[axis % site.rank() for axis in site.ints(1)]])


@signature("ExpandDims")
def _expand(site: Site) -> Signature:
    at = site.ints(1)[0] % (site.rank() + 1)
    output = [*site.axes()[:at], None, *site.axes()[at:]]
    return Signature([site.axes()], [output], dims=[[1 if axis is None else None for axis in output]])


def _squeezed(site: Site) -> list[int] | None:
    given = list(site.attrs["squeeze_dims"].list.i)
    is_known = all(size == 1 or is_not_one(size) for size in site.dims())
    return given or ([axis for axis, size in enumerate(site.dims()) if size == 1] if is_known else None)


@signature("Squeeze")
def _squeeze_dims(site: Site) -> Signature | None:
    axes = _squeezed(site)
    if axes is None:
        return None
    return Signature([site.axes(without=axes)], [[axis for axis in site.axes(without=axes) if axis is not None]])


@rule("Squeeze")
def _squeeze(site: Site) -> Choice | None:
    """It names its axes, or a replica with one row would lose that one too."""
    axes, found = _squeezed(site), _squeeze_dims(site)
    choice = found and along_input(site, found, 0)
    emit = lambda _, inputs: [tf.squeeze(inputs[0], axes) if axes else inputs[0]]
    return choice._replace(emit=emit) if choice else None


@signature("Pack")
def _pack(site: Site) -> Signature:
    at = site.attrs["axis"].i % (site.rank() + 1)
    output = [*site.axes()[:at], None, *site.axes()[at:]]
    for index in range(len(site.inputs)):
        site.dims(index)
    dims = [len(site.inputs) if axis is None else None for axis in output]
    return Signature([site.axes()] * len(site.inputs), [output], dims=[dims])


@signature("Unpack")
def _unpack(site: Site) -> Signature:
    axes = site.axes(without=[site.attrs["axis"].i])
    return Signature([axes], [[axis for axis in axes if axis is not None]] * len(site.node.outputs))


@signature("ConcatV2")
def _concat(site: Site) -> Signature:
    count = len(site.inputs) - 1
    (at,) = site.ints(count)
    axes, total = site.axes(without=[at]), sum((site.dims(index)[at] for index in range(count)), 0)
    return Signature([axes] * count, [axes], dims=[[total if axis is None else None for axis in axes]])


@rule("ConcatV2")
def _concat_rows(site: Site) -> Choice | None:
    """Along the split axis, each replica joins its own slices, and the layout records their order."""
    count = len(site.inputs) - 1
    at = site.ints(count)[0] % site.rank()
    held = [rows.layout for rows in map(site.rows, range(count)) if rows and rows.axis == at]
    wanted: list[Rows] = []
    for index in range(count):
        own = site.rows(index)
        like = next((layout for layout in held if layout.total == site.dims(index)[at]), None)
        if own and own.axis == at:
            wanted.append(own)
        elif like:
            wanted.append(Rows(at, like))
        else:
            return None
    output = Rows(at, Layout.joined([rows.layout for rows in wanted]))
    return Choice([*wanted, REPLICATED], [output], dims=[site.dims()])


@signature("BroadcastTo")
def _broadcast(site: Site) -> Signature:
    labels = range(-len(site.sizes(1)), 0)
    return Signature([range(-site.rank(), 0)], [labels], broadcasts=True, shapes={1: labels}, creates=True)


@signature("Tile")
def _tile_dims(site: Site) -> Signature:
    axes = [axis if times == 1 else None for axis, times in enumerate(site.sizes(1))]
    return Signature([axes], [axes], dims=[[size * times for size, times in zip(site.dims(), site.sizes(1))]])


@rule("Tile")
def _tile(site: Site) -> Choice | None:
    """Copies of rows follow each other; and copies of one slice, as many as the batch has rows, are rows."""
    times, rows, dims = site.sizes(1), site.rows(), _tile_dims(site).dims
    if rows and times[rows.axis] != 1 and len(rows.layout.runs) == 1:
        (run,) = rows.layout.runs
        layout = Layout((Run(run.base, run.outer * times[rows.axis], run.block),))
        return Choice([rows, REPLICATED], [Rows(rows.axis, layout)], dims=dims)
    if rows:
        return None
    labels = [axis if size == 1 else None for axis, size in enumerate(site.dims())]
    return along_batch(site, Signature([], [labels], shapes={1: labels}, dims=dims), labels)


@signature("OneHot")
def _one_hot(site: Site) -> Signature:
    at = site.attrs["axis"].i % (site.rank() + 1)
    output = [*site.axes()[:at], None, *site.axes()[at:]]
    depth = site.inputs[1].value
    dims = [depth.item() if axis is None and depth is not None else None for axis in output]
    return Signature([site.axes()], [output], dims=[dims])
