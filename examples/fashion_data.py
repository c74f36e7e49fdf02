"""Loads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017) on the driver."""

import gzip
from pathlib import Path

import keras
import numpy as np


def load(folder=None):
    """(images, labels) for training and for testing: from the four IDX files in `folder`, else by Keras's loader."""
    if folder is None:
        return keras.datasets.fashion_mnist.load_data()

    def read(name, header_bytes):
        return np.frombuffer(
            gzip.decompress(Path(folder, f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header_bytes
        )

    return tuple(
        (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28), read(f"{part}-labels-idx1", 8))
        for part in ("train", "t10k")
    )


def mlp():
    layers = keras.layers
    hidden = [layers.Dense(width, "relu") for width in (256, 128, 100)]
    return keras.Sequential(
        [keras.Input((28, 28)), layers.Rescaling(1 / 255), layers.Flatten(), *hidden, layers.Dense(10)]
    )
