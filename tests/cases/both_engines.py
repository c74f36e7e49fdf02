"""A dense model that both engines train. As a script, it is the built-in engine's half of their comparison."""

import sys
from pathlib import Path

import numpy as np
import ray
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import PartitionedAR, Strategy
from autodist_ray.strategy.message import rename_hosts

SCALING = {"num_hosts": 1, "replicas_per_host": 2, "use_gpu": False}


def model_creator():
    values = np.random.RandomState(0).randn(4, 7).astype("float32")
    return tf.Variable(values[:, :6], name="hidden"), tf.Variable(values[:, 6], name="output")


def data_creator():
    return tf.data.Dataset.from_tensor_slices(np.random.RandomState(1).randn(35, 6).astype("float32")).batch(5)


def train_step(hidden, output, x):
    loss = tf.reduce_mean(
        tf.square(tf.linalg.matvec(tf.tanh(tf.matmul(x, hidden, transpose_b=True)), output) - x[:, 0])
    )
    tf.keras.optimizers.SGD(0.05, momentum=0.5).apply_gradients(
        zip(tf.gradients(loss, [hidden, output]), [hidden, output])
    )


def train(strategy):
    """The strategy, with its host as `localhost`, and the weights after 20 steps."""
    with TFTrainer(strategy, train_step, model_creator, data_creator, scaling_config=SCALING) as trainer:
        (host,) = trainer.train(20)
        weights = np.concatenate([variable.numpy().ravel() for variable in trainer.get_model()])
        return rename_hosts(trainer.strategy, {host: "localhost"}), weights


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ray.init("local", num_cpus=2, include_dashboard=False)
    np.save(folder / "weights", train(Strategy.deserialize(path=folder / "theirs"))[1])
    train(PartitionedAR())[0].serialize(folder / "ours")
