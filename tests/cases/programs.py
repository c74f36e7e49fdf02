"""What AutoDist programs do, each as a `main(autodist)` that returns numbers, beside the right numbers."""

import os
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from autodist_ray import IS_AUTODIST_CHIEF, is_chief

RATE, STEPS = 0.125, 4
v1 = tf.compat.v1


def host_rows(chief):
    """Each host has its own rows, so that a missing average shows."""
    x = np.random.RandomState(int(chief)).randn(8, 4)
    return x.astype("float32"), (x @ [1, -2, 3, 0.5]).astype("float32")


def descend(start, steps=STEPS, rows=lambda x, y, step: (x, y)):
    """Gradient descent on the mean loss of two hosts."""
    w = np.array(start, float)
    for step in range(steps):
        batches = [rows(*host_rows(chief), step) for chief in (True, False)]
        w -= RATE * np.mean([2 * x.T @ (x @ w - y) / len(y) for x, y in batches], axis=0)
    return w


def minimize(loss, variables):
    return tf.keras.optimizers.SGD(RATE).apply_gradients(zip(tf.gradients(loss, variables), variables))


def squared_error(w, x, y):
    return tf.reduce_mean(tf.square(tf.linalg.matvec(x, w) - y))


def feeds(autodist):
    """Placeholders, with unseeded starting values and the chief checks."""
    from autodist.autodist import IS_AUTODIST_CHIEF as THEIRS

    with tf.Graph().as_default(), autodist.scope():
        x, y = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.float32, [None])
        w = tf.Variable(tf.random.normal([4]), name="w")
        train_op = minimize(squared_error(w, x, y), [w])
        session = autodist.create_distributed_session()
        start = session.run(w)
        for _ in range(STEPS):
            session.run(train_op, dict(zip((x, y), host_rows(is_chief()))))
        return start, session.run(w), (is_chief(), IS_AUTODIST_CHIEF(), bool(IS_AUTODIST_CHIEF), THEIRS)


def iterator_and_while_loop(autodist):
    with tf.Graph().as_default(), autodist.scope():
        dataset = tf.data.Dataset.from_tensor_slices(host_rows(is_chief())).batch(2)
        x, y = v1.data.make_one_shot_iterator(dataset).get_next()
        w = tf.Variable(tf.ones(4), name="w")
        value = tf.identity(w)
        add_column = lambda i, total: (i + 1, total + x[:, i] * value[i])
        _, predicted = tf.while_loop(lambda i, _: i < 4, add_column, (0, tf.zeros_like(y)))
        train_op = minimize(tf.reduce_mean(tf.square(predicted - y)), [w])
        session = autodist.create_distributed_session()
        for _ in range(STEPS):
            session.run(train_op)
        return session.run(w)


def function(autodist):
    with tf.Graph().as_default(), autodist.scope():
        w = tf.Variable(tf.ones(4), name="w")

        @autodist.function
        def step(x, y):
            loss = squared_error(w, x, y)
            return loss, minimize(loss, [w])

        return [step(*host_rows(is_chief()))[0] for _ in range(STEPS + 1)][-1]


def keras_fit(autodist):
    with tf.Graph().as_default(), autodist.scope():
        model = tf.keras.Sequential(
            [tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", input_shape=[4])]
        )
        model.compile(tf.keras.optimizers.SGD(RATE), "mse")
        x, y = host_rows(is_chief())
        model.fit(x, y, batch_size=8, epochs=STEPS, shuffle=False, verbose=0)
        return model.evaluate(x, y, batch_size=8, verbose=0)


def keras_accuracy(autodist):
    """What `evaluate` reports a few times over, and the model's true accuracy."""
    x = np.random.RandomState(0).randn(96, 4).astype("float32")
    y = np.float32(x[:, :1] > 0)
    with tf.Graph().as_default(), autodist.scope():
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, "sigmoid", kernel_initializer="ones", input_shape=[4])])
        model.compile(tf.keras.optimizers.SGD(RATE), "binary_crossentropy", metrics=["accuracy"])
        model.fit(x, y, verbose=0)
        reported = [model.evaluate(x, y, verbose=0)[1] for _ in range(5)]
        return reported, np.mean((model.predict(x) > 0.5) == y)


def running_ahead(folder):
    """The slow host takes its first step only once the chief has taken two, which staleness allows."""

    def main(autodist):
        cluster, signal = autodist._cluster, Path(folder, "ahead")
        seen = cluster.is_chief(), len(cluster._task_to_address), cluster.get_local_address(), sorted(vars(autodist))
        with tf.Graph().as_default(), autodist.scope():
            w = tf.Variable(0.0, name="w")
            train_op = minimize(-w, [w])
            session = autodist.create_distributed_session()
            while not (cluster.is_chief() or signal.exists()):
                time.sleep(0.05)
            for step in range(STEPS):
                session.run(train_op)
                if step == 1:
                    signal.touch()
        return seen

    return main


def saving(folder):
    def main(autodist):
        from autodist.checkpoint.saver import Saver

        with tf.Graph().as_default(), autodist.scope():
            w = tf.Variable(tf.ones(4), name="w")
            train_op = minimize(squared_error(w, *host_rows(is_chief())), [w])
            saver = Saver([w])
            session = autodist.create_distributed_session()
            for step in range(STEPS + 1):
                if step == STEPS and IS_AUTODIST_CHIEF:
                    saver.save(session, os.path.join(folder, "model"))
                session.run(train_op)
            return session.run(w)

    return main


def embedding(autodist, static=False):
    """Both hosts touch row 1; rows 0 and 5 are each touched by one. Returns each row's gradient as applied."""
    with tf.Graph().as_default(), autodist.scope():
        table = tf.Variable(tf.zeros([6, 2]), name="table")
        ids = v1.placeholder(tf.int32, [2 if static else None])
        rows = tf.nn.embedding_lookup(table, ids)
        train_op = minimize(tf.reduce_sum(rows), [table])
        every_row = tf.identity(table)
        session = autodist.create_distributed_session()
        session.run(train_op, {ids: [0, 1] if is_chief() else [1, 5]})
        return session.run(every_row)[:, 0] / -RATE


def batch_normalization(autodist):
    with tf.Graph().as_default(), autodist.scope():
        layers = tf.keras.layers
        model = tf.keras.Sequential(
            [layers.BatchNormalization(input_shape=[4]), layers.Dense(1, kernel_initializer="ones")]
        )
        model.compile(tf.keras.optimizers.SGD(RATE), "mse")
        return model.fit(*host_rows(is_chief()), batch_size=8, epochs=STEPS, verbose=0).history["loss"]
