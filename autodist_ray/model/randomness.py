"""Seeds the data alike on all replicas, and gives a user's own step random draws that a checkpoint can hold."""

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
RANDOM_OPS = (
    "multinomial random_shuffle random_standard_normal random_uniform random_uniform_int truncated_normal".split()
)
_SEED_NAMES = ("seed_generator_state", "StateVar", "state_of_draws")


def is_seed(variable: tf.Variable) -> bool:
    """Whether it is the state of a Keras `SeedGenerator`, a `tf.random.Generator`, or a compiled step's draws."""
    return variable.dtype.is_integer and any(name in variable.name for name in _SEED_NAMES)


def for_rank(state: np.ndarray, rank: int) -> np.ndarray:
    """A generator's state, moved to a stream of its own. Rank 0 keeps the stream of one process."""
    moved = np.array(state)
    # Keras's state is (seed, counter), and ours a row for each op that starts with its key. TensorFlow's ends with it.
    moved[..., 0 if moved.size == 2 or moved.ndim == 2 else -1] ^= rank * 104_729 % (1 << 30)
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


class StepRandomness:
    """Runs a step's `tf.random` ops from a counter that a checkpoint can hold."""

    def __init__(self, seed: int, rank: int) -> None:
        self.state = tf.Variable([seed, rank << 40], dtype=tf.int64, trainable=False, name="step_randomness")

    def handlers(self) -> dict[str, hooks.Handler]:
        return {name: functools.partial(self._draw, name) for name in RANDOM_OPS}

    def _draw(self, op: str, original: Callable[..., tf.Tensor], *args: object, **kwargs: object) -> object:
        if tf.executing_eagerly():
            return original(*args, **kwargs)
        seed = tf.identity(self.state.assign_add([0, 1]))
        first, *rest = args
        if op == "random_shuffle":
            return tf.random.experimental.stateless_shuffle(first, seed)
        if op == "multinomial":
            return tf.random.stateless_categorical(first, rest[0], seed, kwargs.get("output_dtype") or tf.int64)
        if op == "random_uniform_int":
            return tf.random.stateless_uniform(first, seed, *rest[:2], dtype=tf.convert_to_tensor(rest[0]).dtype)
        draw = {
            "random_uniform": tf.random.stateless_uniform,
            "random_standard_normal": tf.random.stateless_normal,
            "truncated_normal": tf.random.stateless_truncated_normal,
        }[op]
        return draw(first, seed, dtype=rest[0] if rest else kwargs["dtype"])
