"""A model of text, whose words repeat in a batch."""

import keras
import tensorflow as tf


class Text(keras.Model):
    """One table is read twice, and one by position, which no replica's rows decide."""

    def __init__(self):
        super().__init__()
        self.words, self.places = keras.layers.Embedding(9, 4), keras.layers.Embedding(5, 4)
        self.head = keras.layers.Dense(1)

    def call(self, ids):
        tokens = self.words(ids) + self.places(tf.range(5) // 2)
        return self.head(tf.reduce_sum(tf.tanh(4 * tokens), 1) + self.words(ids[:, 0]))


def text(make_optimizer):
    def program(random):
        ids = random.randint(7, size=(25, 5))
        ids[:8] = 0  # A batch of one word. The last batch has fewer rows than there are replicas.
        model = Text()
        model.compile(make_optimizer(), "mse")
        return model.fit(ids, random.randn(25, 1), 8, epochs=2, shuffle=False, verbose=0).history, model

    return program
