"""A two-tower retrieval model in TensorFlow Recommenders, which is written for tf_keras."""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs


def tower(names):
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.StringLookup(vocabulary=names), layers.Embedding(len(names) + 1, 8)])


class Retrieval(tfrs.Model):
    def __init__(self, users, films, ranks_in_training):
        super().__init__()
        self.ranks_in_training = ranks_in_training
        self.users, self.films = tower(users), tower(films)
        candidates = tf.data.Dataset.from_tensor_slices(films).batch(8).map(self.films)
        self.task = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates, ks=(1, 5)))

    def compute_loss(self, features, training=False):
        towers = self.users(features["user"]), self.films(features["film"])
        return self.task(*towers, compute_metrics=self.ranks_in_training or not training)


def trained(ranks_in_training):
    tf.keras.utils.set_random_seed(0)
    random = np.random.RandomState(0)
    users, films = [f"user {number}" for number in range(12)], [f"film {number}" for number in range(20)]
    ratings = {"user": random.choice(users, 70), "film": random.choice(films, 70)}
    data = tf.data.Dataset.from_tensor_slices(ratings).batch(16)
    model = Retrieval(users, films, ranks_in_training)
    model.compile(optimizer=tf.keras.optimizers.Adagrad(0.1))
    history = model.fit(data, epochs=3, verbose=0).history
    scores = model.evaluate(data, return_dict=True, verbose=0)
    return [history["loss"], scores["loss"], *model.users.get_weights()[-1:], *model.films.get_weights()[-1:]]


if __name__ == "__main__":
    np.savez(sys.argv[1], *trained(False), *trained(True))
