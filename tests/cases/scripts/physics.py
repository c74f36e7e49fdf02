"""A physics-informed net: it finds u and the constant k in u'' + k u = 0, from a few measurements of a sine."""

import sys

import keras
import numpy as np
import tensorflow as tf


def main():
    keras.utils.set_random_seed(0)
    net = keras.Sequential(
        [keras.Input([1]), *(keras.layers.Dense(10, "tanh") for _ in range(2)), keras.layers.Dense(1)]
    )
    k, optimizer = tf.Variable(0.5), keras.optimizers.Adam(0.01)
    seen_at = tf.constant([[0.0], [0.7], [1.5], [2.6]])
    trained = [*net.trainable_weights, k]

    @tf.function
    def step(points):
        with tf.GradientTape() as tape:
            with tf.GradientTape() as outer:
                outer.watch(points)
                with tf.GradientTape() as inner:
                    inner.watch(points)
                    u = net(points)
                slope = inner.gradient(u, points)
            residual = tf.reduce_mean((outer.gradient(slope, points) + k * u) ** 2)
            misfit = tf.reduce_mean((net(seen_at) - tf.sin(seen_at)) ** 2)
            loss = residual + misfit
        optimizer.apply_gradients(zip(tape.gradient(loss, trained), trained))
        return residual, misfit

    logs = []
    for number in range(30):
        residual, misfit = step(tf.random.uniform([25, 1], 0, 3))
        if number % 7 == 0:
            logs.append([float(residual), misfit.numpy(), k.numpy()])
    return [np.array(logs), *net.get_weights(), k.numpy()]


if __name__ == "__main__":
    np.savez(sys.argv[1], *main())
