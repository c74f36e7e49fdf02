"""Ops that gather and scatter by index. Indices count in the whole tensor, as shapes do."""

from __future__ import annotations

from typing import Hashable, Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.exchanges import Collect, Request, Span
from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, Base, Layout, OwnRows, Placement, Reduction, Rows
from autodist_ray.compiler.partition.sizes import Origin, Symbol, of_symbol
from autodist_ray.compiler.rules.registry import MOVES, Choice, Labels, Signature, Site, linear, rule, signature

_SEGMENTS = {
    "UnsortedSegmentSum": Reduction.SUM,
    "UnsortedSegmentMax": Reduction.MAX,
    "UnsortedSegmentMin": Reduction.MIN,
    "UnsortedSegmentProd": Reduction.PRODUCT,
}
_KEEP_ELEMENTS = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Tile", "BroadcastTo", "Transpose")

linear(MOVES, "GatherV2 GatherNd UnsortedSegmentSum", slice(1))
linear(MOVES, "ScatterNd", slice(1, 2))


def _named(prefix: str, count: int) -> list[Hashable]:
    return [(prefix, axis) for axis in range(count)]


@signature("GatherV2")
def _gather(site: Site) -> Signature:
    shared, params = site.attrs["batch_dims"].i, site.axes()
    axis, shared = site.ints(2)[0] % site.rank(), shared + site.rank(1) if shared < 0 else shared
    picked = _named("picked", site.rank(1) - shared)
    output = [*params[:axis], *picked, *params[axis + 1 :]]
    return Signature([site.axes(without=[axis]), [*params[:shared], *picked]], [output])


@signature("ResourceGather")
def _look_up(site: Site) -> Signature | None:
    shape = site.node.outputs[0].shape
    if shape is None or site.attrs["batch_dims"].i:
        return None
    return Signature([(), site.axes(1)], [[*site.axes(1), *[None] * (len(shape) - site.rank(1))]])


@signature("ResourceGatherNd")
def _look_up_nd(site: Site) -> Signature | None:
    shape, picked = site.node.outputs[0].shape, site.axes(1)[:-1]
    if shape is None:
        return None
    return Signature([(), [*picked, None]], [[*picked, *[None] * (len(shape) - len(picked))]])


@signature("GatherNd")
def _gather_nd(site: Site) -> Signature | None:
    depth, picked = site.dims(1)[-1], _named("picked", site.rank(1) - 1)
    if not isinstance(depth, int):
        return None
    inputs: list[Labels] = [site.axes(without=range(depth)), [*picked, None]]
    # The kernel refuses to pick from an empty tensor, even if the slices that it picks are empty too.
    return Signature(inputs, [[*picked, *site.axes()[depth:]]], needs_rows=site.rows() is not None)


@signature(" ".join(_SEGMENTS))
def _segments(site: Site) -> Signature:
    count = site.inputs[2].value
    output = [None, *site.axes()[site.rank(1) :]]
    dims = [None if count is None else count.item(), *[None] * (len(output) - 1)]
    return Signature([site.axes(), site.axes(1)], [output], _SEGMENTS[site.node.op], dims=[dims])


@signature("ScatterNd")
def _scatter(site: Site) -> Signature:
    picked, dims = site.axes()[:-1], site.sizes(2)
    updates = [*picked, *[None] * (site.rank(1) - len(picked))]
    return Signature([[*picked, None], updates], [[None] * len(dims)], dims=[dims])


@rule("Where")
def _where(site: Site) -> Choice | None:
    """What a mask selects is dealt anew: each replica holds the hits among its own rows."""
    rows = site.rows()
    if rows is None or rows.axis or not rows.layout.is_contiguous:
        return None
    symbol = Symbol(Origin.ROWS, site.node.outputs[0].number)
    base = Base(symbol, of_symbol(symbol), rows.layout.has_one_number_for_each_example(site.dims()))

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        hits = tf.where(inputs[0])
        count = tf.shape(hits)[0]
        (counted,) = scope.exchanges.exchange([Request(site.node, count, Collect.SPAN, tf.TensorShape([2]))])
        scope.spans[symbol] = Span(counted[0], count, counted[1])
        return [hits + offset(scope, rows.layout, hits, in_first_column=True)]

    hits = Rows(0, Layout.of(base))
    dims = [[None, site.rank()]]
    return Choice([rows], [hits], emit, dims, OwnRows(rows.layout, True), can_repeat=False, exchanges=True)


