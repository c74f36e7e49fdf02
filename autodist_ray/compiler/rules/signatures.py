"""What follows from an op's signature: the shapes of its outputs, and how it runs when one axis is split."""

from __future__ import annotations

import functools
from typing import Hashable, Sequence

import tensorflow as tf

from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, Layout, Partial, Placement, Rows
from autodist_ray.compiler.partition.sizes import Size, is_not_one
from autodist_ray.compiler.partition.values import broadcast
from autodist_ray.compiler.rules.idle import skipped_without_rows
from autodist_ray.compiler.rules.registry import Choice, Signature, Site, SomeDims


def lengths(site: Site, signature: Signature) -> dict[Hashable, Size | None]:
    """By label."""
    found: dict[Hashable, Size | None] = {}
    for labels, facts in zip(signature.inputs, site.inputs):
        for label, size in zip(labels, facts.dims or ()):
            if label not in found:
                found[label] = size
            elif signature.broadcasts and (earlier := found[label]) is not None:
                found[label] = broadcast(earlier, size)
    for index, labels in signature.shapes.items():
        found.update((label, size) for label, size in zip(labels, site.shape(index)) if size not in (None, -1))
    return {**found, None: None}


def output_dims(site: Site, signature: Signature) -> list[SomeDims]:
    by_label = lengths(site, signature)
    found: list[SomeDims] = []
    for index, labels in enumerate(signature.outputs):
        given = signature.dims[index] if signature.dims else None
        found.append([by_label.get(label) if size is None else size for label, size in zip(labels, given or _ANY)])
    return found


def along(site: Site, signature: Signature, label: Hashable | None, layout: Layout) -> Choice | None:
    """The op with the axes of one label split. None if it cannot run so."""
    if label is None or any(list(labels).count(label) > 1 for labels in (*signature.inputs, *signature.outputs)):
        return None
    # A mask may select one row, which would then be paired with every row of the other input.
    may_be_broadcast = signature.broadcasts and not is_not_one(layout.total)
    if may_be_broadcast and not _sizes_along(site, signature, label) <= {1, layout.total}:
        return None
    inputs: list[Placement] = [REPLICATED] * len(site.inputs)
    for index, labels in enumerate(signature.inputs):
        if label in labels and not (signature.broadcasts and site.dims(index)[labels.index(label)] == 1):
            inputs[index] = Rows(labels.index(label), layout)
    outputs: list[Placement] = []
    for labels in signature.outputs:
        if label in labels:
            outputs.append(Rows(labels.index(label), layout))
        elif signature.reduction:
            outputs.append(Partial(signature.reduction))
        else:
            return None
    shapes = {at: Rows(labels.index(label), layout) for at, labels in signature.shapes.items() if label in labels}
    emit = functools.partial(_with_local_shapes, site, shapes) if shapes else None
    choice = Choice(inputs, outputs, emit, output_dims(site, signature), can_repeat=not signature.is_costly)
    return skipped_without_rows(site, choice, layout) if signature.needs_rows else choice


def _sizes_along(site: Site, signature: Signature, label: Hashable) -> set[Size]:
    labelled = [(labels, site.dims(index)) for index, labels in enumerate(signature.inputs) if label in labels]
    labelled += [(labels, tuple(site.sizes(index))) for index, labels in signature.shapes.items() if label in labels]
    return {sizes[labels.index(label)] for labels, sizes in labelled}


def along_input(site: Site, signature: Signature, index: int) -> Choice | None:
    """The op split as one of its inputs is."""
    rows = site.rows(index)
    if rows is None or index >= len(signature.inputs) or len(signature.inputs[index]) <= rows.axis:
        return None
    return along(site, signature, signature.inputs[index][rows.axis], rows.layout)


def along_batch(site: Site, signature: Signature, labels: Sequence[Hashable | None]) -> Choice | None:
    """The op split along the first of these labels that is as long as the batch."""
    by_label = lengths(site, signature)
    for label in labels:
        base = next((base for base in site.context.bases if base.total == by_label.get(label)), None)
        if base:
            return along(site, signature, label, Layout.of(base))
    return None


def _with_local_shapes(
    site: Site, shapes: dict[int, Rows], scope: Scope, inputs: Sequence[tf.Tensor]
) -> Sequence[tf.Tensor]:
    given = list(inputs)
    for index, rows in shapes.items():
        given[index] = scope.local_shape(site.sizes(index), rows, site.node.inputs[index].dtype)
    return scope.op(site.node, given)


_ANY = [None] * 256
