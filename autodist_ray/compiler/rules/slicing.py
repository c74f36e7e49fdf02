"""Ops that cut chunks out of axes, or pad them. The split axis can be cut only between whole runs of rows."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, Layout, Placement, Rows
from autodist_ray.compiler.partition.sizes import Size, quotient
from autodist_ray.compiler.rules.registry import MOVES, Choice, Signature, Site, linear, rule, signature

linear(MOVES, "Pad Slice SplitV StridedSlice", slice(1))
linear(MOVES, "Split", slice(1, 2))
linear(MOVES, "StridedSliceGrad", slice(4, 5))


class _Cut(NamedTuple):
    """What a strided slice does with one axis of its input."""

    place: int | None
    """In its begins and ends. None for an axis that it does not mention."""
    output: int | None
    """The axis of the result, unless it takes one element."""
    start: Size | None
    stop: Size | None
    """Both are None if it has a stride."""


def _cuts(site: Site, dims: Sequence[Size]) -> tuple[list[_Cut], int]:
    """For each axis of the input; and the rank of the result."""
    begins, ends, strides = site.sizes(1), site.sizes(2), site.sizes(3)
    has = lambda name, place: site.attrs[f"{name}_mask"].i >> place & 1
    mentioned = sum(not has("ellipsis", place) and not has("new_axis", place) for place in range(len(begins)))
    cuts: list[_Cut] = []
    outputs = itertools.count()
    for place, (begin, end, stride) in enumerate(zip(begins, ends, strides)):
        if has("ellipsis", place):
            cuts += [_Cut(None, next(outputs), 0, size) for size in dims[len(cuts) :][: len(dims) - mentioned]]
        elif has("new_axis", place):
            next(outputs)
        elif has("shrink_axis", place):
            cuts.append(_Cut(place, None, None, None))
        else:
            size = dims[len(cuts)]
            start, stop = 0 if has("begin", place) else begin, size if has("end", place) else end
            start, stop = (each + size if isinstance(each, int) and each < 0 else each for each in (start, stop))
            cuts.append(_Cut(place, next(outputs), *((start, stop) if stride == 1 else (None, None))))
    cuts += [_Cut(None, next(outputs), 0, size) for size in dims[len(cuts) :]]
    return cuts, next(outputs)


def _kept_whole(site: Site, dims: Sequence[Size]) -> tuple[list[int | None], list[int | None]]:
    """Labels for the input and the result of a strided slice."""
    cuts, rank = _cuts(site, dims)
    labels = [cut.output if (cut.start, cut.stop) == (0, size) else None for cut, size in zip(cuts, dims)]
    return labels, [axis if axis in labels else None for axis in range(rank)]


@signature("StridedSlice")
def _strided(site: Site) -> Signature:
    before, after = _kept_whole(site, site.dims())
    return Signature([before], [after])


@signature("StridedSliceGrad")
def _strided_gradient(site: Site) -> Signature:
    before, after = _kept_whole(site, site.sizes(0))
    return Signature([(), (), (), (), after], [before], shapes={0: before}, dims=[site.sizes(0)])


def _chunk(layout: Layout, start: Size | None, stop: Size | None) -> tuple[Layout, Layout] | None:
    """What lies before a chunk, and the chunk."""
    if start is None or stop is None or (parts := layout.cut(start)) is None:
        return None
    inner = parts[1].cut(stop - start)
    return (parts[0], inner[0]) if inner and inner[0].runs else None


def _replaced(tensor: tf.Tensor, place: int | Sequence[int], value: int | tf.Tensor) -> tf.Tensor:
    index = [place] if isinstance(place, int) else place
    return tf.tensor_scatter_nd_update(tensor, [index], [tf.cast(value, tensor.dtype)])


def _local_bounds(
    scope: Scope, inputs: Sequence[tf.Tensor], place: int, before: Layout, inside: Layout
) -> list[tf.Tensor]:
    start = scope.extent(before)
    return [_replaced(inputs[1], place, start), _replaced(inputs[2], place, start + scope.extent(inside))]


@rule("StridedSlice")
def _strided_rows(site: Site) -> Choice | None:
    rows = site.rows()
    if rows is None:
        return None
    cuts, rank = _cuts(site, site.dims())
    place, axis, start, stop = cuts[rows.axis]
    found = _chunk(rows.layout, start, stop)
    if found is None or place is None or axis is None or found[1] == rows.layout:
        return None

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return scope.op(site.node, [inputs[0], *_local_bounds(scope, inputs, place, *found), inputs[3]])

    return Choice([rows, *[REPLICATED] * 3], [Rows(axis, found[1])], emit, [[None] * rank])


def _surrounded(layout: Layout, start: Size | None, total: Size) -> tuple[Layout, Layout] | None:
    """For rows that are put at `start` of a longer axis: what lies before them, and the whole axis."""
    if start is None or len(layout.runs) != 1:
        return None
    (run,) = layout.runs
    before, whole = (quotient(size, run.base.total * run.block) for size in (start, total))
    if not (isinstance(before, int) and isinstance(whole, int) and before >= 0):
        return None
    return Layout.of(run.base, before, run.block), Layout.of(run.base, whole, run.block)


@rule("StridedSliceGrad")
def _strided_rows_gradient(site: Site) -> Choice | None:
    rows, dims = site.rows(4), site.sizes(0)
    if rows is None:
        return None
    for axis, (place, output, start, _) in enumerate(_cuts(site, dims)[0]):
        found = _surrounded(rows.layout, start, dims[axis]) if output == rows.axis else None
        if found and place is not None and found[1] != rows.layout:
            before, whole = found[0], Rows(axis, found[1])

            def emit(scope: Scope, inputs: Sequence[tf.Tensor], cut: int = place) -> Sequence[tf.Tensor]:
                bounds = _local_bounds(scope, inputs, cut, before, rows.layout)  # noqa: B023
                return scope.op(site.node, [scope.local_shape(dims, whole, inputs[0].dtype), *bounds, *inputs[3:]])  # noqa: B023

            return Choice([*[REPLICATED] * 4, rows], [whole], emit, [dims])
    return None


def _slice_lengths(site: Site) -> list[Size | None]:
    spans = zip(site.dims(), site.sizes(1), site.shape(2))
    return [size - begin if length == -1 else length for size, begin, length in spans]


@signature("Slice")
def _slice(site: Site) -> Signature:
    lengths = _slice_lengths(site)
    axes = [axis if length == size else None for axis, (length, size) in enumerate(zip(lengths, site.dims()))]
    return Signature([axes], [axes], shapes={2: axes}, dims=[lengths])


@rule("Slice")
def _slice_rows(site: Site) -> Choice | None:
    rows = site.rows()
    if rows is None:
        return None
    start, lengths = site.sizes(1)[rows.axis], _slice_lengths(site)
    length = lengths[rows.axis]
    found = None if length is None else _chunk(rows.layout, start, start + length)
    if found is None:
        return None
    before, inside = (Rows(rows.axis, layout) for layout in found)

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.slice(inputs[0], scope.local_shape(site.sizes(1), before), scope.local_shape(site.sizes(2), inside))]

    return Choice([rows, REPLICATED, REPLICATED], [inside], emit, [lengths])


def _split_operands(site: Site) -> tuple[int, int]:
    """The input that is split, and the axis."""
    index, of_axis = (1, 0) if site.node.op == "Split" else (0, 2)
    return index, site.ints(of_axis)[0] % site.rank(index)


@signature("Split SplitV")
def _split(site: Site) -> Signature:
    index, axis = _split_operands(site)
    axes = site.axes(index, without=[axis])
    return Signature([*[()] * index, axes], [axes] * len(site.node.outputs))


@rule("Split SplitV")
def _split_rows(site: Site) -> Choice | None:
    index, axis = _split_operands(site)
    rows, count, total = site.rows(index), len(site.node.outputs), site.dims(index)[axis]
    if rows is None or rows.axis != axis:
        return None
    given = site.sizes(1) if site.node.op == "SplitV" else [quotient(total, count)] * count
    rest, pieces = rows.layout, []
    for length in given:
        if length == -1:
            length = total - sum((each for each in given if each is not None and each != -1), 0)
        parts = None if length is None else rest.cut(length)
        if parts is None or not parts[0].runs:
            return None
        pieces.append(parts[0])
        rest = parts[1]
    inputs: list[Placement] = [rows if at == index else REPLICATED for at in range(len(site.inputs))]
    emit = lambda scope, given: tf.split(given[index], tf.stack([scope.extent(each) for each in pieces]), axis, count)
    return Choice(inputs, [Rows(axis, each) for each in pieces], emit, [site.dims(index)] * count)


@signature("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(site: Site) -> Signature:
    added = [before + after for before, after in zip(site.sizes(1)[::2], site.sizes(1)[1::2])]
    axes = [axis if more == 0 else None for axis, more in enumerate(added)]
    sign = -1 if site.node.op == "MirrorPadGrad" else 1
    dims = [size + sign * more for size, more in zip(site.dims(), added)]
    return Signature([axes], [axes], dims=[dims], needs_rows=site.node.op.startswith("Mirror"))


@rule("Pad")
def _pad_rows(site: Site) -> Choice | None:
    rows, dims = site.rows(), _pad(site).dims[0]
    if rows is None or dims is None or dims[rows.axis] == rows.layout.total:
        return None
    found = _surrounded(rows.layout, site.sizes(1)[2 * rows.axis], dims[rows.axis] or 0)
    if found is None:
        return None

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        before, whole = map(scope.extent, found)
        paddings = _replaced(inputs[1], (rows.axis, 0), before)
        return [tf.pad(inputs[0], _replaced(paddings, (rows.axis, 1), whole - before - scope.extent(rows.layout)))]

    return Choice([rows, REPLICATED], [Rows(rows.axis, found[1])], emit, [dims])
