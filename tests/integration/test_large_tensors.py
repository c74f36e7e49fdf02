"""One process's weights at sizes that take every path: one round and two, copied and not, one piece and several."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import TFTrainer, strategy
from tests.support import replicas
from tests.support.layouts import on_cpus
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("shared_runners")
STEPS, BATCH, IDS, WORDS = 3, 16, 64, 5000


def network(width, policy="float32"):
    """At a width of 2,200 the kernels have 0.1, 0.5 and 18 MiB, so a quarter of the last is over a 4 MiB piece."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input([IDS], dtype="int32"),
            layers.Embedding(WORDS, 96, dtype=policy),
            layers.GlobalMaxPooling1D(dtype=policy),
            *(layers.Dense(units, "tanh", dtype=policy) for units in (64, width, width, 12)),
            layers.Identity(dtype="float32"),
        ]
    )


def rows(count):
    random = np.random.RandomState(0)
    return random.randint(WORDS, size=(count, IDS)), random.randn(count, 12).astype("float32")


def batched(count, size):
    return tf.data.Dataset.from_tensor_slices(rows(count)).batch(size)


def compiled(context=None):
    model = network(2200)
    model.compile(keras.optimizers.SGD(0.2, momentum=0.5), "mse")
    if context:
        replicas.watch(context, model.weights)
    return model


@functools.cache
def keras_weights(size):
    model = compiled()
    model.fit(batched(STEPS * BATCH * size - 5, BATCH * size), shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize(
    ("builder", "counts"),
    [
        (strategy.AllReduce(), (2, 1)),
        pytest.param(strategy.AllReduce(), (2, 2), marks=pytest.mark.long),
        pytest.param(strategy.PartitionedPS(), (2, 1), marks=pytest.mark.long),
        pytest.param(strategy.Parallax(), (2, 2), marks=pytest.mark.long),
    ],
    ids=repr,
)
def test_large_tensors_equal_keras_on_every_replica(builder, counts):
    data_creator = lambda: batched(STEPS * BATCH * sum(counts) - 5, BATCH)
    with TFTrainer(builder, None, compiled, data_creator, scaling_config=on_cpus(*counts)) as trainer:
        trainer.train(STEPS)
        model = trainer.get_model()
        replicas.assert_all_hold(trainer, model.weights)
    for ours, theirs, start in zip(model.get_weights(), keras_weights(sum(counts)), compiled().get_weights()):
        assert np.abs(theirs - start).max() > 1e-4
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("builder", "policy"),
    [(strategy.AllReduce(), "mixed_float16"), *quick([(strategy.PartitionedPS(), "mixed_bfloat16")])],
)
def test_a_mixed_precision_policy(builder, policy):
    """Half-width sums depend on how rows are batched, so the one process takes the replicas' batches one by one."""

    def model_creator(context=None):
        model = network(300, policy)
        if context:
            replicas.watch(context, model.weights)
        return model, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.2), initial_scale=128.0)

    def gradients(model, optimizer, batch):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean(tf.square(model(batch[0]) - batch[1])))
        return tape.gradient(loss, model.weights)

    def step(model, optimizer, batch):
        optimizer.apply(gradients(model, optimizer, batch), model.weights)

    data_creator = lambda: batched(3 * STEPS * BATCH, BATCH)
    with TFTrainer(builder, step, model_creator, data_creator, scaling_config=on_cpus(2, 1)) as trainer:
        trainer.train(STEPS)
        model, _ = trainer.get_model()
        replicas.assert_all_hold(trainer, model.weights)
    (alone, optimizer), batches = model_creator(), iter(data_creator())
    optimizer.build(alone.weights)
    # A graph, as in Keras: on some processors it fuses half-width ops, which then round otherwise.
    traced = tf.function(lambda batch: gradients(alone, optimizer, batch))
    for _ in range(STEPS):
        each = [traced(next(batches)) for _ in range(3)]
        optimizer.apply([sum(map(tf.convert_to_tensor, terms)) / 3 for terms in zip(*each)], alone.weights)
    for ours, theirs, start in zip(model.get_weights(), alone.get_weights(), network(300).get_weights()):
        assert np.abs(theirs - start).max() > 5e-5
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
