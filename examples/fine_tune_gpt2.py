"""Fine-tunes all of GPT-2 on the docstrings of Python's library, with no replica holding the whole model.

Run it with `make gpt2-example`. Only the driver downloads the model, which is about 550 MB.
"""

import argparse

import keras
import keras_hub
import tensorflow as tf
from fine_tune_text import PACKAGES, docstrings

import autodist_ray
from autodist_ray.strategy import FullySharded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="hf://openai-community/gpt2", help="or a local folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--weights", help="where to save the result, as a .weights.h5 file")
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    texts = [text for package in PACKAGES for text in docstrings(package)]
    data = tf.data.Dataset.from_tensor_slices(texts).shuffle(len(texts), reshuffle_each_iteration=False).batch(4)
    held_out, training = data.take(4), data.skip(4).take(options.steps)

    # With no cluster running, this makes two replicas here. On a cluster, leave scaling_config out.
    with autodist_ray.distribute(FullySharded(), scaling_config={"num_hosts": 1, "replicas_per_host": 2}) as run:
        # A model that is loaded inside the block is never whole in the driver's memory either.
        model = keras_hub.models.CausalLM.from_preset(options.preset)
        model.preprocessor.sequence_length = 32
        model.compile(keras.optimizers.AdamW(5e-5), keras.losses.SparseCategoricalCrossentropy(True))
        print("loss before", model.evaluate(held_out, return_dict=True, verbose=0)["loss"])
        model.fit(training, shuffle=False)
        print("loss after", model.evaluate(held_out, return_dict=True, verbose=0)["loss"])
        if options.weights:
            model.save_weights(options.weights)
    print(run.explain())


if __name__ == "__main__":
    main()
