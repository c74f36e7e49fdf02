"""Variables, and the optimizer calls that change them.

A variable is written only with replicated values, so its copies cannot drift apart. There are two exceptions, which
the caller names: a sum that is only added to, and state that belongs to rows.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from autodist_ray.compat import keras_internals
from autodist_ray.compiler import ir
from autodist_ray.compiler.partition.lower import Scope
from autodist_ray.compiler.partition.placements import REPLICATED, SLICED, SUMMED, Placement, Rows
from autodist_ray.compiler.rules.registry import Choice, Site, rule


@rule("ReadVariableOp")
def _read(site: Site) -> Choice:
    placement = site.context.placement_of(site.node.inputs[0])
    if not isinstance(placement, Rows):
        return Choice([REPLICATED], [placement], can_repeat=False)
    emit = lambda scope, inputs: [scope.op(site.node, inputs)[0][: scope.extent(placement.layout)]]
    return Choice([REPLICATED], [placement], emit, can_repeat=False)


@rule("AssignVariableOp AssignAddVariableOp AssignSubVariableOp")
def _write(site: Site) -> Choice:
    placement = site.context.placement_of(site.node.inputs[0])

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        is_idle = isinstance(placement, Rows) and tf.get_static_value(scope.extent(placement.layout)) == 0
        return [] if is_idle else scope.op(site.node, inputs)

    return Choice([REPLICATED, placement], [], emit if isinstance(placement, Rows) else None)


@rule(ir.APPLY)
def _apply(site: Site) -> Choice:
    """Gradients leave as terms of a sum, which the strategy adds up. Slices of a sparse one are such terms already."""
    call = site.context.step.calls[site.node.number]
    wanted: list[Placement] = []
    summed_first: list[int] = []
    for width in call.widths:
        if width == 1:
            wanted.append(SLICED if site.inputs[len(wanted)].placement == SLICED else SUMMED)
        elif width == 2:
            rows = site.rows(len(wanted))
            if rows and rows.axis == 0:
                wanted += [rows, rows]
            elif keras_internals.sees_only_sums(call.optimizer):
                wanted += [SUMMED, REPLICATED]
            else:
                # Such as an embedding of positions. The optimizer would square each replica's term by itself.
                summed_first.append(len(wanted))
                wanted += [REPLICATED, REPLICATED]

    def emit(scope: Scope, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Rank 0 hands those slices in for all."""
        zeroed = summed_first if scope.exchanges.rank else []
        return scope.op(site.node, [tf.zeros_like(x) if at in zeroed else x for at, x in enumerate(inputs)])

    return Choice(wanted, [], emit if summed_first else None)
