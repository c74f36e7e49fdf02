"""Fine-tunes a small pretrained keras-hub model to tell which part of Python's library a docstring is from.

Run it with `make hub-example`. Only the driver downloads the model.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import autodist_ray

PACKAGES = ("asyncio", "email", "logging", "unittest")


def docstrings(package):
    library = Path(sysconfig.get_paths()["stdlib"])
    trees = [ast.parse(path.read_bytes()) for path in sorted((library / package).glob("*.py"))]
    functions = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return sorted({" ".join(text.split()) for text in map(ast.get_docstring, functions) if text})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="hf://sentence-transformers/all-MiniLM-L6-v2", help="or a local folder")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    pairs = [(text, label) for label, package in enumerate(PACKAGES) for text in docstrings(package)]
    texts, labels = zip(*(pairs[at] for at in np.random.permutation(len(pairs))))
    data = tf.data.Dataset.from_tensor_slices((list(texts), list(labels)))
    held_out, training = data.take(160).batch(32), data.skip(160).shuffle(len(pairs)).batch(32)

    model = keras_hub.models.TextClassifier.from_preset(options.preset, num_classes=len(PACKAGES))
    model.preprocessor.sequence_length = 32
    model.compile(keras.optimizers.AdamW(1e-4), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])

    with autodist_ray.distribute():
        print("accuracy before", model.evaluate(held_out, verbose=0)[1])
        model.fit(training, epochs=options.epochs, shuffle=False)
        print("accuracy after", model.evaluate(held_out, verbose=0)[1])
        question = "Wait until the coroutine is done, or cancel it."
        print(question, "->", PACKAGES[model.predict([question], verbose=0).argmax()])


if __name__ == "__main__":
    main()
