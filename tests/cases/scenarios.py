"""Small programs that look across the batch, keep state or draw random numbers. Each returns what must agree.

Unless it says otherwise, each trains two Dense layers on 92 rows in batches of 13, so its last batch has one row.
"""

import os
import tempfile
import threading

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

QUIET = {"verbose": 0}
SCENARIOS = []
l2 = tf.nn.l2_loss


def scenario(function):
    SCENARIOS.append(function)
    return function


def rows_of(random, count=92):
    return random.randn(count, 5).astype("float32"), random.randn(count, 4).astype("float32")


def trained(random, *middle, loss="mse", count=92, batch=13, kind=keras.Sequential, metrics=None, **options):
    x, y = rows_of(random, count)
    model = kind([keras.Input([5]), layers.Dense(8, "tanh"), *middle, layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.05), loss, metrics=metrics)
    history = model.fit(x, y, batch_size=batch, epochs=2, validation_data=(x[:24], y[:24]), **options, **QUIET).history
    return model, model.non_trainable_variables, history, model.predict(x, batch_size=batch, **QUIET)


def lambda_of(function):
    return layers.Lambda(function, lambda shape: shape)


@scenario
def batch_normalization(random):
    return trained(random, layers.BatchNormalization())


@scenario
def dropout_and_noise(random):
    return trained(random, layers.Dropout(0.3), layers.GaussianNoise(0.2))


def in_batch_negatives(y, z):
    logits = tf.matmul(z, y, transpose_b=True)
    return keras.losses.sparse_categorical_crossentropy(tf.range(tf.shape(z)[0]), logits, True)


@scenario
def contrastive(random):
    return trained(random, loss=in_batch_negatives)


@scenario
def hardest_half(random):
    def loss(y, z):
        errors = tf.sort(tf.reduce_mean(tf.square(y - z), axis=1), direction="DESCENDING")
        return tf.reduce_mean(errors[: (tf.shape(y)[0] + 1) // 2])

    return trained(random, loss=loss)


@scenario
def weights_over_the_rows(random):
    @tf.function(jit_compile=True)
    def normalized(w):
        return w / tf.reduce_sum(w)

    errors = lambda y, z: tf.reduce_mean(tf.square(y - z), axis=1)
    by_softmax = lambda y, z: tf.reduce_sum(tf.nn.softmax(errors(y, z), axis=0) * errors(y, z))
    by_helper = lambda y, z: tf.reduce_sum(normalized(tf.exp(y[:, 0])) * errors(y, z))
    return trained(random, loss=by_softmax), trained(random, loss=by_helper)


@scenario
def a_sum_that_was_bound_at_import(random):
    return trained(random, loss=lambda y, z: l2(y - z) / 50)


@scenario
def centred_in_front_of_an_lstm(random):
    centre = lambda_of(lambda x: x - tf.reduce_mean(x, axis=0))
    return trained(random, layers.Reshape((4, 2)), centre, layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2))


class Centres(layers.Layer):
    def build(self, shape):
        self.centres = self.add_weight((3, shape[-1]), "zeros", trainable=False)
        self.seen = self.add_weight((), "zeros", "int32", trainable=False)

    def call(self, x, training=False):
        classes = tf.argmax(x[:, :3], axis=1)
        if training:
            self.centres.assign(0.5 * self.centres + 0.5 * tf.math.unsorted_segment_mean(x, classes, 3))
            self.seen.assign_add(tf.shape(x)[0])
        return x - tf.gather(tf.convert_to_tensor(self.centres), classes)


@scenario
def class_centres_and_a_counter(random):
    return trained(random, Centres())


class Queue(layers.Layer):
    def build(self, shape):
        self.keys = self.add_weight((20, shape[-1]), "zeros", trainable=False)

    def call(self, x, training=False):
        self.add_loss(0.1 * tf.reduce_mean(tf.reduce_logsumexp(tf.matmul(x, self.keys, transpose_b=True), axis=1)))
        if training:
            self.keys.assign(tf.concat([x, self.keys], 0)[:20])
        return x


@scenario
def a_queue_of_negatives(random):
    return trained(random, Queue())


class Noisy(keras.Sequential):
    def train_step(self, data):
        x, y = data
        return super().train_step((x + tf.random.normal(tf.shape(x), seed=3) * tf.random.uniform([]), y))


@scenario
def draws_of_tf_random(random):
    noise = lambda_of(lambda x: x + 0.1 * tf.random.normal(tf.shape(x), seed=1))
    return trained(random, noise, count=48, batch=12), trained(random, kind=Noisy, count=48, batch=12)


@scenario
def unseeded_draws_of_two_models(random):
    noise = lambda: lambda_of(lambda x: x + 0.1 * keras.random.normal(ops.shape(x)))
    return trained(random, noise()), trained(random, noise())


@scenario
def a_batch_size_in_the_code(random):
    filled = lambda y, z: tf.reduce_mean(tf.square(y - z + tf.fill((12, 4), 0.1)), axis=1)
    reshaped = lambda y, z: tf.reduce_max(tf.reshape(tf.square(y - z), (12, -1)), axis=1)
    return [trained(random, loss=loss, count=48, batch=12) for loss in (filled, reshaped)]


@scenario
def time_major_errors_of_open_length(random):
    def loss(y, z):
        errors = tf.transpose(tf.square(y - z)[..., 0])
        return tf.reduce_sum(errors) / tf.cast(tf.shape(errors)[1], tf.float32)

    batches = [tuple(random.randn(2, rows, steps, 1).astype("float32")) for rows, steps in [(7, 3), (5, 6), (4, 2)]]
    model = keras.Sequential([keras.Input([None, 1]), layers.GRU(3, return_sequences=True), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), loss)
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=(tf.TensorSpec([None, None, 1]),) * 2)
    return model, model.fit(data, epochs=2, shuffle=False, **QUIET).history


