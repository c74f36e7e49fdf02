"""Small functions that between them use every rule of the compiler. `x` is `[rows, T, 4]`, and `ids` `[rows, T]`."""

import keras
import numpy as np
import tensorflow as tf

RANDOM = np.random.RandomState(0)
MATRIX, TABLE = (tf.Variable(RANDOM.randn(*shape).astype("float32") / 2) for shape in [(4, 4), (5, 4)])
BIAS, KERNEL = (tf.Variable(RANDOM.randn(*shape).astype("float32") / 2) for shape in [(4,), (2, 2, 1, 2)])
WEIGHTS = MATRIX, TABLE, BIAS, KERNEL
WORDS = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["1", "3"], [0.5, 2.0]), 1.0)
SEED = [1, 2]


def rows(x):
    return tf.shape(x)[0]


def image(x):
    return tf.stack([x, x * x, -x], 1)[:, :, :, :, None][:, :, 0]


def twice(x):
    return tf.concat([x, tf.tanh(x)], 0)


def recurrent(x, ids):
    step = lambda state, given: tf.tanh(state @ MATRIX + given)
    return tf.transpose(tf.scan(step, tf.transpose(x, [1, 0, 2]), tf.zeros([rows(x), 4])), [1, 0, 2])


def nested_loops(x, ids):
    inner = lambda y: tf.while_loop(lambda *_: True, lambda z: [tf.tanh(z @ MATRIX)], [y], maximum_iterations=2)
    return tf.while_loop(lambda *_: True, lambda y: [inner(y)[0] + y], [x], maximum_iterations=2)


def until_small(x, ids):
    return tf.while_loop(lambda y: tf.reduce_max(y) > 0.3, lambda y: [0.5 * y - tf.reduce_mean(y * y)], [x])


def fused(x, ids, **options):
    statistics = options.get("is_training", True) or {"mean": BIAS, "variance": BIAS * BIAS + 1}
    given = options if statistics is True else {**options, **statistics}
    return tf.compat.v1.nn.fused_batch_norm(x[:, :, None], BIAS + 1, BIAS, epsilon=0.1, **given)[0]


def checked(x, ids):
    tf.debugging.assert_less(ids, 9)
    tf.debugging.Assert(tf.reduce_all(ids >= 0), [ids])
    tf.raw_ops.Assert(condition=tf.reduce_all(ids >= 0), data=[ids])
    return tf.debugging.check_numerics(x, "x")


def picked(x, ids):
    places = tf.stack([tf.range(rows(x)), ids[:, 0] % 4], axis=1)
    return tf.gather_nd(x[:, 0], places)


def words(x, ids):
    split = tf.strings.split(tf.strings.reduce_join(tf.gather(["1 ", "", "3 1 ", "2", ""], ids), 1))
    return [WORDS.lookup(split).to_tensor(shape=shape) * x[:, 0, :1] for shape in (None, [None, 3])]


def sparse_product(x, ids):
    entries = tf.SparseTensor(tf.cast(tf.stack([ids[:, 0], ids[:, -1] % 4], 1), tf.int64), x[:, 0, 0], [5, 4])
    return tf.sparse.sparse_dense_matmul(entries, MATRIX)


