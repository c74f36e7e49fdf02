"""The building blocks of random programs that tutorials use and textbooks do not. Each is `block(t, r, state)`.

What jumps at a value, as a conditional or a division by zero does, takes only statistics of multiples of 1/4. Those add
up exactly in any order, so a program has one right answer.
"""

import random
from typing import NamedTuple

import tensorflow as tf


class State(NamedTuple):
    weight: tf.Variable
    bank: tf.Variable
    """A vector, longer than any batch."""
    shown: list
    """More tensors for the program to return."""


def _axis(t, r):
    return r.randrange(t.shape.rank)


def _test(t, r):
    """True for none, some or all of the elements."""
    limit = r.choice([-91.3, 0.123, 91.3])
    return r.choice([t > limit, t < limit, tf.math.is_finite(t), tf.math.is_nan(t)])


def _exact(t, r):
    steps = tf.floor(tf.clip_by_value(tf.stop_gradient(t), -8, 8) * 4 + 0.37) / 4
    return r.choice([steps, tf.cast(_test(t, r), tf.float32), tf.ones_like(t), tf.where(tf.math.is_inf(t), t, steps)])


def _by_row(t, r):
    return tf.reduce_max(_exact(t, r), list(range(1, t.shape.rank)))


def _statistic(t, r):
    reduce = r.choice([tf.reduce_sum, tf.reduce_sum, tf.reduce_mean, tf.reduce_mean, tf.reduce_max, tf.reduce_min])
    return tf.stop_gradient(reduce(r.choice([_exact, _by_row])(t, r)))


def _formula(t, r, depth=2):
    if not depth:
        count = tf.cast(tf.shape(t)[0], tf.float32)
        return _statistic(t, r) if r.random() < 0.6 else r.choice([count, tf.constant(1.0)])
    join = r.choice([tf.subtract, tf.subtract, tf.add, tf.multiply, tf.divide, tf.math.divide_no_nan])
    return join(_formula(t, r, r.randrange(depth)), _formula(t, r, r.randrange(depth)))


def _predicate(t, r):
    kind = r.choice([tf.reduce_all, tf.reduce_all, tf.reduce_any, None])
    return kind(_test(t, r)) if kind else _formula(t, r, 1) > r.choice([0.0, 0.51])


def weighted(t, r, state):
    value = _formula(t, r, 3)
    state.shown.append(tf.math.divide_no_nan(1.0, tf.clip_by_value(value, -100, 100)))
    return t * tf.clip_by_value(value, 0.5, 2)


def standardized(t, r, state):
    values = r.choice([_by_row(t, r), tf.fill(tf.shape(t)[:1], r.choice([0.1, 0.7])) + 0 * _by_row(tf.ones_like(t), r)])
    state.shown.append((values - tf.reduce_mean(values)) / (tf.math.reduce_std(values) + 1e-8))
    return t


def flagged(t, r, state):
    """As AutoGraph writes `if` and `and` for Python's booleans."""
    first = r.random() < 0.5
    other = r.choice([tf.constant(not first), _predicate(t, r)])
    flag = tf.cond(_predicate(t, r), lambda: tf.constant(first), lambda: other)
    return tf.where(flag, t, 2 * t + 1) if r.random() < 0.5 else tf.cond(flag, lambda: tf.sin(t), lambda: t - 1)


def branched(t, r, state):
    seeds = r.random(), r.random()
    value = tf.cond(_predicate(t, r), *(lambda seed=seed: _formula(t, random.Random(seed)) for seed in seeds))
    state.shown.append(tf.math.divide_no_nan(1.0, value - 1))
    return t + tf.clip_by_value(value, -1, 1)


def checked(t, r, state):
    tf.debugging.assert_equal(_test(t, r) | True, True)
    return t


