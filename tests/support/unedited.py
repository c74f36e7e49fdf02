"""A Keras script that knows nothing of Ray. Its data waits at batch N if the folder that it is given has `at-N`."""

import sys
import time
from pathlib import Path

import keras
import numpy as np

STEPS, EPOCHS = 40, 3


def main(folder):
    def batches():
        chance = np.random.RandomState(0)
        for number in range(STEPS * EPOCHS):
            if (folder / f"at-{number}").exists():
                (folder / "reached").touch()
                while not (folder / "go").exists():
                    time.sleep(0.01)
            # Slowly until the fault, so that snapshots and saves fall before it.
            time.sleep(0.08 * (any(folder.glob("at-*")) and not (folder / "go").exists()))
            x = chance.randn(9, 5).astype("float32")
            yield x, np.tanh(x.sum(axis=1, keepdims=True))

    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)
    model = keras.Sequential([keras.Input([5]), *stack])
    model.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
    slower = keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=100)
    history = model.fit(batches(), epochs=EPOCHS, steps_per_epoch=STEPS, callbacks=[slower], shuffle=False, verbose=0)
    np.savez(folder / "result", history.history["loss"], *model.get_weights())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
