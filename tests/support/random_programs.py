"""Seeded random programs, forward and backward, on replicas against the program alone.

A program chains the smooth blocks of this file with those of `rude_ops.py`, and takes two steps, so that its variables
and its random streams count too. `python -m tests.support.random_programs 5000` runs the first 5,000.
With `--move weights` or `--move rows` its variables are sharded, and it also passes through a kernel that it trains.
"""

import argparse
import functools
import gc
import itertools
import multiprocessing
import os
import random
import sys

import numpy as np
import tensorflow as tf

from autodist_ray.common import tracebacks
from tests.support import lowered, rude_ops, sharding


def _axis(t, r):
    return r.randrange(t.shape.rank)


def _fold(t, r):
    at, shape = _axis(t, r), tf.shape(t)
    return tf.reshape(t, tf.concat([shape[:at], [-1], shape[at + 2 :]], 0))


def _unfold(t, r):
    """Two copies along an axis, of which that axis is then split in two."""
    at = _axis(t, r)
    both, shape = tf.concat([t, tf.cos(t)], at), tf.unstack(tf.shape(t))
    return tf.reshape(both, [*shape[:at], *r.choice([(2, shape[at]), (shape[at], 2)]), *shape[at + 1 :]])


def _along(t, r, span):
    return t[(slice(None),) * _axis(t, r) + (span,)]


def _half(t, r):
    at = _axis(t, r)
    both, length = tf.concat([t, t * t], at), tf.shape(t)[at]
    return r.choice([tf.split(both, 2, at)[1], both[(slice(None),) * at + (slice(length, None),)]])


def _pad(t, r):
    at = _axis(t, r)
    before = r.choice([1, tf.shape(t)[at]])
    return tf.pad(t, [[before, 0] if axis == at else [0, 0] for axis in range(t.shape.rank)])


def _contract(t, r):
    at = _axis(t, r)
    flat = tf.reshape(tf.experimental.numpy.moveaxis(t, at, 0), [tf.shape(t)[at], -1])
    return tf.matmul(flat, tf.cos(flat), **{r.choice(["transpose_a", "transpose_b"]): True}) / 8


def _select(t, r):
    at = _axis(t, r)
    keeps = tf.range(tf.shape(t)[at]) % 3 != 1
    hit = tf.reduce_sum(t, [axis for axis in range(t.shape.rank) if axis != at]) > -1e9
    return tf.boolean_mask(t, keeps & hit, at)


def _loop(t, r):
    inside = r.choice(SAME_SHAPE)
    seed = r.random()
    step = lambda y: [tf.ensure_shape(tf.sin(inside(y, random.Random(seed))), t.shape)]
    return tf.while_loop(lambda *_: True, step, [t], maximum_iterations=2)[0]


def _branch(t, r):
    seeded = [(f, r.random()) for f in r.sample(SAME_SHAPE, 2)]
    sides = [lambda f=f, seed=seed: f(t, random.Random(seed)) for f, seed in seeded]
    return tf.ensure_shape(tf.cond(tf.size(t) % 3 == 0, *sides), t.shape)


def _count(t, axis):
    return tf.cast(tf.shape(t)[axis], tf.float32)


SAME_SHAPE = [
    lambda t, r: tf.tanh(t),
    lambda t, r: t * 0.7 + 0.1,
    lambda t, r: t - r.choice([tf.reduce_mean, tf.reduce_logsumexp])(t, _axis(t, r), keepdims=True),
    lambda t, r: t / (1 + tf.reduce_sum(t * t)) * _count(t, _axis(t, r)),
    lambda t, r: tf.nn.softmax(t, _axis(t, r)),
    lambda t, r: tf.cumsum(t, _axis(t, r)) / 3,
    lambda t, r: tf.reverse(t, [_axis(t, r)]) + t,
    lambda t, r: t * tf.random.stateless_uniform(tf.shape(t), [r.randrange(9), 1]),
    lambda t, r: t + tf.fill(tf.shape(t), 0.3) * tf.ones_like(t),
    lambda t, r: t + tf.broadcast_to(tf.reduce_mean(t, _axis(t, r), keepdims=True), tf.shape(t)),
    lambda t, r: t + tf.reshape(tf.cast(tf.range(tf.size(t)), tf.float32), tf.shape(t)) / 50,
    lambda t, r: tf.reshape(tf.sin(tf.reshape(t, [-1])), tf.shape(t)),
]
OTHERS = [
    lambda t, r: tf.transpose(t, r.sample(range(t.shape.rank), t.shape.rank)),
    lambda t, r: r.choice([tf.reduce_sum, tf.reduce_mean])(
        t, _axis(t, r), keepdims=t.shape.rank == 1 or r.random() < 0.3
    ),
    lambda t, r: tf.expand_dims(t, _axis(t, r)),
    lambda t, r: tf.stack([t, tf.sin(t)], _axis(t, r)),
    lambda t, r: tf.concat([t, r.choice([tf.sin(t), tf.fill(tf.shape(t), 0.5)])], _axis(t, r)),
    lambda t, r: tf.tile(t, [r.choice([1, 1, 2]) for _ in range(t.shape.rank)]),
    lambda t, r: _along(t, r, r.choice([slice(1), slice(-1, None), slice(None, None, 2), slice(0, None)])),
    lambda t, r: tf.gather(t, [0, 0], axis=_axis(t, r)),
    _fold,
    _unfold,
    _half,
    _pad,
    _contract,
    _select,
    _loop,
    _branch,
]


