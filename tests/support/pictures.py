"""A folder of JPEG files, pipelines' functions for them, and a model."""

import keras
import numpy as np
import tensorflow as tf

COUNT = 14


def written_to(folder):
    random = np.random.RandomState(0)
    for number in range(COUNT):
        pixels = random.randint(256, size=(10 + number, 12, 3), dtype=np.uint8)
        tf.io.write_file(str(folder / "ab"[number % 2] / f"{number:02}.jpg"), tf.io.encode_jpeg(pixels))
    return folder


def named(folder):
    paths = sorted(map(str, folder.glob("*/*.jpg")))
    return tf.data.Dataset.from_tensor_slices((paths, np.arange(len(paths), dtype="float32") % 3))


def load(path, label):
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), [8, 8]) / 255, label


def augment(image, label):
    image = tf.image.random_flip_left_right(tf.image.random_crop(tf.image.resize(image, [9, 9]), [8, 8, 3]))
    return tf.image.random_brightness(image, 0.2), label


def classifier():
    model = keras.Sequential([keras.Input([8, 8, 3]), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.001), "mse")
    return model