BY_ROWS = {
    "elementwise": lambda x, ids: tf.where(x > 0, tf.sqrt(x * x + 1) / (BIAS * BIAS + 1), tf.nn.elu(x) - x[:, :1]),
    "select": lambda x, ids: tf.compat.v1.where(ids[:, 0] > 1, x, -x * x),
    "casts": lambda x, ids: [tf.cast(x, tf.float64), tf.bitcast(ids, tf.uint32), tf.ensure_shape(x, x.shape)],
    "text": lambda x, ids: x * WORDS.lookup(tf.strings.as_string(ids))[..., None],
    "bias": lambda x, ids: tf.nn.bias_add(x, BIAS),
    "sums": lambda x, ids: [f(x, axis) for f in (tf.reduce_sum, tf.reduce_mean) for axis in (None, 0, 1, (0, 2))],
    "extremes": lambda x, ids: [f(x, axis) for f in (tf.reduce_max, tf.reduce_min) for axis in (None, 0, -1)],
    "logic": lambda x, ids: [
        tf.reduce_all(x > -1, 0),
        tf.reduce_any(x > 1),
        tf.reduce_prod(ids + 1, 0),
        tf.argmax(x, 2),
    ],
    "sums_of_sums": lambda x, ids: tf.reduce_mean(tf.stack([tf.reduce_sum(x, 0) * BIAS + 1, -tf.reduce_mean(x, 0)])),
    "centring": lambda x, ids: (x - tf.reduce_mean(x, 0)) / tf.sqrt(tf.nn.l2_loss(x) + tf.cast(tf.size(x), tf.float32)),
    "along_axes": lambda x, ids: [tf.nn.softmax(x), tf.cumsum(x, 1), tf.reverse(x, [2]), tf.roll(x, 1, 1)],
    "top": lambda x, ids: [tf.math.top_k(tf.stop_gradient(x), 2).indices, tf.math.in_top_k(ids[:, 0] % 4, x[:, 0], 2)],
    "cross_entropy": lambda x, ids: [
        tf.nn.sparse_softmax_cross_entropy_with_logits(ids % 4, x),
        tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(ids % 4, 4), x),
    ],
    "alignment": lambda x, ids: keras.losses.ctc(ids[:, :1] % 3 + 1, x),
    "counts": lambda x, ids: [
        tf.raw_ops.Bincount(arr=ids, size=5, weights=tf.stop_gradient(x[..., 0])),
        tf.raw_ops.DenseBincount(input=ids, size=5, weights=tf.zeros([0]), binary_output=True),
        tf.histogram_fixed_width(x, [-1.0, 1.0], 4),
    ],
    "products": lambda x, ids: [x @ MATRIX, tf.matmul(x, x, transpose_b=True), tf.matmul(x[:, 0], x[:, -1], True)],
    "einsum": lambda x, ids: [
        tf.einsum("btc,cd->tbd", x, MATRIX),
        tf.einsum("...c,...d->...cd", x, x),
        tf.tensordot(x, MATRIX, 1),
    ],
    "sparse_product": sparse_product,
    "convolutions": lambda x, ids: [
        tf.nn.conv2d(image(x), KERNEL, 1, "SAME"),
        tf.nn.depthwise_conv2d(image(x), KERNEL, [1] * 4, "SAME", dilations=[2, 2]),
    ],
    "pooling": lambda x, ids: [tf.nn.max_pool2d(image(x), 2, 1, "VALID"), tf.nn.avg_pool2d(image(x), 2, 1, "SAME")],
    "resizing": lambda x, ids: tf.image.resize(image(x), [4, 3]),
    "warping": lambda x, ids: tf.raw_ops.ImageProjectiveTransformV3(
        images=image(tf.stop_gradient(x)),
        transforms=tf.constant([1.0, 0.2, 0, 0, 1, 0, 0, 0])
        + tf.stop_gradient(tf.pad(x[:, 0, :2] / 9, [[0, 0], [0, 6]])),
        output_shape=[3, 3],
        fill_value=0.0,
        interpolation="BILINEAR",
    ),
    "transforms": lambda x, ids: [tf.abs(tf.signal.rfft(tf.stop_gradient(x))), tf.linalg.band_part(x, 1, 0)],
    "solving": lambda x, ids: tf.linalg.solve(3 * tf.eye(4) + x[:, :1] * x[:, 0, :, None] / 9, x[:, 0, :, None]),
    "colours": lambda x, ids: tf.image.adjust_contrast(tf.stop_gradient(image(x)), 2.0),
    "sequences": lambda x, ids: tf.reverse_sequence(x, ids[:, 0] % tf.shape(x)[1], 1, 0),
    "folding": lambda x, ids: tf.reshape(tf.tanh(tf.reshape(x, [-1, 2])), tf.shape(x)),
    "folding_time_major": lambda x, ids: tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 4]) @ MATRIX,
    "squeezing": lambda x, ids: [tf.squeeze(x[:, :1, None], [1, 2]), tf.squeeze(x[:, 0, :1])],
    "stacking": lambda x, ids: [*tf.unstack(x, axis=2), tf.stack([x, x * x]), tf.concat([x, x * x], 1)],
    "real_and_fake": lambda x, ids: twice(x) * tf.concat([tf.ones_like(x), tf.fill(tf.shape(x), 2.0)], 0),
    "halves": lambda x, ids: [twice(x)[rows(x) :] - twice(x)[: rows(x)], tf.multiply(*tf.split(twice(x), 2))],
    "unequal_blocks": lambda x, ids: tf.tanh(tf.concat([tf.reshape(x, [-1, 2]), x[:, 0, :2]], 0)),
    "slices_of_rows": lambda x, ids: tf.slice(twice(x), [rows(x), 0, 1], [rows(x), -1, 2]),
    "copies": lambda x, ids: [tf.tile(x, [2, 1, 1]), tf.tile(x, [1, 2, 1]), tf.repeat(x, 2, 0)],
    "broadcasts": lambda x, ids: x[:, 0] * tf.broadcast_to(BIAS, [rows(x), 4]) + tf.tile(BIAS[None], [rows(x), 1]),
    "cuts": lambda x, ids: [x[..., None, ::2], x[:, 0], *tf.split(x, [1, -1], 2), tf.slice(x, [0, 0, 1], [-1, 1, 2])],
    "padding": lambda x, ids: [tf.pad(x, [[0, 0], [1, 0], [0, 2]]), tf.pad(x, [[0, 0], [0, 0], [1, 2]], "REFLECT")],
    "lookups": lambda x, ids: [
        x * tf.gather(TABLE, ids),
        tf.gather(2 * TABLE, ids),
        tf.gather_nd(TABLE, ids[..., None]),
    ],
    "own_columns": lambda x, ids: tf.gather(tf.stop_gradient(x), ids % 4, axis=2, batch_dims=2),
    "own_rows": picked,
    "words": words,
    "crosses": lambda x, ids: tf.sparse.to_dense(tf.sparse.cross_hashed([tf.cast(ids, tf.int64)] * 2, 7)),
    "segments": lambda x, ids: [tf.math.unsorted_segment_mean(x, ids, 5), tf.scatter_nd(ids[..., None], x, [5, 4])],
    "masking": lambda x, ids: [tf.reduce_sum(tf.boolean_mask(x, ids > 2) * BIAS), tf.boolean_mask(x, ids[:, 0] > 1)],
    "draws": lambda x, ids: [
        x * tf.random.stateless_uniform([rows(x), 1, 1], SEED) + tf.random.stateless_normal(tf.shape(x), SEED),
        tf.cast(x[:, 0, :3], tf.float64) * tf.random.stateless_normal([rows(x), 3], SEED, dtype=tf.float64),
        x + tf.random.stateless_truncated_normal(tf.shape(x), SEED),
    ],
    "normalization": lambda x, ids: [fused(x, ids), fused(x, ids, is_training=False)],
    "recurrence": recurrent,
    "nested_loops": nested_loops,
    "loop_on_the_whole": until_small,
    "loop_over_rows": lambda x, ids: tf.map_fn(lambda row: tf.sort(row, 0), tf.cast(ids, tf.float32)),
    "branches": lambda x, ids: [
        tf.cond(tf.reduce_mean(x) > 0, lambda: tf.tanh(x @ MATRIX), lambda: tf.zeros_like(x)),
        tf.switch_case(tf.reduce_sum(ids) % 2, [lambda: tf.reduce_sum(x * x), lambda: tf.reduce_sum(x * -x)]),
    ],
    "compiled": lambda x, ids: tf.function(lambda y: tf.tanh(y) * BIAS, jit_compile=True)(x),
    "checks": checked,
}
"""None of these needs another replica's rows."""