def collected(t, r, state):
    """A loop that fills a `TensorArray`."""
    turns, is_dynamic, seed = r.randint(1, 3), r.random() < 0.5, r.random()
    kind = r.choice(["tensor", "tensor", "number", "constant"])
    # TensorFlow's own gradient of an array that grows is wrong, or fails.
    given = tf.stop_gradient(t) if is_dynamic else t
    element = {"tensor": lambda y: y, "number": tf.reduce_mean, "constant": lambda y: tf.constant(5)}[kind]

    def turn(number, y, total, array):
        own = random.Random(seed)
        weight = tf.reduce_mean(tf.stop_gradient(state.weight) if is_dynamic else state.weight)
        y += tf.tanh(y * weight - (tf.reduce_mean(y) if own.random() < 0.5 else 0))
        total = total * own.choice([1.0, 0.5]) + _statistic(given, own)
        return number + 1, tf.ensure_shape(y, t.shape), total, array.write(number, element(y))

    unset = 0 if is_dynamic else r.randrange(2)
    array = tf.TensorArray(element(t).dtype, 0 if is_dynamic else turns + unset, is_dynamic, clear_after_read=False)
    start = (0, given, tf.constant(0.0), array)
    _, last, total, array = tf.while_loop(lambda number, *_: number < turns, turn, start, maximum_iterations=turns)
    ways = [array.stack, lambda: array.stack()[::-1], lambda: array.read(turns + unset - 1)]
    taken = r.choice(ways + [array.concat] * 2 * (kind == "tensor"))()
    state.shown.extend([taken + 1, tf.math.divide_no_nan(1.0, total - turns)])
    return last * tf.cos(tf.reduce_mean(tf.cast(taken, tf.float32)))


def counted(t, r, state):
    """The data says how often the loop turns."""
    count = tf.reduce_sum(tf.cast(_test(t, r), tf.int32)) % 3
    step = lambda number, y: (number + 1, tf.ensure_shape(tf.sin(y) + 0.1, t.shape))
    return tf.while_loop(lambda number, _: number < count, step, (0, t), maximum_iterations=3)[1]


def remembered(t, r, state):
    """Reads and writes of one variable, in any order."""
    bank, rows = state.bank, tf.range(tf.shape(t)[0]) % (state.bank.shape[0] if r.random() < 0.3 else 1 << 30)
    rows = tf.range(tf.shape(t)[0]) if r.random() < 0.7 else rows
    reads = [lambda: tf.gather(bank, rows), lambda: bank[: tf.shape(t)[0]]]
    writes = [
        lambda: bank.assign(bank * 0.5 + 1),
        lambda: bank.assign_add(tf.fill(bank.shape, tf.clip_by_value(_statistic(t, r), -1, 1))),
        lambda: bank.scatter_update(tf.IndexedSlices(_by_row(t, r), rows)),
    ]
    before = r.choice(reads)()
    r.choice(writes)()
    state.shown.extend([r.choice([tf.cumsum, tf.sin])(before), r.choice(reads)()])
    return t + tf.reshape(tf.tanh(before), [-1, *[1] * (t.shape.rank - 1)])


def masked(t, r, state):
    """Of none, one or several rows."""
    places, count = tf.range(tf.shape(t)[0]), r.choice([0, 1, 1, 2])
    has_data = _by_row(tf.ones_like(t), r) + _by_row(tf.cast(tf.math.is_nan(t), tf.float32), r) > -1
    hits = tf.boolean_mask(t, has_data & r.choice([places < count, places >= tf.shape(t)[0] - count]))
    uses = [tf.reduce_sum(hits, 0, keepdims=True), tf.reduce_mean(hits), tf.reduce_sum(hits * tf.reduce_mean(t, 0))]
    other = r.choice(uses + [hits] * 3 * (count == 1))
    return r.choice([t - other, other * t])


def _with_minus_one(sizes, r):
    """The sizes, and then a -1."""
    padded = tf.pad(sizes, [[0, 1]], constant_values=-1)
    ways = [padded, tf.concat([sizes, [-1]], 0), tf.concat([sizes, [tf.minimum(tf.size(sizes) + sizes[0], -1)]], 0)]
    return r.choice(ways)


