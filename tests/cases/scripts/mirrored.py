"""A loop written for `MirroredStrategy`."""

import sys

import keras
import numpy as np
import tensorflow as tf


def main():
    keras.utils.set_random_seed(0)
    strategy = tf.distribute.MirroredStrategy()
    batch = 10 * strategy.num_replicas_in_sync
    x = np.random.randn(64, 5).astype("float32")
    y = np.int32(x.sum(axis=1) > 0)
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    training = strategy.experimental_distribute_dataset(rows.shuffle(64).batch(batch))
    testing = strategy.distribute_datasets_from_function(
        lambda context: rows.shard(context.num_input_pipelines, context.input_pipeline_id).batch(
            context.get_per_replica_batch_size(batch)
        )
    )
    with strategy.scope():
        hidden = keras.layers.Dense(8, "tanh", kernel_regularizer="l2"), keras.layers.BatchNormalization()
        model = keras.Sequential([keras.Input([5]), *hidden, keras.layers.Dense(2)])
        optimizer, accuracy = keras.optimizers.SGD(0.1, 0.9), keras.metrics.SparseCategoricalAccuracy()

    def on_a_replica(features, labels):
        with tf.GradientTape() as tape:
            logits = model(features, training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.nn.compute_average_loss(losses, global_batch_size=batch)
            loss += tf.nn.scale_regularization_loss(tf.add_n(model.losses))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        accuracy.update_state(labels, logits)
        return loss, losses

    @tf.function
    def step(iterator):
        loss, losses = strategy.run(on_a_replica, next(iterator))
        mean = strategy.reduce("mean", losses, axis=0)
        return strategy.reduce(tf.distribute.ReduceOp.SUM, loss, axis=None), mean, strategy.gather(losses, 0)

    @tf.function
    def predict(features):
        return strategy.experimental_local_results(strategy.run(model, (features,)))[0]

    results = []
    for _ in range(3):
        iterator = iter(training)
        for _ in range(7):
            results += step(iterator)
        results += [accuracy.result(), *(predict(features) for features, _ in testing)]
        accuracy.reset_state()
    return [*results, *model.get_weights()]


if __name__ == "__main__":
    np.savez(sys.argv[1], *main())