def _through(kernel, t, r):
    """Each number becomes a vector, which meets the kernel in one of several ways."""
    # With frequencies above 1, a few of these in a row turn a kernel's last bit into 1% of a gradient, alone too.
    wide = tf.sin(t[..., None] * tf.range(1.0, 9) / 8)
    ids = tf.reshape(tf.range(tf.size(t)) * 5 % 8, tf.shape(t))
    ways = [
        lambda: wide @ kernel,
        lambda: tf.matmul(wide, kernel, transpose_b=True),
        lambda: tf.einsum("...a,ba->...b", wide, tf.transpose(kernel) * 2 + kernel),
        lambda: tf.einsum("ab,...a->...b", kernel, wide) + tf.reduce_sum(kernel * kernel) / 64,
        lambda: tf.tensordot(wide, tf.reshape(kernel, [8, 2, 4]), 1)[..., 0],
        lambda: (tf.gather(kernel, ids) * wide) @ kernel,
        lambda: wide * kernel[3],
    ]
    return tf.reduce_mean(r.choice(ways)(), -1)


def _training(function, kernel):
    """The last result of the function is the kernel's gradient."""

    def train(x):
        *results, gradient = function(x)
        kernel.assign_sub(0.01 * gradient)
        return results

    return train


def _lengths(r):
    """Each replica's rows. In a short last batch, some have none."""
    size = r.choice([2, 3, 3, 3, 3, 7])
    if r.random() < 0.4:
        total = r.randint(1, size + 1)
        return [total // size + (rank < total % size) for rank in range(size)]
    lengths = [r.choice([0, 1, 1, 2, 3]) for _ in range(size)]
    lengths[r.randrange(size)] += 1
    return lengths


def _values(kind, shape, draws):
    values = draws.randn(*shape).astype("float32")
    if kind in ("equal", "zero"):
        return np.full_like(values, draws.choice([1.0, 0.7, -3.0]) * (kind == "equal"))
    if kind != "random":
        values.flat[draws.randint(values.size)] = {"infinite": np.inf, "NaN": np.nan}[kind]
    return values


def _program(seed, move):
    """What it is, and its trace with the results of two steps alone. Raises if TensorFlow itself refuses it."""
    choices = random.Random(seed)
    lengths, draws = _lengths(choices), np.random.RandomState(choices.randrange(2**32))
    shape = [sum(lengths), *(choices.choice([1, 2, 3, 4, sum(lengths)]) for _ in range(choices.randint(1, 2)))]
    kind = choices.choice(["random", "random", "random", "equal", "equal", "zero", "infinite", "NaN"])
    weight = tf.Variable(_values("equal" if kind == "equal" else "random", shape[-1:], draws))
    bank, names = tf.Variable(draws.randn(64).astype("float32"), trainable=False), []
    kernel = tf.Variable(np.random.RandomState(0).randn(8, 8).astype("float32"))

    def program(x):
        own, made, state = random.Random(seed), [x * weight], rude_ops.State(weight, bank, [])
        del names[:]
        for _ in range(own.randint(2, 4)):
            given, is_rude = own.choice(made[-2:]), own.random() < 0.5
            block = own.choice(rude_ops.BLOCKS if is_rude else SAME_SHAPE + OTHERS * (given.shape.rank < 4))
            result = block(given, own, state) if is_rude else block(given, own)
            names.append(block.__name__)
            made += [result] if result.shape.rank else []
            made += [_through(kernel, made[-1], own)] if move and own.random() < 0.4 else []
        return [*made[-2:], *state.shown, *([_through(kernel, made[-1], own)] if move else [])]

    open_axes, arrays = choices.choice([(), (0,), (0,), (0, 1)]), [_values(kind, shape, draws)]
    # AutoGraph would find nothing to convert, and take a quarter of the time.
    function = lowered.with_gradients(program, weight, *([kernel] if move else []))
    function = tf.autograph.experimental.do_not_convert(_training(function, kernel) if move else function)
    options = {"steps": 2, "moves_rows": move and move == "rows"}
    compiled = lowered.Compiled(function, arrays, lengths, open_axes, choices.random() > 0.05, **options)
    return f"{kind} {shape} as {lengths}, open {open_axes}, {' '.join(names)}", compiled, compiled.alone()


def failure(seed, move=None):
    """What went wrong with one program, if anything. A rule that raises costs only time, but is a fault too."""
    for attempt in itertools.count():
        try:
            about, compiled, expected = _program(f"{seed}/{attempt}", move)
            break
        except Exception as error:
            if lowered.is_ours(error) or attempt > 20:
                return f"program {seed}: {type(error).__name__}: {error}"
    try:
        with sharding.noting_ops():
            lowered.assert_equal_outputs(compiled.on_replicas(), expected, 1e-4)
        assert not compiled.propagation.failures, compiled.propagation.failures.values()
    except Exception as error:
        return f"program {seed}, {about}: {' '.join(tracebacks.message(error).split())}"
    return None


if __name__ == "__main__":
    import tests.conftest  # noqa: F401

    parser = argparse.ArgumentParser()
    parser.add_argument("range", type=int, nargs="+")
    parser.add_argument("--move", choices=["weights", "rows"])
    options = parser.parse_args()
    seeds, failed, failure_of = range(*options.range), 0, functools.partial(failure, move=options.move)
    # TensorFlow never frees all that a trace has made, and slows down. So each process takes only some programs, and
    # is forked from one that has imported the libraries.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tensorflow", "keras"])
    with processes.Pool(len(os.sched_getaffinity(0)), gc.disable, maxtasksperchild=1) as pool:
        for number, text in enumerate(pool.imap(failure_of, seeds, chunksize=50), 1):
            if not number % 250:
                print(f"{number} programs so far.", flush=True)
            if not text:
                continue
            failed += 1
            print(text[:500], flush=True)
    print(f"{failed} of {len(seeds)} random programs differ.")
    sys.exit(bool(failed))