def offset(scope: Scope, layout: Layout, indices: tf.Tensor, in_first_column: bool) -> tf.Tensor:
    start = tf.cast(scope.start(layout), indices.dtype)
    return tf.pad([start], [[0, tf.shape(indices)[-1] - 1]]) if in_first_column else start


def own_indices(site: Site, index: int, in_first_column: bool) -> tuple[Rows, Layout] | None:
    """How an input of indices is split, and the layout whose own rows they name."""
    rows, own = site.rows(index), site.inputs[index].own_rows
    if rows is None or own is None:
        return None
    if in_first_column:
        fits = rows.axis < site.rank(index) - 1 and (own.in_first_column or site.dims(index)[-1] == 1)
    else:
        fits = not own.in_first_column
    return (rows, own.layout) if fits else None


@rule("GatherV2 GatherNd")
def _gather_own(site: Site) -> Choice | None:
    """Rows that a replica picks from its own stay with it."""
    is_nd = site.node.op == "GatherNd"
    own, params = own_indices(site, 1, is_nd), site.rows()
    if own is None or params != Rows(0, own[1]) or not (is_nd or site.ints(2) == [0] == [site.attrs["batch_dims"].i]):
        return None

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return scope.op(site.node, [inputs[0], inputs[1] - offset(scope, own[1], inputs[1], is_nd), *inputs[2:]])

    depth = site.dims(1)[-1] if is_nd else 1
    dims = [[*site.dims(1)[: -1 if is_nd else None], *site.dims()[depth:]]] if isinstance(depth, int) else []
    placed: list[Placement] = [params, own[0], REPLICATED]
    return Choice(placed[: len(site.inputs)], [own[0]], emit, dims) if dims else None


@rule("UnsortedSegmentSum ScatterNd")
def _scatter_own(site: Site) -> Choice | None:
    """The gradient of `_gather_own`."""
    is_nd = site.node.op == "ScatterNd"
    at, dims = 0 if is_nd else 1, (_scatter(site) if is_nd else _segments(site)).dims
    own = own_indices(site, at, is_nd)
    if own is None or not dims[0] or dims[0][0] != own[1].total:
        return None
    output = Rows(0, own[1])

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        given = list(inputs)
        given[at] -= offset(scope, own[1], given[at], is_nd)
        if is_nd:
            given[2] = scope.local_shape(site.sizes(2), output, given[2].dtype)
        else:
            given[2] = tf.cast(scope.extent(own[1]), given[2].dtype)
        return scope.op(site.node, given)

    return Choice([own[0], own[0], REPLICATED], [output], emit, dims)


def own_rows_after(site: Site, choice: Choice) -> OwnRows | None:
    """Follows indices of a replica's own rows through the ops that only rearrange them."""
    own, op = site.inputs[0].own_rows if site.inputs and site.node.outputs else None, site.node.op
    if own is None or choice.inputs[0] != site.rows() or site.node.outputs[0].dtype not in (tf.int32, tf.int64):
        return None
    is_every_element = not own.in_first_column or site.dims()[-1] == 1
    if op in _KEEP_ELEMENTS:
        return OwnRows(own.layout) if is_every_element else own if op in ("Identity", "Cast") else None
    if op == "StridedSlice" and own.in_first_column and site.rank() == 2:
        is_first_column = site.attrs["shrink_axis_mask"].i == 2 and site.ints(1)[1:] == [0]
        return OwnRows(own.layout) if is_first_column and not site.attrs["new_axis_mask"].i else None
    if op == "Pack" and is_every_element and site.attrs["axis"].i in (-1, site.rank()):
        return OwnRows(own.layout, True)
    if op == "ConcatV2" and site.ints(len(site.inputs) - 1)[0] in (-1, site.rank() - 1):
        has_columns = isinstance(site.dims()[-1], int) and site.dims()[-1] != 0
        return OwnRows(own.layout, True) if has_columns else None
    return None
