"""How each op can run on slices or on partial sums. Importing this registers every rule. Start at `registry.py`."""

from autodist_ray.compiler.rules import (
    batched,
    control,
    creation,
    elementwise,
    entries,
    indexing,
    lists,
    normalization,
    products,
    reductions,
    shaping,
    slicing,
    state,
)

__all__ = [
    "batched",
    "control",
    "creation",
    "elementwise",
    "entries",
    "indexing",
    "lists",
    "normalization",
    "products",
    "reductions",
    "shaping",
    "slicing",
    "state",
]
