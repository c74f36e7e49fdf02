"""Linear regression through TFTrainer, checked against NumPy. It runs on both engines."""

import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer

RATE, STEPS, ROWS = 0.05, 10, 200


class Model:
    def __init__(self):
        self.W = tf.Variable(5.0, name="W", dtype=tf.float64)
        self.b = tf.Variable(0.0, name="b", dtype=tf.float64)
        self.V = tf.Variable(np.linspace(-1, 1, 6), name="V")

    def __call__(self, x):
        return self.W * x[:, 0] + tf.linalg.matvec(x[:, 1:], self.V) + self.b


class Inputs:
    def __init__(self, values):
        self.values = values

    def get_next(self):
        return self.values


def shard(rank):
    random = np.random.RandomState(rank)
    x = random.randn(ROWS, 7)
    return x, 3 * x[:, 0] + 2 + random.randn(ROWS)


def data_creator(context):
    x, y = shard(context.rank)
    return Inputs(x), y


def train_step(model, x, y):
    loss = tf.reduce_mean(tf.square(model(x) - y))
    variables = [model.W, model.b, model.V]
    train_op = tf.keras.optimizers.SGD(RATE).apply_gradients(zip(tf.gradients(loss, variables), variables))
    return loss, train_op, model.b


def expected(replicas):
    """The weights (W, V, b) after the last step, and each replica's loss in it."""
    shards = [(np.c_[x, np.ones(ROWS)], y) for x, y in map(shard, range(replicas))]
    weights = np.r_[5.0, np.linspace(-1, 1, 6), 0.0]
    for _ in range(STEPS):
        losses = [np.mean((x @ weights - y) ** 2) for x, y in shards]
        # Keras keeps the learning rate in float32.
        weights = weights - np.float32(RATE) * np.mean([2 * x.T @ (x @ weights - y) / ROWS for x, y in shards], axis=0)
    return weights, losses


def main(builder, scaling, value_of=lambda variable: variable.numpy()):
    counts = scaling.replicas_per_host
    weights, losses = expected(sum(counts))
    with TFTrainer(builder, train_step, Model, data_creator, scaling_config=scaling) as trainer:
        trainer.train()
        results = trainer.train(STEPS - 1)
        model = trainer.get_model()
        assert trainer.step_count == STEPS
        assert len(trainer.strategy.graph_config.replicas) == sum(counts)
    np.testing.assert_allclose(np.r_[value_of(model.W), value_of(model.V), value_of(model.b)], weights, rtol=1e-10)
    first_ranks = np.cumsum([0, *counts[:-1]])
    np.testing.assert_allclose([loss for loss, _, _ in results.values()], np.take(losses, first_ranks), rtol=1e-10)
    return results, weights
