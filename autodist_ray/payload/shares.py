"""A host's shares of the batches of one chunk of steps. `runtime/data/shares.py` makes tensors of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import numpy as np
import ray

from autodist_ray.data.batch import Sharding
from autodist_ray.payload.batches import SentBatch


class Deal(NamedTuple):
    """How one step's batch reaches the replicas. All hosts are told the same."""

    sharding: Sharding | None
    """None if each replica's part has its own."""
    taker: int | None = None
    """The one rank that loads the whole batch. If the sharding has a split, it then deals the rows to the others."""
    rows: Sequence[int] | None = None
    """By rank, where the sharding does not tell."""


class Stack(NamedTuple):
    """A replica's rows of some batches that follow each other and have one shape. Each column has an entry a batch."""

    like: SentBatch
    """Only its `with_columns` counts."""
    columns: Sequence[np.ndarray]


@dataclass
class Shares:
    deals: Sequence[Deal]
    wholes: dict[int, SentBatch] = field(default_factory=dict)
    """By step: the batches that are only described, and those that a replica of this host takes."""
    stacks: dict[int, dict[int, Stack]] = field(default_factory=dict)
    """By rank, and then by their first step."""
    parts: dict[int, dict[int, tuple[SentBatch, Sharding]]] = field(default_factory=dict)
    """By rank and step: any others."""
    nbytes: int = 0


class Stored(NamedTuple):
    """`Shares` in the object store, which the host may have been told to expect."""

    ref: ray.ObjectRef
    nbytes: int = 0