@scenario
def squeezing_a_last_batch_of_two(random):
    return trained(random, loss=lambda y, z: tf.reduce_mean(tf.square(tf.squeeze(z[:, :1]) - y[:, 0])), count=93)


@scenario
def one_whole_graph_a_step(random):
    class Convolution(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = layers.Dense(6, "tanh"), layers.Dense(4)

        def call(self, graph):
            return self.last(graph[1] @ self.first(graph[1] @ graph[0]))

    (nodes, labels), adjacency = rows_of(random, 30), np.float32(random.rand(30, 30) < 0.1)
    model = Convolution()
    model.compile(keras.optimizers.SGD(0.02), "mse")
    data = tf.data.Dataset.from_tensors(((nodes, adjacency), labels)).repeat(3)
    return model, model.fit(data, shuffle=False, **QUIET).history, model.predict(data, **QUIET)


@scenario
def variables_of_open_shape(random):
    predictions, seen = tf.Variable(tf.zeros([0]), False, shape=[None]), []

    class Keeping(keras.Sequential):
        def test_step(self, data):
            predictions.assign(tf.concat([predictions, self(data[0])[:, 0]], 0))
            return super().test_step(data)

    class Targets(keras.Metric):
        def __init__(self):
            super().__init__(name="targets")
            self.last = tf.Variable(tf.zeros([0, 4]), False, shape=[None, 4])

        def update_state(self, y, z, sample_weight=None):
            self.last.assign(y)

        def result(self):
            return tf.reduce_max(self.last)

    def take(epoch, logs):
        seen.append(predictions.numpy())
        predictions.assign(tf.zeros([0]))

    targets, callback = Targets(), keras.callbacks.LambdaCallback(on_epoch_end=take)
    return trained(random, kind=Keeping, metrics=[targets], callbacks=[callback]), seen, targets.last


class Pruned(layers.Dense):
    def call(self, x):
        self.kernel.assign(self.kernel * ops.cast(ops.abs(self.kernel) > 0.2, "float32"))
        return super().call(x)


@scenario
def a_layer_that_masks_its_kernel(random):
    return trained(random, Pruned(6))


@scenario
def a_loss_scale_that_overflows(random):
    x, y = rows_of(random, 96)
    model = keras.Sequential([keras.Input([5]), layers.Dense(4, dtype="mixed_float16")])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), 2.0**18), "mse")
    return model, model.fit(x, y, batch_size=12, epochs=2, **QUIET).history


@scenario
def settings_and_python_state_of_the_script(random):
    lock, before = threading.Lock(), keras.config.epsilon()

    def scaled(x):
        with lock:
            return x * float(os.environ["SCENARIO_SCALE"])

    keras.config.set_epsilon(0.1)
    os.environ["SCENARIO_SCALE"] = "0.5"
    try:
        return trained(
            random, lambda_of(scaled), loss=lambda y, z: keras.losses.mean_absolute_percentage_error(y, z) / 1000
        )
    finally:
        keras.config.set_epsilon(before)
        del os.environ["SCENARIO_SCALE"]


