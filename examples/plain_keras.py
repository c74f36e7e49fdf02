"""An ordinary Keras script, which knows nothing of a cluster. Run it on one with `autodist-ray run plain_keras.py`."""

import argparse

import keras
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

keras.utils.set_random_seed(0)
x = np.random.randn(4096, 20).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("float32")

model = keras.Sequential([keras.Input([20]), keras.layers.Dense(128, "relu"), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=128, epochs=options.epochs, verbose=2)
print(f"accuracy {model.evaluate(x, y, verbose=0)[1]:.3f}")
