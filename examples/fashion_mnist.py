"""An MLP on Fashion-MNIST, with a step of your own. The data travels with the code, so hosts need no disk."""

import argparse
import os

import fashion_data
import keras
import ray
import tensorflow as tf

from autodist_ray import TFTrainer, strategy


def model_creator():
    return fashion_data.mlp(), keras.optimizers.Adam(1e-3)


def data_creator(config):
    images, labels = config["train"]
    order = tf.data.Dataset.range(len(labels)).shuffle(len(labels)).batch(64)
    return order.map(lambda rows: (tf.gather(images, rows), tf.gather(labels, rows)))


def test_data_creator(config):
    return tf.data.Dataset.from_tensor_slices(config["test"]).batch(500)


def evaluate(model, optimizer, batch):
    images, labels = batch
    logits = model(images)
    return {
        "loss": tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)),
        "accuracy": tf.reduce_mean(keras.metrics.sparse_categorical_accuracy(labels, logits)),
    }


def train_step(model, optimizer, batch):
    with tf.GradientTape() as tape:
        metrics = evaluate(model, optimizer, batch)
    optimizer.apply(tape.gradient(metrics["loss"], model.trainable_weights), model.trainable_weights)
    return metrics


def train(builder, data, epochs, scaling_config):
    """Returns the test accuracy after the last epoch."""
    slow_down = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3 * (1 - epoch / epochs))
    with TFTrainer(
        builder,
        train_step,
        model_creator,
        data_creator,
        config={"train": data[0], "test": data[1]},
        validation_step=evaluate,
        validation_data_creator=test_data_creator,
        scaling_config=scaling_config,
        seed=0,
    ) as trainer:
        return trainer.fit(epochs, callbacks=[slow_down]).metrics["val_accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="holds the four IDX files; default: download by Keras's loader")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--strategy", default="AllReduce", help="a builder of autodist_ray.strategy")
    parser.add_argument("--address", default=os.environ.get("RAY_ADDRESS"), help="of the Ray cluster")
    args = parser.parse_args()
    if args.address:
        ray.init(args.address)
    scaling = None if args.address else {"replicas_per_host": 2}
    accuracy = train(getattr(strategy, args.strategy)(), fashion_data.load(args.data_dir), args.epochs, scaling)
    print(f"test accuracy {accuracy:.4f}")
