"""Seeded random programs, forward and backward, on replicas against the program alone.

`python -m tests.support.random_programs 1000` runs the first thousand.
"""

import random
import sys

import numpy as np
import tensorflow as tf

from tests.support import lowered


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


def failure(seed):
    """What went wrong with one program, if anything."""
    choices = random.Random(seed)
    lengths = [choices.choice([0, 1, 1, 2, 3]) for _ in range(choices.choice([2, 3]))]
    lengths[choices.randrange(len(lengths))] += 1
    shape = [sum(lengths), *(choices.choice([1, 2, 3, 4, sum(lengths)]) for _ in range(choices.randint(1, 2)))]
    draws = np.random.RandomState(seed)
    weight = tf.Variable(draws.randn(shape[-1]).astype("float32"))

    def program(x):
        own, made = random.Random(seed), [x * weight]
        for _ in range(own.randint(2, 6)):
            given = own.choice(made[-2:])
            result = own.choice(SAME_SHAPE + OTHERS * (given.shape.rank < 4))(given, own)
            made += [result] if result.shape.rank else []
        return made[-2:]

    open_axes = choices.choice([(), (0,), (0,), (0, 1)])
    try:
        function, arrays = lowered.with_gradients(program, weight), [draws.randn(*shape).astype("float32")]
        lowered.assert_as_alone(lowered.Compiled(function, arrays, lengths, open_axes, uses_rules=seed % 10 > 0), 1e-4)
    except Exception as error:
        return f"program {seed}, {shape} as {lengths}, open {open_axes}: {type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    import tests.conftest  # noqa: F401

    *first, count = map(int, sys.argv[1:])
    failed = 0
    for text in filter(None, map(failure, range(*first, count))):
        failed += 1
        print(text[:400], flush=True)
    print(f"{failed} of {len(range(*first, count))} random programs differ.")
    sys.exit(bool(failed))
