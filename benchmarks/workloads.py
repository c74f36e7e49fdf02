"""The models that are timed. Each is written once, for Keras 3 and for the peer's tf_keras alike."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer

BATCH, IDS = 64, 20


class Workload(NamedTuple):
    widths: tuple = ()
    """Of the hidden layers."""
    features: int = 0
    tables: tuple = ()
    """Each table's rows, and the exponent of its ids' skew: 1 is uniform."""
    outputs: int = 10
    optimizer: str = "SGD"
    batch: int = BATCH

    def model(self, keras):
        layers = keras.layers
        inputs = [keras.Input((IDS,), dtype="int32") for _ in self.tables]
        parts = [
            layers.GlobalAveragePooling1D()(layers.Embedding(rows, 64)(ids))
            for (rows, _), ids in zip(self.tables, inputs)
        ]
        if self.features:
            inputs.append(keras.Input((self.features,)))
            parts.append(inputs[-1])
        hidden = layers.Concatenate()(parts) if len(parts) > 1 else parts[0]
        for width in self.widths:
            hidden = layers.Dense(width, "relu")(hidden)
        return keras.Model(tuple(inputs), layers.Dense(self.outputs)(hidden))

    def make_optimizer(self, optimizers):
        return getattr(optimizers, self.optimizer)(0.01)

    @staticmethod
    def step(model, optimizer, batch):
        return train_step(model, optimizer, batch)

    def data(self, rank):
        random, count = np.random.RandomState(rank), 50
        inputs = [np.int32(rows * random.rand(count, self.batch, IDS) ** skew) for rows, skew in self.tables]
        inputs += [np.float32(random.randn(count, self.batch, self.features))] * bool(self.features)
        targets = np.float32(random.randn(count, self.batch, self.outputs))
        return tf.data.Dataset.from_tensor_slices((tuple(inputs), targets)).repeat()

    def trainer(self, builder, hosts=2, compiled=False, replicas_per_host=None, min_hosts=None, **options):
        def model_creator():
            import keras

            model, optimizer = self.model(keras), self.make_optimizer(keras.optimizers)
            if compiled:
                model.compile(optimizer, "mse")
            return model if compiled else (model, optimizer)

        data_creator = lambda context: self.data(context.rank)
        scaling = {"num_hosts": hosts, "use_gpu": False, "replicas_per_host": replicas_per_host, "min_hosts": min_hosts}
        scaling["cpus_per_replica"] = 1
        return TFTrainer(
            builder, None if compiled else train_step, model_creator, data_creator, scaling_config=scaling, **options
        )


def gradients(model, batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(batch[0], training=True) - batch[1]))
    return loss, tape.gradient(loss, model.trainable_weights)


def train_step(model, optimizer, batch):
    loss, found = gradients(model, batch)
    optimizer.apply_gradients(zip(found, model.trainable_weights))
    return loss


LINEAR = Workload(features=1, outputs=1)
MLP = Workload((1024, 1024), 784)
EMBEDDING = Workload(tables=((200_000, 1),), outputs=1)
MIXED = Workload((1024, 1024), 656, ((200_000, 1), (20_000, 8)), optimizer="Adagrad")