@scenario
def a_frozen_saved_model_under_a_new_head(random):
    with tempfile.TemporaryDirectory() as folder:
        keras.Sequential([keras.Input([8]), layers.Dense(6, "tanh"), layers.BatchNormalization()]).export(
            folder, verbose=False
        )
        frozen = layers.TFSMLayer(folder, trainable=False)
    return trained(random, frozen)


@scenario
def python_in_the_step(random):
    settings, calls = {"scale": 1.0}, []
    extra = iter(tf.data.Dataset.from_tensor_slices(random.randn(100, 4).astype("float32")))

    def scaled(y):
        calls.append(len(y))
        return y * np.float32(settings["scale"])

    class Stepping(keras.Sequential):
        def train_step(self, data):
            y = tf.ensure_shape(tf.numpy_function(scaled, [data[1]], tf.float32), data[1].shape)
            return super().train_step((data[0], y + next(extra)))

    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: settings.update(scale=0.1))
    return trained(random, kind=Stepping, callbacks=[callback]), calls, next(extra)


@scenario
def python_with_a_gradient_that_reads_the_model(random):
    first, norms = layers.Dense(8), []

    def squashed(x):
        norms.append(np.linalg.norm(first.kernel.numpy()))
        return tf.tanh(x - tf.reduce_mean(x, axis=0))

    wrapped = lambda_of(lambda x: tf.ensure_shape(tf.py_function(squashed, [x], tf.float32), x.shape))
    return trained(random, first, wrapped, count=26), norms


@scenario
def a_table_that_the_step_and_the_script_change(random):
    counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def counted(x):
        keys = tf.argmax(x, axis=1)
        counts.insert(keys, counts.lookup(keys) + 0.01)
        return x + tf.ensure_shape(counts.lookup(keys), [None])[:, None]

    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.insert(tf.range(2, dtype=tf.int64), [1.0, 2.0])
    )
    return trained(random, lambda_of(counted), callbacks=[callback]), counts.lookup(tf.range(8, dtype=tf.int64))


@scenario
def an_optimizer_that_cannot_be_pickled(random):
    class Locked(keras.optimizers.SGD):
        def update_step(self, *arguments):
            with self.guard:
                super().update_step(*arguments)

    model, optimizer = keras.Sequential([keras.Input([5]), layers.Dense(4)]), Locked(0.05, 0.9)
    optimizer.guard = threading.Lock()
    model.compile(optimizer, "mse")
    return model, model.fit(*rows_of(random), batch_size=13, **QUIET).history


@scenario
def a_sequential_that_was_called_once(random):
    (x, y), model = rows_of(random), keras.Sequential([layers.Dense(8, "tanh"), layers.Dense(4)])
    model(x[:13])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model, model.fit(x, y, batch_size=13, **QUIET).history


@scenario
def a_gan_that_draws_its_noise_and_normalizes(random):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator = keras.Sequential(
                [keras.Input([3]), layers.Dense(6), layers.BatchNormalization(), layers.Dense(5)]
            )
            self.critic = keras.Sequential(
                [keras.Input([5]), layers.Dense(6, "tanh"), layers.Dropout(0.2), layers.Dense(1)]
            )
            self.seeds, self.second = keras.random.SeedGenerator(1), keras.optimizers.SGD(0.05)

        def train_step(self, real):
            count, loss = ops.shape(real)[0], keras.losses.BinaryCrossentropy(True)
            fake = lambda: self.generator(keras.random.normal((count, 3), seed=self.seeds), training=True)
            labels = ops.concatenate([ops.ones((count, 1)), ops.zeros((count, 1))])
            labels += 0.05 * keras.random.uniform(ops.shape(labels), seed=self.seeds)
            with tf.GradientTape(persistent=True) as tape:
                scores = self.critic(ops.concatenate([real, fake()]), training=True)
                losses = loss(labels, scores), ops.mean(ops.softplus(-scores[count:]))
            for each, optimizer, part in zip(losses, (self.optimizer, self.second), (self.critic, self.generator)):
                optimizer.apply(tape.gradient(each, part.trainable_weights), part.trainable_weights)
            return {"critic": losses[0], "generator": losses[1]}

    model = Gan()
    model.compile(keras.optimizers.SGD(0.05))
    return model, model.fit(rows_of(random, 60)[0], batch_size=13, epochs=2, **QUIET).history
