"""A model of text, whose words repeat in a batch."""

import keras
import tensorflow as tf

from autodist_ray.layers import ShardedEmbedding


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


def sharded(random, lookups=1, optimizer=None, **options):
    table, ids = ShardedEmbedding(9, 4, seed=1), keras.Input([6], dtype="int32")
    # Some ids come in several of the lookups.
    found = [table(each) for each in (ids, ids % 4, 2 + ids % 5)[:lookups]]
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Flatten()(sum(found))))
    model.compile(optimizer or keras.optimizers.Adagrad(0.5, 1e-3), "mse", **options)
    return model, random.randint(9, size=(12, 6)), random.randn(12, 1).astype("float32")


def with_three_lookups(make_optimizer):
    def program(random):
        model, ids, y = sharded(random, 3, make_optimizer())
        return model.fit(ids, y, 7, 2, verbose=0).history, model

    return program
