"""A GAN with a loop of its own, which learns a ring of points. It knows nothing of Ray.

python examples/own_loop.py                        # alone
autodist-ray run --verify examples/own_loop.py     # on the cluster, with the same result
"""

import keras
import numpy as np
import tensorflow as tf

BATCH, NOISE, EPOCHS = 128, 4, 12

keras.utils.set_random_seed(0)
angles = np.random.uniform(0, 2 * np.pi, 50 * BATCH)
ring = np.float32(2 * np.stack([np.cos(angles), np.sin(angles)], axis=1))
dataset = tf.data.Dataset.from_tensor_slices(ring).shuffle(len(ring)).batch(BATCH)


def network(inputs, outputs):
    hidden = [keras.layers.Dense(64, "gelu") for _ in range(2)]
    return keras.Sequential([keras.Input([inputs]), *hidden, keras.layers.Dense(outputs)])


generator, critic = network(NOISE, 2), network(2, 1)
generator_optimizer, critic_optimizer = keras.optimizers.Adam(1e-3, 0.5), keras.optimizers.Adam(2e-3, 0.5)
critic_loss = keras.metrics.Mean()


@tf.function
def step(real):
    with tf.GradientTape(persistent=True) as tape:
        on_fake = critic(generator(tf.random.normal([BATCH, NOISE])))
        fooling = tf.reduce_mean(tf.nn.softplus(-on_fake))
        telling = tf.reduce_mean(tf.nn.softplus(on_fake) + tf.nn.softplus(-critic(real)))
    generator_optimizer.apply(tape.gradient(fooling, generator.trainable_weights), generator.trainable_weights)
    critic_optimizer.apply(tape.gradient(telling, critic.trainable_weights), critic.trainable_weights)
    critic_loss.update_state(telling)


for epoch in range(EPOCHS):
    critic_loss.reset_state()
    for real in dataset:
        step(real)
    radii = np.linalg.norm(generator(tf.random.normal([1000, NOISE])), axis=1)
    print(
        f"epoch {epoch + 1}: the critic's loss is {critic_loss.result():.3f}, the mean radius {radii.mean():.2f} of 2"
    )
