"""A step of one's own that writes variables from outside its model, before a random op and after it."""

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import AllReduce
from tests.support.layouts import on_cpus


class Counting:
    """Each replica makes its own counters as it first traces the step."""

    def __call__(self, weight, optimizer, x):
        if not vars(self):
            self.before, self.after = tf.Variable(0.0, False), tf.Variable(0.0, False)
        results = {"weight": weight + 0.0, "before": self.before.assign_add(1.0) + 0.0, "noise": tf.random.normal([])}
        optimizer.apply([tf.reduce_sum(x) + results["noise"]], [weight])
        return {**results, "after": self.after.assign_add(10.0) + 0.0}


def trainer():
    return TFTrainer(
        AllReduce(),
        Counting(),
        lambda: (tf.Variable(1.0), keras.optimizers.SGD(0.1)),
        lambda: tf.data.Dataset.from_tensor_slices(np.arange(12, dtype="float32")).batch(2),
        scaling_config=on_cpus(1, 1),
    )
