"""A convolutional GAN, with two tapes and two optimizers in one function."""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

BATCH, NOISE = 12, 6


def main():
    keras.utils.set_random_seed(0)
    pictures = np.random.rand(5 * BATCH + 7, 8, 8, 1).astype("float32") * 2 - 1
    generator = keras.Sequential(
        [
            keras.Input([NOISE]),
            layers.Dense(32, use_bias=False),
            layers.BatchNormalization(),
            layers.LeakyReLU(),
            layers.Reshape((4, 4, 2)),
            layers.Conv2DTranspose(1, 3, 2, "same", activation="tanh"),
        ]
    )
    critic = keras.Sequential(
        [
            keras.Input([8, 8, 1]),
            layers.Conv2D(4, 3, 2, "same"),
            layers.LeakyReLU(),
            layers.Dropout(0.3),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    of_generator, of_critic = keras.optimizers.Adam(1e-3, 0.5), keras.optimizers.Adam(1e-3, 0.5)
    entropy = keras.losses.BinaryCrossentropy(from_logits=True)

    @tf.function
    def step(real):
        noise = tf.random.normal([BATCH, NOISE])
        with tf.GradientTape() as first, tf.GradientTape() as second:
            on_real, on_fake = critic(real, training=True), critic(generator(noise, training=True), training=True)
            fooling = entropy(tf.ones_like(on_fake), on_fake)
            telling = entropy(tf.ones_like(on_real), on_real) + entropy(tf.zeros_like(on_fake), on_fake)
        of_generator.apply(first.gradient(fooling, generator.trainable_weights), generator.trainable_weights)
        of_critic.apply(second.gradient(telling, critic.trainable_weights), critic.trainable_weights)

    fixed, samples = tf.random.normal([3, NOISE]), []
    for _ in range(3):
        for real in tf.data.Dataset.from_tensor_slices(pictures).shuffle(100).batch(BATCH):
            step(real)
        samples.append(generator(fixed, training=False))
    return [*samples, *generator.get_weights(), *critic.get_weights(), *map(np.array, of_critic.variables)]


if __name__ == "__main__":
    np.savez(sys.argv[1], *main())
