"""Models that people train, each written once for Keras 3 and for the peer's tf_keras."""

from typing import Callable, NamedTuple

import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer
from benchmarks.sizes import DENSE_FEATURES, HEADS, LAYERS, RESNET_STAGES, TABLE_ROWS, TOKENS, WIDTH, WORDS

_BATCHES = 20


class Task(NamedTuple):
    model: Callable
    draw: Callable
    """Makes one host's batch: a tuple of inputs, and the classes."""
    optimizer: str

    def make_optimizer(self, optimizers):
        return getattr(optimizers, self.optimizer)(0.001, **{"momentum": 0.9} if self.optimizer == "SGD" else {})

    def batches(self, rank):
        random = np.random.RandomState(rank)
        return [self.draw(random) for _ in range(_BATCHES)]

    def data(self, rank):
        stacked = tf.nest.map_structure(lambda *parts: np.stack(parts), *self.batches(rank))
        return tf.data.Dataset.from_tensor_slices(stacked).repeat()

    @staticmethod
    def step(model, optimizer, batch):
        with tf.GradientTape() as tape:
            logits = model(batch[0], training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
        return loss

    def compiled(self):
        import keras

        model, loss = self.model(keras), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(self.make_optimizer(keras.optimizers), loss)
        return model

    def trainer(self, builder, scaling):
        def model_creator():
            import keras

            return self.model(keras), self.make_optimizer(keras.optimizers)

        data_creator = lambda context: self.data(context.rank)
        scaling = {**scaling, "use_gpu": False, "cpus_per_replica": 1}
        return TFTrainer(builder, self.step, model_creator, data_creator, scaling_config=scaling)


def mlp(keras):
    hidden = inputs = keras.Input((784,))
    for _ in range(2):
        hidden = keras.layers.Dense(1024, "relu")(hidden)
    return keras.Model((inputs,), keras.layers.Dense(10)(hidden))


def transformer(keras):
    layers = keras.layers
    words, places = (keras.Input((TOKENS,), dtype="int32") for _ in range(2))
    hidden = layers.Embedding(WORDS, WIDTH)(words) + layers.Embedding(TOKENS, WIDTH)(places)
    for _ in range(LAYERS):
        attended = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(hidden, hidden)
        hidden = layers.LayerNormalization()(hidden + attended)
        hidden = layers.LayerNormalization()(hidden + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(hidden)))
    return keras.Model((words, places), layers.Dense(WORDS)(hidden))


def resnet(keras):
    layers = keras.layers

    def convolved(given, filters, size=3, stride=1):
        return layers.BatchNormalization()(layers.Conv2D(filters, size, stride, "same", use_bias=False)(given))

    inputs = keras.Input((32, 32, 3))
    hidden = layers.ReLU()(convolved(inputs, 16))
    for filters, stride in RESNET_STAGES:
        branch = convolved(layers.ReLU()(convolved(hidden, filters, 3, stride)), filters)
        hidden = layers.ReLU()(branch + (hidden if stride == 1 else convolved(hidden, filters, 1, stride)))
    return keras.Model((inputs,), layers.Dense(10)(layers.GlobalAveragePooling2D()(hidden)))


def skeleton(keras):
    """ResNet-50's 53 convolutions and normalizations, so narrow that what is left is what a GPU would wait for."""
    layers = keras.layers

    def convolved(given, size):
        return layers.BatchNormalization()(layers.Conv2D(8, size, padding="same", use_bias=False)(given))

    inputs = keras.Input((4, 4, 3))
    hidden = layers.ReLU()(convolved(inputs, 3))
    for blocks in (3, 4, 6, 3):
        for block in range(blocks):
            branch = convolved(layers.ReLU()(convolved(layers.ReLU()(convolved(hidden, 1)), 3)), 1)
            hidden = layers.ReLU()(branch + (hidden if block else convolved(hidden, 1)))
    return keras.Model((inputs,), layers.Dense(10)(layers.GlobalAveragePooling2D()(hidden)))


def recommender(keras):
    layers = keras.layers
    numbers, ids = keras.Input((DENSE_FEATURES,)), [keras.Input((), dtype="int32") for _ in TABLE_ROWS]
    hidden = layers.Concatenate()([numbers, *(layers.Embedding(rows, 16)(own) for rows, own in zip(TABLE_ROWS, ids))])
    for width in (512, 256):
        hidden = layers.Dense(width, "relu")(hidden)
    return keras.Model((numbers, *ids), layers.Dense(2)(hidden))


def _numbers(random, *shape):
    return random.randn(*shape).astype("float32")


def _classes(random, count, *shape):
    return random.randint(count, size=shape).astype("int32")


def _sentences(random):
    places = np.tile(np.arange(TOKENS, dtype="int32"), (4, 1))
    return (_classes(random, WORDS, 4, TOKENS), places), _classes(random, WORDS, 4, TOKENS)


def _clicks(random):
    ids = [np.int32((random.zipf(1.1, 256) - 1) % rows) for rows in TABLE_ROWS]
    return (_numbers(random, 256, DENSE_FEATURES), *ids), _classes(random, 2, 256)


SKELETON = Task(skeleton, lambda random: ((_numbers(random, 4, 4, 4, 3),), _classes(random, 10, 4)), "SGD")
TASKS = {
    "MLP, Adam": Task(mlp, lambda random: ((_numbers(random, 64, 784),), _classes(random, 10, 64)), "Adam"),
    "Transformer, Adam": Task(transformer, _sentences, "Adam"),
    "ResNet-20, momentum": Task(
        resnet, lambda random: ((_numbers(random, 16, 32, 32, 3),), _classes(random, 10, 16)), "SGD"
    ),
    "recommender, Adagrad": Task(recommender, _clicks, "Adagrad"),
    "recommender, Adam": Task(recommender, _clicks, "Adam"),
}
