"""Runs scikit-learn's folds at once, as joblib jobs on Ray. Each fold trains on a host of its own."""

import joblib
import keras
import numpy as np
from ray.util.joblib import register_ray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import cross_val_score

import autodist_ray


class Network(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        keras.utils.set_random_seed(0)
        self.model_ = keras.Sequential(
            [keras.Input(x.shape[1:]), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)]
        )
        self.model_.compile(keras.optimizers.SGD(0.03), "mse")
        self.model_.fit(x, y, batch_size=50, epochs=3, verbose=0)
        return self

    def predict(self, x):
        return self.model_.predict(x, verbose=0)[:, 0]


class OnTheCluster(Network):
    def fit(self, x, y):
        # Folds start together, so each says how many cores it takes.
        with autodist_ray.distribute(scaling_config={"num_hosts": 1, "cpus_per_replica": 1}, strict=True):
            return super().fit(x, y)


def data():
    x = np.random.RandomState(0).randn(1500, 8).astype("float32")
    return x, np.sin(x).sum(axis=1)


def scores(folds=3):
    register_ray()
    # A job's own Python only waits for its host, so it reserves no CPU.
    with joblib.parallel_backend("ray", ray_remote_args={"num_cpus": 0}):
        return cross_val_score(OnTheCluster(), *data(), cv=folds, n_jobs=folds, error_score="raise")


if __name__ == "__main__":
    print("R² of each fold:", scores().round(3))
