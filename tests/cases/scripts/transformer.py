"""A Transformer on padded sentences of varying length, with a warm-up schedule and a `CheckpointManager`."""

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers

WORDS, WIDTH = 12, 8
SENTENCES = tf.TensorSpec([None, None], tf.int64)


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        step = tf.cast(step + 1, tf.float32)
        return 0.02 * tf.minimum(tf.math.rsqrt(step), step * 6**-1.5)


class Transformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.attention = layers.Embedding(WORDS, WIDTH), layers.MultiHeadAttention(2, 4, use_bias=False)
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.wide, self.narrow, self.dropout = layers.Dense(16, "gelu"), layers.Dense(WIDTH), layers.Dropout(0.1)

    def call(self, ids, training=False):
        places = tf.sin(tf.range(tf.shape(ids)[1], dtype=tf.float32)[:, None] / tf.range(1.0, WIDTH + 1))
        hidden = self.words(ids) + places
        hidden = self.norms[0](hidden + self.attention(hidden, hidden, use_causal_mask=True))
        hidden = self.norms[1](hidden + self.dropout(self.narrow(self.wide(hidden)), training=training))
        return tf.einsum("btw,vw->btv", hidden, self.words.embeddings)


def main():
    keras.utils.set_random_seed(0)
    sentences = [np.random.randint(1, WORDS, np.random.randint(3, 9)) for _ in range(40)]
    data = tf.data.Dataset.from_generator(lambda: sentences, output_signature=tf.TensorSpec([None], tf.int64))
    model, optimizer = Transformer(), keras.optimizers.Adam(WarmUp(), 0.9, 0.98, 1e-5)
    mean_loss, accuracy = keras.metrics.Mean(), keras.metrics.SparseCategoricalAccuracy()

    @tf.function(input_signature=[SENTENCES, SENTENCES])
    def step(given, wanted):
        mask = tf.cast(wanted != 0, tf.float32)
        with tf.GradientTape() as tape:
            logits = model(given, training=True)
            loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(wanted, logits) * mask)
            loss /= tf.reduce_sum(mask)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        mean_loss(loss)
        accuracy.update_state(wanted, logits, mask)

    checkpoint, logs = tf.train.Checkpoint(model=model, optimizer=optimizer), []
    with tempfile.TemporaryDirectory() as folder:
        manager = tf.train.CheckpointManager(checkpoint, folder, 2)
        for epoch in range(4):
            mean_loss.reset_state()
            accuracy.reset_state()
            for batch in data.padded_batch(7):
                step(batch[:, :-1], batch[:, 1:])
            logs += [mean_loss.result(), accuracy.result(), optimizer.learning_rate]
            manager.save()
            if epoch == 2:
                checkpoint.restore(manager.checkpoints[0])
    return [np.array(logs), *model.get_weights(), *map(np.array, optimizer.variables)]


if __name__ == "__main__":
    np.savez(sys.argv[1], *main())
