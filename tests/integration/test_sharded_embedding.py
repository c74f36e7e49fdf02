"""`ShardedEmbedding` on a cluster, against the same layer in plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ray import cloudpickle

from autodist_ray import Predictor, TFTrainer
from autodist_ray.checkpoint import mapped
from autodist_ray.errors import StrategyError, UnsupportedError
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.strategy import PS, AllReduce, Auto, PartitionedPS, RandomAxisPartitionAR, UnevenPartitionedPS
from tests.support.alone import assert_as_alone
from tests.support.layouts import on_cpus
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("shared_runners")


def bags():
    """Dense, ragged and sparse ids of 24 rows, none of them twice, since Keras alone does not sum repeated rows."""
    ids = np.random.RandomState(1).permutation(np.arange(1, 3000))[:216].reshape(3, 24, 3)
    ragged = tf.RaggedTensor.from_tensor(ids[1], np.arange(24) % 4)
    return ids[0], ragged, tf.sparse.from_dense(ids[2])


class Bags(keras.Model):
    """Its table is built by the first step."""

    def __init__(self, optimizer):
        super().__init__()
        self.table, self.head = ShardedEmbedding(3000, 4, seed=1), keras.layers.Dense(1, kernel_initializer="ones")
        self.compile(optimizer, "mse")

    def call(self, inputs):
        return self.head(sum(tf.reduce_sum(self.table(ids), 1) for ids in inputs))


def bag_batches(size):
    return tf.data.Dataset.from_tensor_slices((bags(), np.linspace(-1, 1, 24, dtype="float32"))).batch(size)


@pytest.mark.parametrize(
    ("builder", "counts"),
    [(Auto(), (1, 1)), *quick([(UnevenPartitionedPS(), (2, 1, 0)), (RandomAxisPartitionAR(), (1, 1))])],
)
def test_every_layout_gives_the_model_of_plain_keras(builder, counts):
    creator = lambda: Bags(keras.optimizers.Adam(0.05))
    alone = creator()
    alone.fit(bag_batches(4 * sum(counts)), epochs=2, verbose=0)
    with TFTrainer(builder, None, creator, lambda: bag_batches(4), scaling_config=on_cpus(*counts)) as trainer:
        seen = []
        record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(record.model.get_weights()))
        trainer.fit(2, verbose=False, callbacks=[record])
        for weights in trainer.get_model().get_weights(), seen[-1]:
            for ours, theirs in zip(weights, alone.get_weights(), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("builder", [Auto(), AllReduce()])
def test_it_trains_under_distribute_from_the_weights_and_state_that_it_has(builder):
    def program(random):
        model = Bags(keras.optimizers.Adagrad(0.3))
        model.train_on_batch(*next(iter(bag_batches(5))))
        found = [model.fit(bag_batches(6), epochs=2, verbose=0).history, model.predict(bag_batches(6), verbose=0)]
        return model, found

    assert_as_alone(program, builder)


OPTIMIZERS = [
    lambda: keras.optimizers.AdamW(0.1, weight_decay=0.2, amsgrad=True),
    lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True, clipnorm=0.5),
    lambda: keras.optimizers.Ftrl(0.1, l1_regularization_strength=0.01),
    lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(0.1, momentum=0.5, centered=True), 1.0),
]


def lazy_tables():
    layers = [ShardedEmbedding(12, 3, "normal", seed=seed, sparse_updates=True) for seed in range(len(OPTIMIZERS))]
    for layer in layers:
        layer.build()
    return layers, [make() for make in OPTIMIZERS]


def lazy_step(layers, optimizers, ids):
    for layer, optimizer in zip(layers, optimizers):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(ids) - 1))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)


@pytest.mark.parametrize("builder", [PartitionedPS(), *quick([AllReduce(), PS(local_proxy_variable=True)])])
def test_sparse_updates_are_those_of_keras_with_the_other_rows_put_back(builder):
    ids, (layers, optimizers) = np.random.RandomState(0).randint(12, size=(5, 2, 3)), lazy_tables()
    for joined in ids.reshape(5, -1):
        for layer, optimizer in zip(layers, optimizers):
            optimizer.built or optimizer.build(layer.weights)
            by_row = [each for each in (*layer.weights, *optimizer.variables) if each.shape == (12, 3)]
            before = [each.numpy() for each in by_row]
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(layer(joined) - 1))
            optimizer.apply([tf.convert_to_tensor(tape.gradient(loss, layer.embeddings))], layer.weights)
            for variable, old in zip(by_row, before):
                variable.assign(np.where(np.isin(np.arange(12), joined)[:, None], variable.numpy(), old))
    data_creator = lambda context: tf.data.Dataset.from_tensor_slices(ids[:, context.rank])
    with TFTrainer(builder, lazy_step, lazy_tables, data_creator, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(5)
        for ours, theirs in zip(tf.nest.flatten(trainer.get_model()), [*layers, *optimizers], strict=True):
            for own, wanted in zip(ours.variables, theirs.variables, strict=True):
                np.testing.assert_allclose(own.numpy(), wanted.numpy(), atol=1e-5)


def one_table(rows, optimizer="adam", **options):
    model = keras.Sequential([keras.Input([], dtype="int64"), ShardedEmbedding(rows, 64, name="items", **options)])
    model.compile(optimizer, "mse")
    return model


def batch_of(rows):
    return lambda: tf.data.Dataset.from_tensors((np.arange(0, rows, rows // 8), np.ones([8, 64], "float32")))


def test_what_cannot_be_done_is_refused_by_name():
    start = lambda creator, rows: TFTrainer(Auto(), None, creator, batch_of(rows), scaling_config=on_cpus(1, 1))
    with pytest.raises(StrategyError, match="All hosts together need 7,324,219 MiB"):
        start(lambda: one_table(10**10, sparse_updates=True), 10**10)
    with pytest.raises(UnsupportedError, match="items/embeddings has sparse_updates=True, but use_ema"):
        start(lambda: one_table(16, keras.optimizers.Adam(use_ema=True), sparse_updates=True), 16)


@pytest.mark.long
def test_an_unseeded_table_is_saved_restored_on_other_hosts_and_served_from_its_files(tmp_path):
    rows = mapped.MAPPED_FROM_BYTES // 256 + 8
    creator, ids = lambda: one_table(rows, sparse_updates=True), np.arange(0, rows, rows // 16)
    with TFTrainer(Auto(), None, creator, batch_of(rows), scaling_config=on_cpus(1, 1, 0)) as trainer:
        assert trainer.strategy.node_config[0].partitioner == "3,1"
        trainer.train(2)
        saved, wanted = trainer.save(tmp_path), trainer.get_model().predict(ids, verbose=0)
        trainer.train(2)
        later = trainer.get_model().get_weights()
    with TFTrainer(PartitionedPS(), None, creator, batch_of(rows), scaling_config=on_cpus(1, 1)) as trainer:
        trainer.restore(saved)
        trainer.train(2)
        np.testing.assert_equal(trainer.get_model().get_weights(), later)
    sent = cloudpickle.dumps(Predictor(saved, creator))
    predictor = cloudpickle.loads(sent)
    np.testing.assert_equal(predictor.predict(ids), wanted)
    with open("/proc/self/maps") as maps:
        assert saved in maps.read()
    assert len(sent) < 100_000
