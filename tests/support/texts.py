"""Short texts in files of unequal length, as TFRecords, lines and CSV; pipelines for them; and models."""

import keras
import numpy as np
import tensorflow as tf

WORDS = "one two three four five six seven".split()
LENGTHS = (19, 0, 1, 7, 12)
COUNT = sum(LENGTHS)
BATCHES = -(-COUNT // 4)


def text_of(number):
    return " ".join(np.random.RandomState(number).choice([*WORDS, "naïve"], 1 + number % 6))


def written_to(folder, lengths=LENGTHS):
    """Each row has its own number. Returns the folder's name."""
    numbers = iter(range(sum(lengths)))
    for name, length in enumerate(lengths):
        own = [next(numbers) for _ in range(length)]
        with tf.io.TFRecordWriter(str(folder / f"{name}.gz"), "GZIP") as writer:
            for number in own:
                text = tf.train.Feature(bytes_list={"value": [text_of(number).encode()]})
                features = {"text": text, "number": tf.train.Feature(int64_list={"value": [number]})}
                writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
        lines = "".join(f"{number},{text_of(number)}\n" for number in own)
        (folder / f"{name}.csv").write_text(f"number,text\n{lines}", encoding="utf-8")
    return str(folder)


def _tokenizer():
    lookup = keras.layers.StringLookup(vocabulary=WORDS)
    return lambda text, number: (lookup(tf.strings.split(text)), tf.cast(number, "float32") / COUNT)


def parser():
    tokens = _tokenizer()

    def parse(record):
        kinds = {"text": tf.io.FixedLenFeature([], tf.string), "number": tf.io.FixedLenFeature([], tf.int64)}
        return tokens(**tf.io.parse_single_example(record, kinds))

    return parse


def is_long(record):
    return tf.strings.length(record) > 45


def records(folder, seed=None):
    files = tf.data.Dataset.list_files(f"{folder}/*.gz", seed=seed)
    return files.interleave(lambda name: tf.data.TFRecordDataset(name, "GZIP"), num_parallel_calls=tf.data.AUTOTUNE)


def of_records(folder, seed=None):
    return records(folder, seed).map(parser()).shuffle(10, seed).padded_batch(4).prefetch(1)


def of_lines(folder, seed=None):
    files, tokens = tf.data.Dataset.list_files(f"{folder}/*.csv", seed=seed), _tokenizer()
    lines = files.flat_map(lambda name: tf.data.TextLineDataset(name).skip(1)).shuffle(10, seed)
    return lines.map(lambda line: tokens(*tf.io.decode_csv(line, [0, ""])[::-1])).padded_batch(4, ([6], []))


def regressor():
    layers = [keras.layers.Embedding(9, 3), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([None], dtype="int64"), *layers])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


class Counting(keras.Model):
    """A row's weight goes up by one whenever the row is trained on. Its label is its number over `scale`."""

    def __init__(self, count=COUNT, scale=COUNT):
        super().__init__()
        self.seen, self.scale, self.built = self.add_weight((count,), "zeros"), scale, True
        self.compile(keras.optimizers.SGD(1.0))

    def call(self, x):
        return x

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        numbers = tf.cast(tf.round(tf.cast(y, "float32") * self.scale), "int32")
        return -tf.reduce_sum(tf.one_hot(numbers, self.seen.shape[0]) * self.seen)
