"""Two training steps that take turns on the same two models, and a function that evaluates both."""

import keras
import tensorflow as tf


def adversaries(width=4):
    def network(outputs):
        return keras.Sequential([keras.Input([3]), keras.layers.Dense(width, "tanh"), keras.layers.Dense(outputs)])

    forger, critic = network(3), network(1)

    def trainer(model, sign):
        optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = sign * tf.reduce_mean(tf.tanh(critic(forger(x))) - tf.tanh(critic(x)))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        return step

    return trainer(critic, 1.0), trainer(forger, -1.0), tf.function(lambda x: critic(forger(x))), [forger, critic]
