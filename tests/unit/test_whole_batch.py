"""What a step that is traced for the whole batch offers and refuses, beside the answer of Keras alone."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from safetensors.numpy import load_file

from autodist_ray import TFTrainer, strategy
from autodist_ray.driver.distribute.input import epoch_iterator
from autodist_ray.errors import ConfigError, UnsupportedError
from autodist_ray.strategy import PS, AllReduce, Auto, GraphItem, ResourceSpec, StepCosts, VariableSpec, estimate
from tests.cases import scenarios
from tests.support.alone import (
    assert_as_alone,
    assert_close,
    block,
    exchanged,
    op_determinism,
    outcome,
    regression,
    rows,
)
from tests.support.cluster import ROOT
from tests.support.joined import assert_equals_keras, batched
from tests.support.layouts import BUILDERS, on_cpus
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("threads")
RANDOM = np.random.RandomState(0)
X, Y = RANDOM.randn(29, 5).astype("float32"), RANDOM.randn(29, 4).astype("float32")


def stacked(*middle, loss="mse", **options):
    model = keras.Sequential([keras.Input([5]), layers.Dense(8, "tanh"), *middle, layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.05, 0.5), loss, **options)
    return model


def start(model_creator, data_creator, builder=None, **options):
    return TFTrainer(builder or AllReduce(), None, model_creator, data_creator, scaling_config=on_cpus(1, 1), **options)


def everything(random):
    ids, targets = random.randint(1, 50, (26, 3)), random.randn(26, 4).astype("float32")
    stack = [layers.Embedding(50, 4), layers.Flatten(), layers.Dense(8, "tanh"), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input([3], dtype="int64"), *stack, layers.Dropout(0.2), layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.05, 0.5), scenarios.in_batch_negatives)
    return model, model.fit(ids, targets, batch_size=13, epochs=2, verbose=0).history


@pytest.mark.parametrize("builder", quick([*BUILDERS, "Auto"], "AllReduce", "Parallax", "PartitionedAR"))
def test_every_builder_gives_the_same_answer(builder):
    assert_as_alone(everything, getattr(strategy, builder)())


@pytest.mark.parametrize("builder", quick([*BUILDERS, "Auto"], "PS", "Parallax"))
def test_every_builder_gives_that_answer_on_one_replica(builder):
    assert_as_alone(everything, getattr(strategy, builder)(), counts=(1,))


@pytest.mark.long
@pytest.mark.parametrize("options", [{"staleness": 2}, {"sync": False}], ids=str)
def test_one_replica_that_need_not_wait_takes_a_step_of_the_right_size(options):
    def program(random):
        model = stacked()
        return model.fit(X, Y, 29, verbose=0).history, model

    assert_as_alone(program, PS(**options), counts=(1,))


@pytest.mark.long
def test_a_trainer_of_one_replica_with_an_owner_gives_keras_answer():
    assert_equals_keras(stacked, (X, Y), PS(), counts=(1,))


def test_under_op_determinism_no_bit_of_the_logs_follows_the_length_of_chunks(monkeypatch):
    def program(random):
        model = stacked(metrics=["mae"])
        return model, model.fit(X, Y, 3, epochs=3, validation_data=(X, Y), verbose=0).history

    found = []
    for steps in (1, 100):
        monkeypatch.setattr(epoch_iterator, "_MAX_STEPS", steps)
        with op_determinism(), block():
            found.append(outcome(program))
    assert_close(*found, tolerance=0)
    assert_close(found[0], outcome(program))


def test_xla_and_factors_give_the_same_answer():
    class WithFactors(AllReduce):
        def build(self, graph_item, resource_spec):
            made = super().build(graph_item, resource_spec)
            made.graph_config.xla = True
            for node in made.node_config:
                node.AllReduceSynchronizer.factors = "kernel" in node.var_name
            return made

    assert_as_alone(everything, WithFactors())


@pytest.mark.long
def test_masked_statistics_and_recurrent_dropout():
    def program(random):
        ids = random.randint(1, 9, (20, 6)) * (np.arange(6) < random.randint(1, 7, (20, 1)))
        recurrent = layers.GRU(3, dropout=0.2, recurrent_dropout=0.3)
        model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization(), recurrent])
        model.compile(keras.optimizers.SGD(0.05), "mse")
        return model, model.fit(ids, random.randn(20, 3), batch_size=10, epochs=2, verbose=0).history

    assert_as_alone(program)


def test_shuffled_rows_come_in_the_order_of_keras():
    def program(random):
        seen, model = [], regression()
        record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs["loss"]))
        model.fit(*rows(40), batch_size=5, epochs=3, shuffle=True, callbacks=[record], verbose=0)
        return seen, np.random.rand()

    assert_as_alone(program)


def test_a_contrastive_model_sends_its_embeddings_and_explains_where():
    def loss(_, z):
        return scenarios.in_batch_negatives(z[:, :2], z[:, 2:])

    model = stacked(layers.BatchNormalization(), loss=loss)
    with block(Auto(), (1, 1)) as distribution:
        assert "No model" in distribution.explain()
        model.fit(X[:20], Y[:20], batch_size=20, verbose=0)
    # A replica's 10 rows of one tower. Its inputs would be 200 B.
    assert set(exchanged(distribution, "rows").values()) == {"80 B"}
    assert list(exchanged(distribution, "statistics").values()) == ["96 B"]
    assert f"{__file__}:{inspect.getsourcelines(loss)[1] + 1}" in distribution.explain()


def test_a_model_with_nothing_across_rows_exchanges_nothing():
    with block() as distribution:
        stacked(layers.Dropout(0.5), metrics=["mae"]).fit(X, Y, verbose=0)
    assert "dense" in distribution.explain() and "Exchanges" not in distribution.explain()


def test_the_cost_model_counts_exchanges():
    variables = GraphItem([VariableSpec("w:0", [10], "float32")])
    hosts = ResourceSpec.from_dict({"nodes": [{"address": "a", "chief": True}, {"address": "b"}]})
    cost = lambda *sent: estimate(AllReduce().build(variables, hosts), variables, hosts, step=StepCosts(exchanges=sent))
    assert cost().step_s < cost(8).step_s < cost(8, 8).step_s < cost(10**7).step_s
    assert cost(300, 700).bytes_sent["a"] == cost().bytes_sent["a"] + 1000


@pytest.mark.parametrize("settings", [{}, {"axis": 1}])
def test_local_statistics_are_those_of_each_replicas_rows(settings):
    x, y = RANDOM.randn(12, 3, 2).astype("float32"), RANDOM.randn(12, 3, 2).astype("float32")
    model = keras.Sequential([keras.Input([3, 2]), layers.Dense(2, "tanh"), layers.BatchNormalization(**settings)])
    alone, halves = keras.models.clone_model(model), []
    for half in (slice(6), slice(6, 12)):
        alone.set_weights(model.get_weights())
        alone.compile(keras.optimizers.SGD(0.1), "mse")
        alone.train_on_batch(x[half], y[half])
        halves.append(alone.get_weights())
    model.compile(keras.optimizers.SGD(0.1), "mse")
    with block(counts=(1, 1), batch_statistics="local") as distribution:
        model.fit(x, y, batch_size=12, shuffle=False, verbose=0)
    for ours, first, second in zip(model.get_weights(), *halves, strict=True):
        np.testing.assert_allclose(ours, (first + second) / 2, atol=1e-5)
    assert "Exchanges" not in distribution.explain()


def test_unknown_statistics_are_refused():
    with pytest.raises(ConfigError, match="batch_statistics.*global.*local"), block(batch_statistics="synced"):
        pass


def test_a_trainers_model_sees_the_joined_batch():
    middle = lambda: [layers.BatchNormalization(), layers.Dropout(0.3)]
    assert_equals_keras(lambda: stacked(*middle(), loss=scenarios.in_batch_negatives), (X, Y), validation=(X, Y))


def test_a_trainers_replicas_may_pad_to_their_own_lengths():
    def model_creator():
        stack = [layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization(), layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input([None], dtype="int64"), *stack])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    ids = RANDOM.randint(1, 9, (8, 5)) * (np.arange(5) < np.repeat([3, 5], 4)[:, None])
    own = [(ids[:4, :3], Y[:4]), (ids[4:], Y[4:8])]
    with start(model_creator, lambda context: tf.data.Dataset.from_tensors(own[context.rank])) as trainer:
        alone = trainer.get_model()
        trainer.train(2)
        weights = trainer.get_model().get_weights()
    alone.fit(ids, Y[:8], epochs=2, shuffle=False, verbose=0)
    for ours, theirs in zip(weights, alone.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_batches_that_cannot_be_joined_still_train_and_say_so(caplog):
    def model_creator():
        return stacked(layers.Lambda(lambda x: x + tf.fill((4, 8), 0.1), (8,)))

    with start(model_creator, lambda: batched((X[:24], Y[:24]), 4)) as trainer:
        alone = stacked(layers.Lambda(lambda x: x + 0.1))
        alone.set_weights(trainer.get_model().get_weights())
        trainer.fit(verbose=False)
        weights = trainer.get_model().get_weights()
    alone.fit(X[:24], Y[:24], batch_size=8, shuffle=False, verbose=0)
    for ours, theirs in zip(weights, alone.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert "cannot be joined" in caplog.text


def test_under_staleness_a_replicas_rows_are_the_batch():
    model_creator = lambda: stacked(layers.BatchNormalization(momentum=0.0))
    with start(model_creator, lambda: batched((X, Y), 4), PS(staleness=1)) as trainer:
        hidden = trainer.get_model().layers[0](X[:8]).numpy().reshape(2, 4, 8)
        trainer.train()
        assert "Exchanges" not in trainer.explain()
        variance = trainer.get_model().layers[1].moving_variance.numpy()
    np.testing.assert_allclose(variance, hidden.var(axis=1).mean(axis=0), atol=1e-5)


def test_replicas_whose_steps_differ_are_refused():
    def model_creator(context):
        rank = context.rank
        return stacked(layers.Lambda(lambda x: x * (1.0 + rank), name="by_rank"))

    with pytest.raises(UnsupportedError, match="by_rank"):
        start(model_creator, lambda: batched((X, Y), 4))


@pytest.mark.parametrize("counts", [(1, 1), (2, 1)])
def test_a_checkpoint_with_statistics_for_each_replica_opens_as_their_mean(counts):
    def model_creator():
        stack = [layers.Dense(2), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.2), layers.Dense(1)]
        model = keras.Sequential([keras.Input([3]), *stack])
        model.compile("sgd", "mse", metrics=["mae"])
        return model

    folder, (x, y) = ROOT / "tests/data/checkpoint-v1-replicas", rows(60)
    saved = {key: value for part in folder.glob("*.safetensors") for key, value in load_file(part).items()}
    with TFTrainer(
        AllReduce(), None, model_creator, lambda: batched((x, y), 4), scaling_config=on_cpus(*counts)
    ) as trainer:
        trainer.restore(folder)
        alone = trainer.get_model()
        for position, variable in enumerate(alone.variables):
            if position in (4, 5):
                own = [saved[f"replica/{rank}/model/{position}@0"] for rank in range(2)]
                assert not np.allclose(*own)
                np.testing.assert_allclose(variable.numpy(), np.mean(own, axis=0), atol=1e-7)
            else:
                np.testing.assert_array_equal(variable.numpy(), saved[f"model/{position}@0"])
        trainer.train()
        weights, taken = trainer.get_model().get_weights(), slice(16, 16 + 4 * sum(counts))
    alone.train_on_batch(x[taken], y[taken])
    for ours, theirs in zip(weights, alone.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
