"""Seeded `tf.random` ops give TensorFlow's own numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.strategy import AllReduce
from tests.support.alone import assert_as_alone, assert_close, block, outcome, rows
from tests.support.joined import assert_equals_keras, batched
from tests.support.layouts import on_cpus
from tests.support.threads import losing
from tests.unit.test_own_loops import X, Y, learner, on_the_hosts

pytestmark = pytest.mark.usefixtures("threads")


def sampled(x, seed=None):
    return tf.cast(tf.random.categorical(x, 3, seed=seed), tf.float32)


def noisy_model(noise, **options):
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Lambda(lambda x: x + noise(x), (3,)), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    return model


def normal(x):
    return tf.random.normal(tf.shape(x), seed=3)


@pytest.mark.versions
def test_a_new_seed_starts_every_stream_again():
    def program(random):
        model, _, learn = learner()
        noise = lambda x: tf.random.normal(tf.shape(x)) + sampled(x) + tf.random.gamma(tf.shape(x), 1.0)
        step, losses = tf.function(lambda x, y: learn(x + noise(x), y)), []
        for epoch in (0, 1, 1):
            tf.random.set_seed(epoch)
            losses += [step(X, Y) for _ in range(2)]
        return losses, model

    on_the_hosts(program)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_short_last_batch_and_a_callback_that_seeds(steps_per_execution):
    def program(random):
        model = noisy_model(normal, steps_per_execution=steps_per_execution)
        seeding = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 2 and tf.random.set_seed(5))
        return model.fit(*rows(), 6, epochs=3, shuffle=False, callbacks=[seeding], verbose=0).history, model

    assert_as_alone(program)


def test_any_number_of_ops_have_streams_of_their_own():
    def program(random):
        model, _, learn = learner()
        step = tf.function(lambda x, y: learn(x + tf.add_n([tf.random.normal([3]) for _ in range(130)]) / 9, y))
        return [step(X, Y) for _ in range(2)], model

    on_the_hosts(program)


def test_ops_with_no_stateless_twin_run_once_each_on_a_kernel_of_its_own():
    def program(random):
        model, _, learn = learner()
        noise = lambda x: sampled(x, 1) - sampled(2 * x, 1) + tf.random.poisson([3], 2.0, seed=1)
        step = tf.function(lambda x, y: learn(tf.random.shuffle(x + noise(x), seed=2), y))
        return [[step(X, Y), tf.random.poisson([3], 2.0, seed=1)] for _ in range(3)], model

    on_the_hosts(program)


def test_a_stream_that_began_before_the_block_goes_on(caplog):
    def made():
        keras.utils.set_random_seed(0)
        model, _, learn = learner()
        step = tf.function(lambda x, y: learn(x + normal(x), y))
        step(X, Y)
        return lambda: [np.array(step(X, Y)), *model.get_weights()]

    expected, going_on = made()(), made()
    with block():
        np.testing.assert_allclose(going_on()[0], expected[0], rtol=1e-5)
    assert "have drawn before the block" in caplog.text


def test_a_lost_runner_changes_no_draw():
    def program(random):
        model = noisy_model(lambda x: normal(x) + sampled(x, 1))
        return model.fit(*rows(), 6, epochs=2, shuffle=False, verbose=0).history, model

    expected = outcome(program)
    with block(), losing(lambda number: number == 6):
        assert_close(outcome(program), expected)


def test_a_trainer_draws_what_keras_does_and_goes_on_from_a_checkpoint(tmp_path):
    creator = lambda: noisy_model(lambda x: normal(x) + sampled(tf.zeros_like(x), 1))
    assert_equals_keras(creator, rows(32))
    with TFTrainer(AllReduce(), None, creator, lambda: batched(rows(32), 4), scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(3)
        saved = trainer.save(tmp_path)
        trainer.train(3)
        unbroken = trainer.get_model().get_weights()
        trainer.restore(saved)
        trainer.train(3)
        np.testing.assert_equal(trainer.get_model().get_weights(), unbroken)
