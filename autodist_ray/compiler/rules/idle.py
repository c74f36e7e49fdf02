"""Keeps a replica that has no rows away from kernels that need some.

A short last batch, a shard that has run out or a mask can leave a replica with none. cuDNN then refuses the call, and
oneDNN aborts the process or gives the wrong shape. Such a replica skips the op: its slices of the results are empty,
and its terms of a sum are zeros.
"""

from __future__ import annotations

import functools
from typing import Sequence

import tensorflow as tf

from autodist_ray.compiler.ir import Tensor
from autodist_ray.compiler.partition.exchanges import Request
from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import SUMMED, Layout, Placement, Reduction, Rows
from autodist_ray.compiler.partition.sizes import Size
from autodist_ray.compiler.rules.registry import Choice, Site, SomeDims

Dims = Sequence["Size | None"]
# A size travels with its replica's rank in the upper half, so that the minimum is that of the first replica with rows.
_RANK_STEP = 1 << 32


def skipped_without_rows(site: Site, choice: Choice, layout: Layout) -> Choice:
    """Where only the kernel knows a size of its result, the idle replicas learn it in one small collective."""
    if site.context.has_rows_everywhere(layout):
        return choice
    hints = [*choice.dims, *[None] * len(choice.outputs)]
    shapes = list(map(_local_dims, site.node.outputs, choice.outputs, hints))
    asks = any(None in dims for dims in shapes)
    return choice._replace(emit=functools.partial(_emit, site, choice, layout, shapes), exchanges=asks)


def _local_dims(tensor: Tensor, placement: Placement, hints: SomeDims) -> Dims:
    """On an idle replica. What has no known rank is a kernel's scratch space, which no other replica reads."""
    if tensor.shape is None:
        dims = list([0] if hints is None else hints)
    else:
        dims = [size if size is not None or not hints else hints[axis] for axis, size in enumerate(tensor.shape)]
    if isinstance(placement, Rows):
        dims[placement.axis] = 0
    return dims


def _emit(
    site: Site, choice: Choice, layout: Layout, shapes: Sequence[Dims], scope: Scope, inputs: Sequence[tf.Tensor]
) -> Sequence[tf.Tensor]:
    def run() -> list[tf.Tensor]:
        inner = scope.inner()
        return list(choice.emit(inner, inputs) if choice.emit else inner.op(site.node, inputs))

    def skip() -> list[tf.Tensor]:
        inner, zeros = scope.inner(), []
        for tensor, dims in zip(site.node.outputs, shapes):
            own = tf.zeros(inner.shape([0 if size is None else size for size in dims]), tensor.dtype)
            zeros.append(inner.widened(own) if SUMMED in choice.outputs else own)
        return zeros

    # If no replica has rows, the script alone would hand the kernel none too.
    own, total = scope.extent(layout), scope.size(layout.total)
    if isinstance(own, int) and isinstance(total, int):
        runs = own > 0 or total == 0
        outputs = run() if runs else skip()
    else:
        runs = tf.greater(own, 0) | tf.equal(total, 0)
        outputs = tf.cond(runs, lambda: {"outputs": run()}, lambda: {"outputs": skip()})["outputs"]
    return _with_open_sizes(site, scope, runs, outputs, shapes)


def _with_open_sizes(
    site: Site, scope: Scope, runs: bool | tf.Tensor, outputs: Sequence[tf.Tensor], shapes: Sequence[Dims]
) -> list[tf.Tensor]:
    results = list(outputs)
    places = [place for place, dims in enumerate(shapes) if None in dims]
    if not places:
        return results
    rank = tf.cast(tf.where(runs, scope.exchanges.rank, scope.exchanges.size), tf.int64)
    requests = []
    for place in places:
        sizes = tf.shape(outputs[place], tf.int64) + rank * _RANK_STEP
        requests.append(Request(site.node, sizes, Reduction.MIN, tf.TensorShape([len(shapes[place])])))
    for place, firsts in zip(places, scope.exchanges.exchange(requests)):
        own = outputs[place]
        shape = tf.where([size is None for size in shapes[place]], firsts % _RANK_STEP, tf.shape(own, tf.int64))
        zeros = functools.partial(tf.zeros, shape, own.dtype)
        results[place] = tf.cond(tf.convert_to_tensor(runs), functools.partial(tf.identity, own), zeros)
    return results
