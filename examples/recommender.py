"""Matrix factorisation with two sharded tables, on ratings generated from hidden tastes."""

import argparse
import os

import keras
import numpy as np
import ray
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import PartitionedPS

USERS, ITEMS, WIDTH = 2_000, 1_000, 8


def model_creator():
    user, item = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    tastes = keras.layers.Embedding(USERS, WIDTH, name="users")(user)
    traits = keras.layers.Embedding(ITEMS, WIDTH, name="items")(item)
    model = keras.Model([user, item], keras.layers.Dot(axes=1)([tastes, traits]))
    # Adagrad leaves untouched rows alone, so the owners compute only on the rows that were looked up.
    model.compile(keras.optimizers.Adagrad(0.3, initial_accumulator_value=1e-5), "mse")
    return model


def data_creator():
    random = np.random.RandomState(0)
    tastes, traits = random.randn(USERS, 2), random.randn(ITEMS, 2)
    users, items = random.randint(USERS, size=200_000), random.randint(ITEMS, size=200_000)
    ratings = np.float32(np.sum(tastes[users] * traits[items], axis=1))
    batches = tf.data.Dataset.from_tensor_slices(((users, items), ratings)).batch(500)
    return batches.skip(20), batches.take(20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default=os.environ.get("RAY_ADDRESS"), help="of the Ray cluster")
    args = parser.parse_args()
    if args.address:
        ray.init(args.address)
    scaling = {"num_hosts": 2} if args.address else {"replicas_per_host": 2}
    with TFTrainer(PartitionedPS(), None, model_creator, data_creator, scaling_config=scaling, seed=0) as trainer:
        print(trainer.explain())
        print(f"squared error before {trainer.validate()['loss']:.3f}")
        trainer.fit(epochs=3)
        print(f"squared error after {trainer.validate()['loss']:.3f}")
