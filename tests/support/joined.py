"""Trains a compiled model on replicas, and alone in Keras on the joined batches."""

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import AllReduce
from tests.support.layouts import on_cpus


def batched(data, size):
    return tf.data.Dataset.from_tensor_slices(data).batch(size)


def train_both(model_creator, data, builder=None, counts=(2, 1), batch=4, epochs=2, validation=None, eagerly=False):
    """Our model and history, then Keras's. In Keras's graphs, a dataset with a short batch has no static size."""
    creator = lambda: (batched(data, batch), validation and batched(validation, batch))
    with TFTrainer(
        builder or AllReduce(), None, model_creator, creator, scaling_config=on_cpus(*counts), seed=0
    ) as trainer:
        alone = trainer.get_model()
        history = trainer.fit(epochs, verbose=False).metrics_dataframe.drop(columns=["epoch", "step", "rows_per_s"])
        model = trainer.get_model()
    alone.run_eagerly, size, logs = eagerly, batch * sum(counts), []
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, given: logs.append(dict(given)))
    options = {"validation_data": validation and batched(validation, size), "callbacks": [record], "verbose": 0}
    alone.fit(batched(data, size), epochs=epochs, shuffle=False, **options)
    return model, history.to_dict("records"), alone, logs


def differences(model, history, alone, logs, tolerance=1e-5):
    """The names of the weights and logs that are not Keras's."""
    is_close = lambda a, b: np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=tolerance, atol=tolerance)
    found = [a.path for a, b in zip(model.weights, alone.weights, strict=True) if not is_close(a.numpy(), b.numpy())]
    for ours, theirs in zip(history, logs, strict=True):
        found += sorted(set(ours) ^ set(theirs))
        found += [name for name in theirs if name in ours and not is_close(ours[name], theirs[name])]
    return list(dict.fromkeys(found))


def assert_equals_keras(*arguments, **options):
    both = train_both(*arguments, **options)
    assert differences(*both) == [], f"{differences(*both)}: {both[1]} against {both[3]}"
    return both[0]
