"""A GAN of two compiled models that share the critic's weights, trained by `train_on_batch`."""

import sys

import keras
import numpy as np
from keras import layers

BATCH = 10


def main():
    keras.utils.set_random_seed(0)
    generator = keras.Sequential([keras.Input([3]), layers.Dense(8, "tanh"), layers.Dense(2)])
    critic = keras.Sequential(
        [keras.Input([2]), layers.Dense(8, "tanh"), layers.Dropout(0.2), layers.Dense(1, "sigmoid")]
    )
    critic.compile(keras.optimizers.RMSprop(0.01), "binary_crossentropy", metrics=["mae"])
    both = keras.Sequential([keras.Input([3]), generator, critic])
    both.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    ones, zeros, logs = np.ones((BATCH, 1)), np.zeros((BATCH, 1)), []
    for _ in range(8):
        real, noise = np.random.normal(2, 0.5, (BATCH, 2)), np.random.randn(BATCH, 3)
        critic.trainable = True
        logs += [*critic.train_on_batch(real, ones), *critic.train_on_batch(generator.predict_on_batch(noise), zeros)]
        critic.trainable = False
        logs.append(both.train_on_batch(noise, ones))
    logs += critic.test_on_batch(generator.predict(noise, verbose=0), zeros)
    return [np.array(logs), *generator.get_weights(), *critic.get_weights()]


if __name__ == "__main__":
    np.savez(sys.argv[1], *main())
