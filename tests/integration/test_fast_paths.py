"""Low-rank gradients, factors and XLA, against NumPy and plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import AllReduce
from tests.support.layouts import on_cpus


def power_sgd(gradients, steps):
    """The sum of the updates, if each replica's gradient is the same at every step."""
    directions = np.random.RandomState(0).randn(gradients.shape[2], 4)
    left_out, total = np.zeros_like(gradients), 0
    for _ in range(steps):
        wanted = gradients + left_out
        basis = np.linalg.qr(wanted.mean(0) @ directions).Q
        directions = wanted.mean(0).T @ basis
        left_out = wanted - basis @ basis.T @ wanted
        total += basis @ directions.T
    return total


def test_power_sgd_is_that_of_numpy_across_a_checkpoint(shared_runners, tmp_path):
    gradients = np.random.RandomState(1).randn(2, 300, 200)
    step = lambda w, g: keras.optimizers.SGD(1.0).apply([g], [w])
    creators = lambda: tf.Variable(tf.zeros([300, 200], "float64")), lambda context: gradients[context.rank]
    builder = AllReduce(compressor="PowerSGDCompressor")
    with TFTrainer(builder, step, *creators, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(3)
        trainer.save(tmp_path / "saved")
        assert max(trainer.profile(5).bytes_sent.values()) < gradients[0].nbytes / 20
        trainer.restore(tmp_path / "saved")
        trainer.train(3)
        np.testing.assert_allclose(-trainer.get_model().numpy(), power_sgd(gradients, 6), atol=1e-9)


class Factored(AllReduce):
    def build(self, graph_item, resource_spec):
        strategy = super().build(graph_item, resource_spec)
        for node in strategy.node_config:
            node.AllReduceSynchronizer.factors = True
        return strategy


def mlp(jit_compile):
    dense = lambda units, seed: keras.layers.Dense(units, "tanh", kernel_initializer=keras.initializers.HeNormal(seed))
    model = keras.Sequential([keras.Input([300]), dense(400, 1), dense(100, 2)])
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", jit_compile=jit_compile)
    return model


@pytest.mark.parametrize("jit_compile", [False, True])
def test_factors_give_the_weights_of_keras_in_fewer_bytes(shared_runners, jit_compile):
    random = np.random.RandomState(0)
    x, y = random.randn(8, 300).astype("float32"), random.randn(8, 100).astype("float32")
    alone = mlp(False)
    for _ in range(4):
        alone.train_on_batch(x, y)

    def data_creator(context):
        own = slice(0, 5) if context.rank == 0 else slice(5, 8)
        return tf.data.Dataset.from_tensors((x[own], y[own])).repeat()

    creators = lambda: mlp(jit_compile), data_creator
    with TFTrainer(Factored(), None, *creators, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(4)
        for own, wanted in zip(trainer.get_model().get_weights(), alone.get_weights(), strict=True):
            np.testing.assert_allclose(own, wanted, atol=1e-5)
        assert ("XLA" in str(trainer.explain())) == jit_compile
        assert max(trainer.profile(5).bytes_sent.values()) < 4 * alone.count_params() / 5
