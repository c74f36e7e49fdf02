"""Seeds the data alike on all replicas, and moves a generator to a replica's own stream."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import threading
from typing import Callable, Iterator

import numpy as np
import tensorflow as tf

from autodist_ray.compat import hooks, patches, tf_internals

# Python's, NumPy's and TensorFlow's global seeds belong to the process, so local replicas take turns.
CREATOR_LOCK = threading.RLock()
_APART = 104_729
_SEED_NAMES = ("seed_generator_state", "StateVar", "state_of_draws")


def is_seed(variable: tf.Variable) -> bool:
    """Whether it is the state of a Keras `SeedGenerator`, a `tf.random.Generator`, or a step's random ops."""
    return variable.dtype.is_integer and any(name in variable.name for name in _SEED_NAMES)


def for_rank(state: np.ndarray, rank: int) -> np.ndarray:
    """A generator's state, moved to a stream of its own. Rank 0 keeps the stream of one process."""
    moved = np.array(state)
    # Keras's state is (seed, counter), and ours a row for each op that starts with its key. TensorFlow's ends with it.
    if moved.ndim == 2:
        moved[moved.any(axis=1), 0] ^= rank * _APART % (1 << 30)  # A row of zeros is for an op that is still to come.
    else:
        moved[0 if moved.size == 2 else -1] ^= rank * _APART % (1 << 30)
    return moved


@contextlib.contextmanager
def agreed(seed: int) -> Iterator[None]:
    """Make whatever is left unseeded in `data_creator` come out the same on every replica."""
    counter = itertools.count(1)

    def op_seed(original: Callable[..., tf.Tensor], given: int | None, always: bool = False) -> object:
        seeds = original(given)
        unseeded = seeds[0] is None and (always or tf.executing_eagerly())
        return (seed % (2**31 - 1), next(counter)) if unseeded else seeds

    def dataset_seed(original: Callable[..., tf.Tensor], given: int | None) -> object:
        with hooks.handling({"op_seed": functools.partial(op_seed, always=True)}):
            return original(given)

    with CREATOR_LOCK, patches.tracing():
        before = tf_internals.global_seed()
        tf.random.set_seed(None)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            with hooks.handling({"op_seed": op_seed, "dataset_seed": dataset_seed}):
                yield
        finally:
            tf.random.set_seed(before)
