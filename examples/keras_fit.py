"""Trains one model twice from the same seed, in Keras alone and on two replicas, and compares the weights."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import numpy as np
import ray

import autodist_ray


def train():
    keras.utils.set_random_seed(0)
    x = np.random.randn(1000, 3).astype("float32")
    hidden = [keras.layers.Dense(16, "relu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input([3]), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.03), "mse")
    model.fit(x, x.sum(axis=1), batch_size=40, epochs=3, validation_split=0.1, verbose=2)
    return model.get_weights()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of a Ray cluster; default: start a local Ray")
    address = parser.parse_args().address
    if address:
        ray.init(address)

    print("Keras alone:")
    alone = train()
    print("\nOn two replicas:")
    with autodist_ray.distribute(scaling_config={"num_hosts": 1, "replicas_per_host": 2, "use_gpu": False}) as run:
        distributed = train()
    print(f"\n{run.explain()}\n")
    print(f"The weights differ by at most {max(np.abs(a - b).max() for a, b in zip(alone, distributed)):.1e}")
