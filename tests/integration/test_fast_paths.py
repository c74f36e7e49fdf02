"""Low-rank gradients, factors, XLA and joined lookups, against NumPy and plain Keras."""

import keras
import numpy as np
import pytest
import ray
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import PS, AllReduce
from tests.support.layouts import Factored, on_cpus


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


def test_a_step_that_loss_scaling_skips_leaves_nothing_behind_in_power_sgd(shared_runners):
    gradients = np.random.RandomState(1).randn(2, 300, 200).astype("float32")
    make = lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=2.0)

    def data_creator(context):
        own = gradients[context.rank]
        return tf.data.Dataset.from_tensor_slices([own * np.inf if context.rank else own, own, own, own])

    step = lambda w, optimizer, g: optimizer.apply([g], [w])
    creators = lambda: (keras.Variable(tf.zeros([300, 200])), make()), data_creator
    with TFTrainer(
        AllReduce(compressor="PowerSGDCompressor"), step, *creators, scaling_config=on_cpus(1, 1)
    ) as trainer:
        trainer.train(4)
        np.testing.assert_allclose(-trainer.get_model()[0].numpy(), power_sgd(gradients, 3), atol=1e-3)


def mlp(jit_compile):
    dense = lambda units, seed: keras.layers.Dense(units, "tanh", kernel_initializer=keras.initializers.HeNormal(seed))
    model = keras.Sequential([keras.Input([2, 300]), dense(400, 1), dense(100, 2)])
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", jit_compile=jit_compile)
    return model


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.long)])
def test_factors_give_the_weights_of_keras_in_fewer_bytes(shared_runners, jit_compile):
    """The replicas' batches differ in size, and one of them runs out first."""
    random = np.random.RandomState(0)
    x, y = random.randn(13, 2, 300).astype("float32"), random.randn(13, 2, 100).astype("float32")
    alone = mlp(False)
    for rows in [[0, 1, 2, 3, 4, 10, 11, 12], [5, 6, 7, 8, 9]] * 2:
        alone.train_on_batch(x[rows], y[rows])

    def data_creator(context):
        own = slice(0, 10) if context.rank == 0 else slice(10, 13)
        return tf.data.Dataset.from_tensor_slices((x[own], y[own])).batch(5)

    creators = lambda: mlp(jit_compile), data_creator
    with TFTrainer(Factored(), None, *creators, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.fit(epochs=2, verbose=False)
        for own, wanted in zip(trainer.get_model().get_weights(), alone.get_weights(), strict=True):
            np.testing.assert_allclose(own, wanted, atol=1e-5)
        assert ("XLA" in str(trainer.explain())) == jit_compile
        assert max(trainer.profile(5).bytes_sent.values()) < 4 * alone.count_params() / 5


def test_tables_on_owners_share_a_round_unless_one_leads_to_the_other(shared_runners):
    def model_creator():
        tables = [tf.Variable(np.random.RandomState(seed).rand(9, 2)) for seed in range(4)]
        return tables, keras.optimizers.SGD(0.01)

    def step(tables, optimizer, ids):
        with tf.GradientTape() as tape:
            rows = [tf.gather(table, ids + shift) for shift, table in enumerate(tables[:3])]
            rows.append(tf.gather(tables[3], tf.cast(8 * rows[0][:, 0], "int64")))
            loss = tf.reduce_sum(tf.reduce_prod(rows, 0))
        optimizer.apply(tape.gradient(loss, tables), tables)

    def count_rounds(runner):
        """Each later round trip for rows adds to a list that the runner keeps."""
        client, runner.rounds = runner._engine._replicas[0].links.client, []
        client.pull = lambda *given: runner.rounds.append(1) or type(client).pull(client, *given)

    ids, alone = np.array([0, 5, 5, 2]), model_creator()
    for _ in range(3):
        step(*alone, ids)
    with TFTrainer(PS(), step, model_creator, lambda: ids, scaling_config=on_cpus(1, 1)) as trainer:
        runners = trainer._supervisor.run.team.runners
        ray.get([runner.__ray_call__.remote(count_rounds) for runner in runners])
        trainer.train(3)
        assert ray.get([runner.__ray_call__.remote(lambda own: len(own.rounds)) for runner in runners]) == [3 * 2] * 2
        np.testing.assert_allclose(trainer.get_model()[0], alone[0], atol=1e-9)


def test_fused_normalization_beside_a_loss_of_the_whole_batch(shared_runners):
    random = np.random.RandomState(0)
    x, y = (
        np.float32(random.randn(2, 4, 5, 3) + np.reshape([2, -1], (2, 1, 1, 1))),
        np.float32(random.randn(2, 4, 5, 3)),
    )

    def model_creator():
        model = keras.Sequential([keras.Input([5, 3]), keras.layers.BatchNormalization(momentum=0.5)])
        loss = lambda wanted, got: tf.reduce_sum(tf.square(tf.reduce_mean(wanted * got, (0, 1), keepdims=True) - 1))
        model.compile(keras.optimizers.SGD(0.5), loss)
        return model

    alone = model_creator()
    for _ in range(3):
        alone.train_on_batch(np.concatenate(x), np.concatenate(y))
    data_creator = lambda context: tf.data.Dataset.from_tensors((x[context.rank], y[context.rank])).repeat()
    with TFTrainer(AllReduce(), None, model_creator, data_creator, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(3)
        np.testing.assert_allclose(trainer.get_model().get_weights(), alone.get_weights(), atol=1e-5)
