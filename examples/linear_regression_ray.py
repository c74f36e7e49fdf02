"""Linear regression on a Ray cluster, or on two local replicas if no cluster is named."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import numpy as np
import ray
import tensorflow as tf

from autodist_ray import TFTrainer

# isort: split
from autodist_ray import strategy

TRUE_W, TRUE_B, ROWS = 3.0, 2.0, 1000


class Model:
    def __init__(self):
        self.W = tf.Variable(5.0, name="W", dtype=tf.float64)
        self.b = tf.Variable(0.0, name="b", dtype=tf.float64)

    def __call__(self, x):
        return self.W * x + self.b


class Inputs:
    def __init__(self, values):
        self.values = values

    def get_next(self):
        return self.values


def data_creator():
    x, noise = np.random.RandomState(0).randn(2, ROWS)
    return Inputs(x), x * TRUE_W + TRUE_B + noise


def train_step(model, x, y):
    loss = tf.reduce_mean(tf.square(model(x) - y))
    variables = [model.W, model.b]
    train_op = tf.keras.optimizers.SGD(0.1).apply_gradients(zip(tf.gradients(loss, variables), variables))
    return loss, train_op, model.b


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    builders = [
        name for name in dir(strategy) if name != "StrategyBuilder" and hasattr(getattr(strategy, name), "build")
    ]
    parser.add_argument("--strategy", default="PS", choices=builders)
    parser.add_argument("--address", default=os.environ.get("RAY_ADDRESS"), help="of the Ray cluster")
    args = parser.parse_args()
    if args.address:
        ray.init(args.address)
    builder, scaling = getattr(strategy, args.strategy)(), None if args.address else {"replicas_per_host": 2}
    with TFTrainer(builder, train_step, Model, data_creator, scaling_config=scaling) as trainer:
        for _ in range(10):
            for host, (loss, _, b) in trainer.train(steps=3).items():
                print(f"step {trainer.step_count:2}  host {host}  loss {loss:.4f}  b {b:.4f}")


if __name__ == "__main__":
    main()
