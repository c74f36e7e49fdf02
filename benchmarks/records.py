"""The driver's share of a pipeline of gzipped TFRecords that are parsed, tokenised, shuffled and padded."""

import statistics
import tempfile
import time

import keras
import numpy as np
import psutil
import tensorflow as tf

from autodist_ray import distribute
from autodist_ray.driver.distribute import blocks
from benchmarks.timing import ratio

_FILES, _ROWS, _WORDS, _TURNS = 8, 6000, 5000, 3


def _write(folder):
    random, words = np.random.RandomState(0), np.array([f"word{number}" for number in range(_WORDS)])
    for number in range(_FILES):
        with tf.io.TFRecordWriter(f"{folder}/{number}.gz", "GZIP") as writer:
            for _ in range(_ROWS):
                text = " ".join(words[random.zipf(1.2, random.randint(10, 120)) % _WORDS]).capitalize() + "."
                features = {
                    "text": {"bytes_list": {"value": [text.encode()]}},
                    "label": {"int64_list": {"value": [len(text) % 2]}},
                }
                writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return list(words)


def _fit(folder, words, seed):
    tokens = keras.layers.TextVectorization(vocabulary=words)
    kinds = {"text": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(record):
        found = tf.io.parse_single_example(record, kinds)
        return tokens(found["text"]), found["label"]

    files = tf.data.Dataset.list_files(f"{folder}/*.gz", seed=seed)
    rows = files.interleave(lambda name: tf.data.TFRecordDataset(name, "GZIP"), num_parallel_calls=tf.data.AUTOTUNE)
    data = rows.map(parse, tf.data.AUTOTUNE).shuffle(2000, seed).padded_batch(128).prefetch(tf.data.AUTOTUNE)
    layers = [keras.layers.Embedding(_WORDS + 2, 16), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([None], dtype="int64"), *layers])
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    return lambda: model.fit(data, shuffle=False, verbose=0)


def _spent(fit):
    """The driver's processor time, the time on the clock, and the bytes that its machine has sent to the hosts."""

    def now():
        links = psutil.net_io_counters(pernic=True)
        return np.array(
            [time.process_time(), time.perf_counter(), links["hub"].bytes_sent if "hub" in links else np.nan]
        )

    start = now()
    fit()
    return now() - start


def records(testbed):
    """On two hosts. The bytes include the weights, and Ray's own messages."""
    tf.random.set_seed(None)
    with tempfile.TemporaryDirectory() as folder:
        words = _write(folder)
        for way, seed in (("seeded: the driver reads the records", 1), ("no seed: the files are dealt", None)):
            ours, theirs, turns = _fit(folder, words, seed), _fit(folder, words, seed), []
            with distribute(scaling_config={"num_hosts": 2, "use_gpu": False}):
                for _ in range(1 + _TURNS):
                    with blocks.on_driver():
                        alone = _spent(theirs)
                    turns.append([_spent(ours), alone])
            own, alone = np.array(turns[1:]).transpose(1, 2, 0)
            yield {
                "pipeline": way,
                "rows/s": _FILES * _ROWS / statistics.median(own[1]),
                "x Keras alone": ratio(alone[1], own[1]),
                "the driver's processor time, x Keras alone": ratio(own[0], alone[0]),
                "bytes that it sends for a row": statistics.median(own[2]) / (_FILES * _ROWS),
            }
