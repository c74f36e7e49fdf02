"""What it costs when a compiled step looks across the rows of its batch."""

import statistics

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import AllReduce
from benchmarks.models import TASKS
from benchmarks.timing import rates_in_turns, ratio

_TWO_HOSTS = {"num_hosts": 2, "use_gpu": False}
_TURNS = 11
_PAIRS, _FEATURES, _WIDTH = 64, 4096, 64


def _resnet(batch_statistics):
    task = TASKS["ResNet-20, momentum"]

    def model_creator():
        model = task.model(keras)
        model.compile(task.make_optimizer(keras.optimizers), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    data_creator = lambda context: task.data(context.rank)
    options = {"scaling_config": _TWO_HOSTS, "batch_statistics": batch_statistics}
    return TFTrainer(AllReduce(), None, model_creator, data_creator, **options)


def batch_statistics(testbed):
    with _resnet("global") as whole, _resnet("local") as own:
        for link in testbed.rates[:2]:
            testbed.shape(link)
            rates = rates_in_turns({"global": whole.train, "local": own.train}, _TURNS, 1)
            medians = {f"{name}, steps/s": statistics.median(each) for name, each in rates.items()}
            yield {"link": link or "unshaped", **medians, "global x local": ratio(rates["global"], rates["local"])}
    testbed.shape(None)


def _in_batch_negatives(_, pairs):
    logits = tf.matmul(pairs[:, 0], pairs[:, 1], transpose_b=True)
    return keras.losses.sparse_categorical_crossentropy(tf.range(tf.shape(pairs)[0]), logits, True)


def _kb_a_step(loss):
    def model_creator():
        model = keras.Sequential([keras.Input([2, _FEATURES]), keras.layers.Dense(_WIDTH)])
        model.compile("sgd", loss)
        return model

    batch = np.random.RandomState(0).randn(_PAIRS, 2, _FEATURES).astype("float32"), np.zeros(_PAIRS, "float32")
    data_creator = lambda context: tf.data.Dataset.from_tensors(batch).repeat()
    with TFTrainer(AllReduce(), None, model_creator, data_creator, scaling_config=_TWO_HOSTS) as trainer:
        return max(trainer.profile(20).bytes_sent.values()) / 1e3


def contrastive(testbed):
    by_rows = _kb_a_step(lambda _, pairs: tf.reduce_mean(tf.square(pairs[:, 0] - pairs[:, 1]), axis=1))
    yield {
        "kB more that a host sends a step": _kb_a_step(_in_batch_negatives) - by_rows,
        "its embeddings, kB": _PAIRS * 2 * _WIDTH * 4 / 1e3,
        "its inputs, kB": _PAIRS * 2 * _FEATURES * 4 / 1e3,
    }
