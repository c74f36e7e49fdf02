"""Published training methods and less usual uses of Keras, in the manner of `scenarios.py`."""

import keras
import tensorflow as tf
from keras import layers, ops

from tests.cases.scenarios import QUIET, lambda_of, rows_of, trained

METHODS = []


def method(function):
    METHODS.append(function)
    return function


def squared_error(model, x, y):
    return tf.reduce_mean(tf.square(model(x, training=True) - y))


@method
def sharpness_aware_minimization(random):
    class Sharp(keras.Sequential):
        def train_step(self, data):
            weights = self.trainable_weights
            with tf.GradientTape() as tape:
                loss = squared_error(self, *data)
            ascent = tape.gradient(loss, weights)
            moves = [0.05 * each / tf.linalg.global_norm(ascent) for each in ascent]
            for weight, move in zip(weights, moves):
                weight.assign_add(move)
            with tf.GradientTape() as tape:
                harder = squared_error(self, *data)
            gradients = tape.gradient(harder, weights)
            for weight, move in zip(weights, moves):
                weight.assign_sub(move)
            self.optimizer.apply(gradients, weights)
            return {"plain": loss}

    return trained(random, layers.BatchNormalization(), kind=Sharp)


@method
def gradients_clipped_row_by_row(random):
    class Private(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                losses = tf.reduce_mean(tf.square(self(data[0]) - data[1]), axis=1)
            by_row = tape.jacobian(losses, [weight.value for weight in self.trainable_weights])
            norms = tf.sqrt(sum(tf.reduce_sum(tf.square(each), range(1, each.shape.rank)) for each in by_row))
            gradients = [tf.tensordot(1 / tf.maximum(norms, 1), each, 1) / 13 for each in by_row]
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"largest": tf.reduce_max(norms)}

    return trained(random, kind=Private)


@method
def mixing_with_shuffled_rows(random):
    generator, seeds = tf.random.Generator.from_seed(3), keras.random.SeedGenerator(1)

    class Mixing(keras.Sequential):
        def train_step(self, data):
            order = keras.random.shuffle(tf.range(tf.shape(data[0])[0]), seed=seeds)
            share = generator.uniform([tf.shape(order)[0], 1])
            return super().train_step(tuple(share * each + (1 - share) * tf.gather(each, order) for each in data))

    return trained(random, kind=Mixing), generator.state


@method
def whitening_and_a_median(random):
    def whitened(x):
        centred = x - ops.median(x, axis=0)
        covariance = tf.matmul(centred, centred, transpose_a=True) / 13 + tf.eye(8)
        return centred @ tf.linalg.inv(tf.linalg.cholesky(covariance))

    return trained(random, lambda_of(whitened))


@method
def dropout_and_statistics_while_predicting(random):
    (x, y), given = rows_of(random), keras.Input([5])
    hidden = layers.BatchNormalization()(layers.Dense(8, "tanh")(given), training=True)
    model = keras.Model(given, layers.Dense(4)(layers.Dropout(0.4)(hidden, training=True)))
    model.compile(keras.optimizers.SGD(0.05), "mse", steps_per_execution=3)
    history = model.fit(x, y, batch_size=13, epochs=2, validation_split=0.2, **QUIET).history
    return history, [model.predict(x, batch_size=20, **QUIET) for _ in range(2)], model.evaluate(x, y, **QUIET), model


@method
def a_stateful_layer_that_a_callback_resets(random):
    x, y = rows_of(random, 36)
    recurrent = layers.LSTM(3, stateful=True, dropout=0.2)
    model = keras.Sequential([keras.Input([5, 1], batch_size=6), recurrent, layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    reset = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: recurrent.reset_state())
    model.fit(x[..., None], y, batch_size=6, epochs=2, shuffle=False, callbacks=[reset], **QUIET)
    return model.predict(x[..., None], batch_size=6, **QUIET), recurrent.states, model


@method
def accumulation_averages_and_a_warm_up(random):
    class WarmingUp(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            share = ops.minimum(ops.cast(self.optimizer.iterations, "float32") / 4, 1)
            return ops.mean(ops.square(y - y_pred)) + share * ops.std(y_pred)

    model = WarmingUp([keras.Input([5]), layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.05, 0.5, clipnorm=1, use_ema=True, gradient_accumulation_steps=2))
    return model, model.fit(*rows_of(random), batch_size=13, epochs=2, **QUIET).history


@method
def recomputed_activations(random):
    class Recomputed(layers.Layer):
        def call(self, x):
            return tf.recompute_grad(lambda given: tf.tanh(given - tf.reduce_mean(given, axis=0)))(x)

    return trained(random, Recomputed())


@method
def experts_with_a_capacity(random):
    class Experts(layers.Layer):
        def build(self, shape):
            self.gate, self.kernels = self.add_weight((8, 2)), self.add_weight((2, 8, 8))

        def call(self, x):
            scores = tf.nn.softmax(x @ self.gate)
            chosen, places = tf.argmax(scores, 1, tf.int32), tf.range(tf.shape(x)[0])
            parts = [each @ self.kernels[at] for at, each in enumerate(tf.dynamic_partition(x, chosen, 2))]
            mixed = tf.reshape(tf.dynamic_stitch(tf.dynamic_partition(places, chosen, 2), parts), tf.shape(x))
            has_room = tf.cast(tf.cumsum(tf.one_hot(chosen, 2)) <= 5, tf.float32) * tf.one_hot(chosen, 2)
            self.add_loss(tf.reduce_sum(tf.reduce_mean(scores, 0) * tf.reduce_mean(has_room, 0)))
            return x + mixed * tf.reduce_sum(scores * has_room, 1, keepdims=True)

    return trained(random, Experts())


@method
def text_and_fewer_rows_than_replicas(random):
    texts = [" ".join(random.choice(list("abcde"), random.randint(1, 6))) for _ in range(9)]
    vectorize = layers.TextVectorization()
    vectorize.adapt(texts)
    stack = [vectorize, layers.Embedding(7, 4, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(4)]
    model, data = keras.Sequential(stack), tf.data.Dataset.from_tensor_slices((texts, rows_of(random, 9)[1])).batch(2)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model, model.fit(data, epochs=2, shuffle=False, **QUIET).history, model.predict(data, **QUIET)
