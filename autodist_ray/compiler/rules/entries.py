"""Ops that make or take lists of entries, each with the number of its row: crosses, split text, ragged tensors."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.compiler.partition.exchanges import Collect, Request, Span
from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import (
    REPLICATED,
    Base,
    Facts,
    Layout,
    OwnRows,
    Placement,
    Reduction,
    Rows,
)
from autodist_ray.compiler.partition.sizes import Origin, Size, Symbol, of_symbol, product
from autodist_ray.compiler.rules.indexing import offset, own_indices
from autodist_ray.compiler.rules.registry import Choice, Site, rule


def _sparse(rows: Rows, entries: Layout, width: Size | None) -> list[Facts]:
    """Of the indices, values and shape of a sparse matrix."""
    return [
        Facts(Rows(0, entries), (entries.total, 2), own_rows=OwnRows(rows.layout, True)),
        Facts(Rows(0, entries), (entries.total,)),
        Facts(REPLICATED, (2,), np.array([rows.layout.total, width], object)),
    ]


@rule("SparseCross SparseCrossV2 SparseCrossHashed")
def _cross(site: Site) -> Choice | None:
    """Of dense columns, each row gives the same number of entries."""
    count, rows = len(site.attrs["dense_types"].list.type), site.rows()
    if site.attrs["N"].i or rows is None or rows.axis or not rows.layout.is_contiguous:
        return None
    (run,), width = rows.layout.runs, product(site.dims(index)[1] for index in range(count))

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        places, values, _ = scope.op(site.node, inputs)
        shape = scope.shape([rows.layout.total, width], tf.int64)
        return [places + offset(scope, rows.layout, places, in_first_column=True), values, shape]

    placed: list[Placement] = [rows if index < count else REPLICATED for index in range(len(site.inputs))]
    facts = _sparse(rows, Layout.of(run.base, 1, run.block * width), width)
    return Choice(placed, [each.placement for each in facts], emit, can_repeat=False, facts=facts)


@rule("SparseToDense")
def _to_dense(site: Site) -> Choice | None:
    own, dims = own_indices(site, 0, True), site.sizes(1)
    if own is None or site.rank() != 2 or site.rank(2) != 1 or dims[0] != own[1].total:
        return None
    output = Rows(0, own[1])

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        places = inputs[0] - offset(scope, own[1], inputs[0], in_first_column=True)
        return scope.op(site.node, [places, scope.local_shape(dims, output, inputs[1].dtype), *inputs[2:]])

    return Choice([own[0], REPLICATED, own[0], REPLICATED], [output], emit, [dims])


@rule("StringSplit StringSplitV2")
def _split_text(site: Site) -> Choice | None:
    rows, symbol = site.rows(), Symbol(Origin.ROWS, site.node.outputs[0].number)
    if rows is None or not rows.layout.is_contiguous:
        return None

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        places, words, shape = scope.op(site.node, inputs)
        count = tf.shape(words)[0]
        counted, width = scope.exchanges.exchange(
            [
                Request(site.node, count, Collect.SPAN, tf.TensorShape([2])),
                Request(site.node, shape[1], Reduction.MAX, tf.TensorShape([])),
            ]
        )
        scope.spans[symbol] = Span(counted[0], count, counted[1])
        whole = tf.stack([tf.cast(scope.size(rows.layout.total), tf.int64), width])
        return [places + offset(scope, rows.layout, places, in_first_column=True), words, whole]

    facts = _sparse(rows, Layout.of(Base(symbol, of_symbol(symbol), are_examples=False)), None)
    placements = [each.placement for each in facts]
    return Choice([rows, REPLICATED], placements, emit, can_repeat=False, exchanges=True, facts=facts)


@rule("RaggedTensorToTensor")
def _pad_entries(site: Site) -> Choice | None:
    """With no width given, all replicas pad to the longest row of any."""
    if list(site.attrs["row_partition_types"].list.s) != [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"] or site.rank(1) != 1:
        return None
    own, (height, width) = own_indices(site, 4, False), site.shape(0) if site.rank(0) else (-1, -1)
    if own is None or width is None or site.sizes(3) != [own[1].total] or height not in (-1, own[1].total):
        return None

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        shape, values, default, count, numbers = inputs
        numbers, length = numbers - offset(scope, own[1], numbers, False), scope.extent(own[1])
        if width == -1:
            longest = tf.reduce_max(tf.math.bincount(tf.cast(numbers, tf.int32), minlength=1))
            (wanted,) = scope.exchanges.exchange([Request(site.node, longest, Reduction.MAX, tf.TensorShape([]))])
        else:
            wanted = scope.size(width)
        local = tf.cast(tf.stack([length, wanted]), shape.dtype)
        return scope.op(site.node, [local, values, default, tf.cast(length, count.dtype), numbers])

    placed: list[Placement] = [REPLICATED, own[0], REPLICATED, REPLICATED, own[0]]
    dims = [[None, None if width == -1 else width]]
    return Choice(placed, [Rows(0, own[1])], emit, dims, can_repeat=False, exchanges=width == -1)