ACROSS_ROWS = {
    "pairs": lambda x, ids: tf.linalg.diag_part(tf.nn.softmax(tf.matmul(x[:, 0], x[:, -1], transpose_b=True))),
    "sorting": lambda x, ids: [tf.sort(x, 0), tf.cumsum(x, 0), tf.nn.softmax(x, 0), tf.argmax(x, 0)],
    "neighbours": lambda x, ids: [x[1:] - x[:-1], x[: rows(x) // 2], x[0], x[::-1], tf.roll(x, 1, 0)],
    "restacking": lambda x, ids: [
        tf.stack([x[at] for at in order]) for order in (range(x.shape[0] or 2), range(x.shape[0] or 2)[::-1], [0])
    ],
    "regrouping": lambda x, ids: tf.reduce_max(tf.reshape(x, [4, -1]), 1),
    "shuffling": lambda x, ids: x + tf.gather(x, ids[:, 0] % rows(x)),
    "identity_matrix": lambda x, ids: tf.eye(rows(x)) @ x[:, 0] + tf.cast(tf.range(rows(x)), tf.float32)[:, None],
    "unique": lambda x, ids: [tf.unique(ids[:, 0]).y, tf.strings.reduce_join(tf.strings.as_string(twice(x) > 0), 0)],
    "scan_over_rows": lambda x, ids: tf.scan(lambda before, row: tf.tanh(before + row), x),
    "growing": lambda x, ids: tf.while_loop(
        lambda *_: True,
        lambda y: [tf.concat([y, 2 * y[:1]], 0)],
        [x],
        [tf.TensorShape([None, None, 4])],
        maximum_iterations=2,
    ),
    "list_without_a_rule": lambda x, ids: tf.TensorArray(tf.float32, 2).write(0, x).write(1, x * x).concat(),
    # TensorFlow keeps unlike values of the two branches in one place, for their gradients.
    "unlike_branches": lambda x, ids: tf.switch_case(
        tf.reduce_sum(ids) % 2, [lambda: tf.reduce_sum(x * x), lambda: tf.reduce_max(x)]
    ),
    "functions_of_tensorflow_1": lambda x, ids: tf.nn.ctc_loss(
        ids[:, :1] % 3 + 1, tf.transpose(x, [1, 0, 2]), tf.ones_like(ids[:, 0]), tf.fill([rows(x)], tf.shape(x)[1])
    ),
    "python": lambda x, ids: tf.numpy_function(lambda y: y - np.median(y, 0), [x], tf.float32),
    "masked_moments": lambda x, ids: keras.ops.moments(tf.boolean_mask(x, ids < 9), [0]),
}
