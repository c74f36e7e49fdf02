"""A model whose every step depends on random state, moving statistics, a schedule and a shuffle."""

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer


def model_creator():
    layers = keras.layers
    stack = [
        layers.Embedding(21, 4),
        layers.Flatten(),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.Dense(1),
    ]
    return keras.Sequential([keras.Input([2], dtype="int32"), *stack])


def data_creator():
    ids = np.random.RandomState(0).randint(0, 21, (40, 2))
    return tf.data.Dataset.from_tensor_slices((ids, np.float32(ids[:, :1] / 10))).shuffle(40).batch(8)


def train_step(model, batch):
    ids, target = batch
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(ids, training=True) + tf.random.normal([], stddev=0.01) - target))
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.05, 50, 0.5))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def trainer(builder, scaling, step=train_step, **options):
    return TFTrainer(builder, step, model_creator, data_creator, scaling_config=scaling, **options)
