"""An embedding whose words repeat in a batch trains as under Keras alone, which squares each repeat by itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.strategy import PS, AllReduce, Auto, FullySharded, Parallax, PartitionedPS, RandomAxisPartitionAR
from tests.cases.text import Text, sharded, text, with_three_lookups
from tests.support.alone import assert_as_alone, assert_close, block, exchanged, outcome
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("threads")
kinds = keras.optimizers


class Halved(kinds.Adagrad):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


def with_a_replaced_method():
    optimizer = kinds.Adagrad(0.1)
    step = optimizer.update_step
    optimizer.update_step = lambda *given: step(*given)
    return optimizer


OPTIMIZERS = {
    "Adam": lambda: kinds.Adam(0.01),
    "RMSprop": lambda: kinds.RMSprop(0.01),
    "SGD with clipvalue": lambda: kinds.SGD(0.1, clipvalue=0.05),
    "a replaced method": with_a_replaced_method,
    "Adagrad": lambda: kinds.Adagrad(0.1),
    "AdamW with amsgrad": lambda: kinds.AdamW(0.01, 0.1, amsgrad=True),
    "SGD with momentum": lambda: kinds.SGD(0.001, 0.9, nesterov=True),
    "accumulation": lambda: kinds.Adam(0.01, gradient_accumulation_steps=2, clipnorm=0.1),
    "a loss scale": lambda: kinds.LossScaleOptimizer(kinds.Adam(0.01), 4.0),
    "a subclass": lambda: Halved(0.1),
    **{name: getattr(kinds, name) for name in "Adadelta Adafactor Adamax Ftrl Lamb Lion Nadam".split()},
}


@pytest.mark.versions
@pytest.mark.parametrize("name", quick(list(OPTIMIZERS), "Adam", "RMSprop"))
def test_every_optimizer_treats_repeated_rows_as_it_does_alone(name):
    assert_as_alone(text(OPTIMIZERS[name]))


LAYOUTS = [
    (PartitionedPS(), (1, 2), {"clipnorm": 0.1}),
    (RandomAxisPartitionAR(), (2, 1), {"global_clipnorm": 0.1}),
    (PartitionedPS(), (2, 2, 0), {"global_clipnorm": 0.1}),
    (PS(), (1, 2), {"clipvalue": 0.05}),
    (Parallax(), (1, 2), {}),
    (AllReduce(), (1,), {}),
    (AllReduce(), (2, 2), {"clipnorm": 0.1}),
    (AllReduce(), (1, 1), {"global_clipnorm": 0.1}),
]


@pytest.mark.parametrize(("builder", "counts", "options"), quick(LAYOUTS, LAYOUTS[0]))
def test_every_strategy_keeps_repeated_rows_apart(builder, counts, options):
    assert_as_alone(text(lambda: kinds.Adagrad(0.1, **options)), builder, counts)


def test_a_loop_of_ones_own_may_clip_the_rows_itself():
    def program(random):
        model, optimizer = Text(), kinds.Adam(0.01)

        @tf.function
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(ids) - 1) ** 2)
            gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.5)
            optimizer.apply(gradients, model.trainable_weights)
            return norm

        model(np.zeros((1, 5), "int64"))
        return [step(random.randint(4, size=(7, 5))) for _ in range(4)], model, optimizer.variables

    assert_as_alone(program)


@pytest.mark.versions
@pytest.mark.parametrize("lookups", quick([1, 2], 2))
def test_a_sharded_embedding_agrees_with_itself_alone_and_gathers_nothing(lookups):
    def program(random):
        model, ids, y = sharded(random, lookups)
        return model.fit(ids, y, 7, 2, verbose=0).history, model

    expected = outcome(program)
    with block(Parallax()) as run:
        assert_close(outcome(program), expected)
    assert not exchanged(run, "rows")


SHARDED_LAYOUTS = [
    *LAYOUTS,
    (FullySharded(min_bytes=0), (2, 1), {"clipnorm": 0.1}),
    (Auto(), (1, 1), {}),
]


@pytest.mark.parametrize(("builder", "counts", "options"), quick(SHARDED_LAYOUTS, SHARDED_LAYOUTS[0]))
def test_every_strategy_keeps_the_lookups_of_a_sharded_embedding_apart(builder, counts, options):
    assert_as_alone(with_three_lookups(lambda: kinds.Adagrad(0.1, **options)), builder, counts)


@pytest.mark.long
@pytest.mark.parametrize("name", ["Adam", "SGD with clipvalue", "SGD with momentum", "accumulation", "a loss scale"])
def test_optimizers_treat_the_lookups_of_a_sharded_embedding_as_they_do_alone(name):
    assert_as_alone(with_three_lookups(OPTIMIZERS[name]), PartitionedPS())


@pytest.mark.long
@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"jit_compile": True}])
def test_a_sharded_embedding_alone_sums_repeats_in_every_mode(options):
    def program(random, **options):
        model, ids, y = sharded(random, **options)
        return model.fit(ids, y, 7, 2, verbose=0).history, model.weights

    assert_close(outcome(lambda random: program(random, **options)), outcome(program))


@pytest.mark.long
@pytest.mark.parametrize("lookups", [1, 2])
@pytest.mark.parametrize("clips", [False, True])
def test_a_sharded_embedding_in_a_loop_of_its_own(clips, lookups):
    def program(random):
        model, ids, y = sharded(random, lookups)

        @tf.function
        def step(ids, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(ids) - y) ** 2)
            gradients = tape.gradient(loss, model.trainable_weights)
            gradients = tf.clip_by_global_norm(gradients, 0.1)[0] if clips else gradients
            model.optimizer.apply(gradients, model.trainable_weights)

        step(ids, y), step(ids, y)
        return model.weights

    assert_as_alone(program, Parallax())
