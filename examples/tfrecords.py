"""Classifies short texts from gzipped TFRecords. It knows nothing of Ray.

python examples/tfrecords.py FOLDER                # alone
autodist-ray run examples/tfrecords.py FOLDER      # on the cluster

If FOLDER has no records, some are made up. The files are shuffled with no seed, so hosts that see the same folder each
read their own, and no row passes the driver. With --seed, the driver reads the records in the script's order, and the
hosts parse, tokenise and pad them. FOLDER may be any path or URI that TensorFlow can read.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

WORDS = [f"word{number}" for number in range(200)]
FEATURES = {"text": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder")
parser.add_argument("--seed", type=int)
options = parser.parse_args()


def make_up_records():
    """A text of class 1 draws its words from later in the vocabulary."""
    random = np.random.RandomState(0)
    tf.io.gfile.makedirs(options.folder)
    for number in range(8):
        with tf.io.TFRecordWriter(f"{options.folder}/{number}.tfrecord.gz", "GZIP") as writer:
            for label in random.randint(2, size=500):
                text = " ".join(random.choice(WORDS[60 * label :][:140], random.randint(5, 40)))
                features = {
                    "text": tf.train.Feature(bytes_list={"value": [text.encode()]}),
                    "label": tf.train.Feature(int64_list={"value": [label]}),
                }
                writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def parse(record):
    found = tf.io.parse_single_example(record, FEATURES)
    return tokenizer(found["text"]), found["label"]


pattern = f"{options.folder}/*.tfrecord.gz"
if not (tf.io.gfile.exists(options.folder) and tf.io.gfile.glob(pattern)):
    make_up_records()

tokenizer = keras.layers.TextVectorization(vocabulary=WORDS)
files = tf.data.Dataset.list_files(pattern, seed=options.seed)
records = files.interleave(lambda name: tf.data.TFRecordDataset(name, "GZIP"), num_parallel_calls=tf.data.AUTOTUNE)
data = records.map(parse, tf.data.AUTOTUNE).shuffle(1000, options.seed).padded_batch(64).prefetch(2)

embedding = keras.layers.Embedding(tokenizer.vocabulary_size(), 16, mask_zero=True)
hidden = [embedding, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1, "sigmoid")]
model = keras.Sequential([keras.Input([None], dtype="int64"), *hidden])
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(data, epochs=3, shuffle=False, verbose=2).history
print(f"{int(model.optimizer.iterations)} steps, accuracy {history['accuracy'][-1]:.3f}")