def reshaped(t, r, state):
    kept = r.randint(1, t.shape.rank)
    shape = _with_minus_one(tf.shape(t)[:kept], r)
    if r.random() < 0.7:
        result = tf.reshape(t, shape)
    else:
        result = tf.slice(tf.reshape(t, tf.concat([tf.shape(t)[:kept], [-1]], 0)), [0] * (kept + 1), shape)
    state.shown.append(r.choice([tf.reduce_mean, tf.shape, tf.size])(result))
    return result if result.shape.rank < 5 else t


def wrapped(t, r, state):
    first = r.choice(
        [tf.constant(70_001), tf.shape(t)[0] * 70_001, tf.size(t), tf.reduce_sum(tf.ones_like(t, tf.int32))]
    )
    scale = r.choice([3, 1_103_515_245])
    state.shown.append(r.choice([lambda n: n // scale, lambda n: n % 7, lambda n: n > 0])(first * scale))
    return t


def compared(t, r, state):
    exact = _exact(t, r)
    other = r.choice([exact[:1], exact[1:], tf.concat([exact, exact], _axis(t, r)), tf.zeros([5])])
    state.shown.append(tf.cast(exact == other if r.random() < 0.5 else exact != other, tf.int32))
    return t


def diagonal(t, r, state):
    plain = tf.stop_gradient(t)
    rows = t.shape[-2] if t.shape.rank > 1 else None
    band = (0, rows - 1) if rows and r.random() < 0.7 else r.choice([0, 1])
    state.shown.append(tf.linalg.diag(plain, k=band))
    return t


def mapped(t, r, state):
    numbers = tf.stop_gradient(tf.tanh(tf.where(tf.math.is_finite(t), t, 0)))
    squares = 2 * tf.eye(2) + tf.reshape(tf.reduce_mean(numbers, list(range(1, t.shape.rank))), [-1, 1, 1]) / 4
    function = r.choice([tf.linalg.inv, tf.linalg.cholesky, tf.sort, lambda row: tf.nn.softmax(row)[0]])
    state.shown.append(tf.map_fn(function, squares) if r.random() < 0.7 else function(squares))
    return t


def filtered(t, r, state):
    planes = tf.reshape(t, [tf.shape(t)[0], -1, 1, 1])
    kernel = tf.fill([2, 1, 1, 2], tf.reduce_mean(state.weight))
    ways = [lambda: tf.nn.conv2d(planes, kernel, 2, "SAME"), lambda: tf.nn.avg_pool2d(planes, 2, 2, "SAME")]
    state.shown.append(r.choice(ways)())
    return t


def drawn(t, r, state):
    shape, plain = tf.shape(t), tf.stop_gradient(t)
    draws = [
        lambda seed: tf.random.uniform(shape, seed=seed),
        lambda seed: tf.random.normal(shape, seed=seed),
        lambda seed: tf.random.truncated_normal(shape, seed=seed),
        lambda seed: tf.cast(tf.random.uniform(shape, 0, 3, tf.int32, seed), tf.float32),
        lambda seed: tf.cast(tf.random.normal(shape, dtype=tf.float64, seed=seed), tf.float32),
        lambda seed: tf.random.shuffle(plain, seed),
        lambda seed: tf.reshape(
            tf.cast(tf.random.categorical(tf.zeros([tf.size(t), 3]), 1, seed=seed), "float32"), shape
        ),
        lambda seed: tf.random.gamma(shape, 2.0, seed=seed),
    ]
    return t + sum(r.choice(draws)(r.randint(1, 2)) for _ in range(r.randint(1, 3))) / 4


BLOCKS = [
    *(weighted, weighted, standardized, flagged, branched, checked, collected, collected, counted, remembered),
    *(masked, reshaped, wrapped, compared, diagonal, mapped, filtered, drawn),
]
