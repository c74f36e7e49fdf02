"""Whole Keras programs, as people write them. Each returns its model, and whatever else must come out the same."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, ops

QUIET = {"verbose": 0}


def tabular(random):
    frame = pd.DataFrame(random.randn(203, 5), columns=list("abcde"))
    labels = pd.Series((frame.a + frame.b > 1).astype(int))
    scale = layers.Normalization()
    scale.adapt(frame.to_numpy())
    model = keras.Sequential([keras.Input([5]), scale, layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")])
    options = {"batch_size": 20, "epochs": 3, "validation_split": 0.2, "class_weight": {0: 1, 1: 4}}
    history = model.fit(frame, labels, **options, **QUIET)
    return model, history.history, model.evaluate(frame, labels, **QUIET), model.predict(frame, **QUIET)


def cnn(random):
    images, labels = random.rand(50, 12, 12, 3).astype("float32"), random.randint(4, size=50)
    x = given = keras.Input([12, 12, 3])
    for filters in (4, 8):
        x = layers.Conv2D(filters, 3, use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(synchronized=True, momentum=0.8)(x))
    model = keras.Model(given, layers.Dense(4)(layers.GlobalAveragePooling2D()(x)))
    model.compile(keras.optimizers.SGD(0.05, 0.9), keras.losses.SparseCategoricalCrossentropy(True), metrics=["acc"])
    data = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(50).batch(16)
    return model, model.fit(data, epochs=2, validation_data=(images[:9], labels[:9]), shuffle=False, **QUIET).history


def transfer(random):
    x, y = random.randn(70, 6).astype("float32"), random.randn(70, 2).astype("float32")
    base = keras.Sequential([keras.Input([6]), layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dense(4)])
    base.set_weights([random.rand(*values.shape) - 0.2 * (values.ndim > 1) for values in base.get_weights()])
    base.trainable = False
    given = keras.Input([6])
    model = keras.Model(given, layers.Dense(2)(base(given, training=False)))
    model.compile("adam", "mse")
    first = model.fit(x, y, batch_size=16, epochs=2, **QUIET).history
    base.trainable = True
    optimizer = keras.optimizers.AdamW(1e-3, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=[base.layers[0].kernel])
    model.compile(optimizer, "mse", metrics=["mae"])
    second = model.fit(x, y, batch_size=16, epochs=4, initial_epoch=2, **QUIET)
    return model, first, second.history, second.epoch, base.predict(x, **QUIET)


def text(random):
    words = "good bad fine dull café great poor film plot cast".split()
    lines = np.array([" ".join(random.choice(words, random.randint(1, 6))) for _ in range(45)], object)
    labels = np.float32(["good" in line for line in lines])
    vectorize = layers.TextVectorization(output_sequence_length=6)
    vectorize.adapt(lines)
    embed = layers.Embedding(vectorize.vocabulary_size(), 4, mask_zero=True)
    model = keras.Sequential([vectorize, embed, layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy")
    history = model.fit(tf.constant(lines), labels, batch_size=8, epochs=2, **QUIET).history
    return model, history, model.predict(tf.constant(["good film", "unheard of"]), **QUIET)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True
        # TensorFlow's own attributes start so too.
        self._self_attention, self.norm = layers.MultiHeadAttention(2, 4, use_bias=False), layers.LayerNormalization()
        self.dense = [layers.Dense(16, "gelu"), layers.Dense(8)]

    def call(self, x):
        x = self.norm(x + self._self_attention(x, x, use_causal_mask=True))
        return x + self.dense[1](self.dense[0](x))


def transformer(random):
    sequences = [random.randint(1, 20, random.randint(2, 9)) for _ in range(38)]
    data = tf.data.Dataset.from_generator(lambda: iter(sequences), output_signature=tf.TensorSpec([None], tf.int64))
    data = data.padded_batch(12).map(lambda tokens: (tokens[:, :-1], tokens[:, 1:]))
    tokens = keras.Input([None], dtype="int64")
    model = keras.Model(tokens, layers.Dense(20)(Block()(layers.Embedding(20, 8, mask_zero=True)(tokens))))
    rate = keras.optimizers.schedules.CosineDecay(0.02, 8)
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)
    model.compile(keras.optimizers.SGD(rate), loss, weighted_metrics=["accuracy"])
    return model, model.fit(data, epochs=2, shuffle=False, **QUIET).history


class Gan(keras.Model):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.d_loss, self.g_loss = keras.metrics.Mean(name="d_loss"), keras.metrics.Mean(name="g_loss")

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn = (
            d_optimizer,
            g_optimizer,
            keras.losses.BinaryCrossentropy(True),
        )

    def train_step(self, data):
        real, noise = data
        ones = tf.ones([tf.shape(real)[0], 1])
        with tf.GradientTape() as tape:
            scores = self.critic(tf.concat([real, self.generator(noise)], 0))
            d_loss = self.loss_fn(tf.concat([ones, 0 * ones], 0), scores)
        self.d_optimizer.apply(tape.gradient(d_loss, self.critic.trainable_weights), self.critic.trainable_weights)
        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(ones, self.critic(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        self.d_loss.update_state(d_loss)
        self.g_loss.update_state(g_loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


def gan(random):
    dense = lambda inputs, outputs: keras.Sequential(
        [keras.Input([inputs]), layers.Dense(8, "tanh"), layers.Dense(outputs)]
    )
    model, samples = Gan(dense(3, 2), dense(2, 1)), []
    model.compile(keras.optimizers.Adam(0.01), keras.optimizers.RMSprop(0.01))
    noise = random.randn(50, 3).astype("float32")

    def between_epochs(epoch, logs):
        samples.append(model.generator.predict(noise[:2], **QUIET))
        model.g_optimizer.learning_rate = 0.001

    watch = keras.callbacks.LambdaCallback(on_epoch_end=between_epochs)
    history = model.fit(random.randn(50, 2) + 2, noise, batch_size=16, epochs=3, callbacks=[watch], **QUIET).history
    return model, history, samples, model.generator.predict(noise, **QUIET), model.d_optimizer.variables


def vae(random):
    beta = keras.Variable(0.0, trainable=False)

    class Vae(keras.Model):
        def __init__(self, sample):
            super().__init__()
            self.encoder, self.decoder, self.sample = layers.Dense(4), layers.Dense(5), sample

        def call(self, inputs):
            mean, log_variance = ops.split(self.encoder(inputs["x"]), 2, axis=1)
            divergence = ops.sum(ops.exp(log_variance) + mean**2 - 1 - log_variance, axis=1) / 2
            self.add_loss(beta * ops.mean(divergence))
            return self.decoder(self.sample(mean, log_variance, inputs["noise"]))

    class Anneal(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            beta.assign(min(float(beta) + 0.1, 1.0))

    x = random.randn(42, 5).astype("float32")
    inputs = {"x": x, "noise": random.randn(42, 2).astype("float32")}
    model = Vae(lambda mean, log_variance, noise: mean + ops.exp(log_variance / 2) * noise)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    options = {"batch_size": 10, "epochs": 3, "validation_data": (inputs, x), "validation_freq": 2}
    return model, model.fit(inputs, x, callbacks=[Anneal()], **options, **QUIET).history


def two_towers(random):
    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            tower = lambda rows: keras.Sequential([layers.Embedding(rows, 8), layers.Dense(4)])
            self.towers = {"user": tower(3000), "item": tower(40)}

        def call(self, ids):
            return ops.sum(self.towers["user"](ids["user"]) * self.towers["item"](ids["item"]), axis=1)

    class Clicks(keras.utils.PyDataset):
        rows = (
            {"user": random.randint(3000, size=70), "item": random.randint(40, size=70)},
            random.rand(70),
            random.rand(70),
        )

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return keras.tree.map_structure(lambda column: column[16 * index : 16 * index + 16], self.rows)

    model = Towers()
    model.compile(keras.optimizers.SGD(2.0), "mse", metrics=[keras.metrics.RootMeanSquaredError()])
    history = model.fit(Clicks(), epochs=2, validation_data=Clicks(), shuffle=False, **QUIET).history
    return model, history, model.towers["item"].predict(np.arange(40), **QUIET)


PROGRAMS = [tabular, cnn, transfer, text, transformer, gan, vae, two_towers]
