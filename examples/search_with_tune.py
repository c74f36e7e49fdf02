"""Tries four learning rates at once with Ray Tune. Each trial is a plain Keras function on hosts of its own."""

import argparse
import time

import keras
import numpy as np
from ray import tune

import autodist_ray


def train(rate):
    keras.utils.set_random_seed(0)
    x = np.random.randn(2000, 8).astype("float32")
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    history = model.fit(x, np.sin(x).sum(axis=1), batch_size=50, epochs=3, validation_split=0.2, verbose=0)
    return history.history["val_loss"][-1]


def trial(config):
    started_at = time.time()
    with autodist_ray.distribute(scaling_config={"num_hosts": config["hosts"]}, strict=True):
        loss = train(config["rate"])
    tune.report({"val_loss": loss, "started_at": started_at, "ended_at": time.time()})


def search(rates, hosts=1, storage_path=None):
    # The first bundle is for the trial's own Python, and each further one is a host.
    resources = tune.PlacementGroupFactory([{"CPU": 0.5}] + [{"CPU": 1}] * hosts, strategy="SPREAD")
    return tune.Tuner(
        tune.with_resources(trial, resources),
        param_space={"rate": tune.grid_search(rates), "hosts": hosts},
        run_config=tune.RunConfig(storage_path=storage_path, verbose=0),
    ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1, help="for each trial")
    results = search([0.001, 0.01, 0.03, 0.1], parser.parse_args().hosts)
    print("best rate", results.get_best_result("val_loss", "min").config["rate"])
