"""Groups a step's compilable ops into stretches, each of which can run as one call."""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Mapping

import tensorflow as tf

from autodist_ray.engine.builtin.graph.order import needs

# A call of XLA costs as much as several small ops.
_FEWEST_OPS = 6


def stretches(staged: Mapping[tf.Operation, int], inside: Collection[tf.Operation]) -> list[list[tf.Operation]]:
    """An op's level counts how often the way to it enters or leaves XLA. No way leaves a level and comes back."""
    levels: dict[tf.Operation, int] = {}
    found = defaultdict(list)
    for op, stage in staged.items():
        level = max((levels[each] for each in needs(op) if staged[each] == stage), default=0)
        levels[op] = level + (level % 2 != (op in inside))
        if op in inside:
            found[stage, levels[op]].append(op)
    return [ops for ops in found.values() if sum(map(_does_arithmetic, ops)) >= _FEWEST_OPS]


def _does_arithmetic(op: tf.Operation) -> bool:
    return op.outputs[0].dtype.is_floating and op.type not in ("Identity", "Reshape")
