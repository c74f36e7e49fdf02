"""A function that only evaluates runs on the hosts while they have its weights, and gives what it gives alone."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.driver.supervisor import Supervisor
from autodist_ray.strategy import PS, Auto
from tests.support.alone import block, regression, rows
from tests.support.threads import losing
from tests.support.witness import on_the_hosts, witnessed

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
X, Y = rows(12)


def trained(model=None):
    model, optimizer = model or regression(), keras.optimizers.Adam(0.05)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return model, optimizer, step


def validated(random):
    model, optimizer, step = trained()
    error, worst, seen = keras.metrics.MeanAbsoluteError(), tf.Variable(-np.inf), []

    @tf.function
    def validate(x, y):
        predictions = model(x)
        error.update_state(y, predictions)
        worst.assign(tf.maximum(worst, tf.reduce_max(predictions)))
        return {"predictions": predictions, "steps": optimizer.iterations + 0}

    for _ in range(2):
        step(X, Y)
        seen += [validate(X, Y), validate(X[:2], Y[:2]), error.result(), worst.numpy()]
        error.reset_state()
    return seen, model


@pytest.mark.parametrize("builder", [None, pytest.param(PS(), marks=long), pytest.param(Auto(), marks=long)])
def test_a_validation_function_with_metrics_of_its_own(builder):
    seen = on_the_hosts(validated, builder)
    assert (seen.evaluations, seen.evaluations_on_driver, seen.programs) == (4, 0, 1)


@long
def test_a_lost_host_does_not_count_a_batch_twice():
    with losing(lambda number: number == 2, "answer"):
        assert on_the_hosts(validated).evaluations == 4


def test_no_weight_is_fetched_for_it():
    model, _, step = trained()
    with block():
        with mock.patch.object(Supervisor, "tensors", side_effect=AssertionError):
            step(X, Y)
            on_hosts = tf.function(model)(X)
        np.testing.assert_allclose(on_hosts, model(X), atol=1e-6)


@long
def test_what_it_writes_reaches_the_next_training_step():
    def program(random):
        layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model, _, step = trained(keras.Sequential([keras.Input([3]), *layers]))
        sample = tf.function(lambda x: model(x, training=True))
        return [[step(X, Y) or 0, sample(2 * X)] for _ in range(3)], model.variables

    assert on_the_hosts(program).evaluations == 3


@pytest.mark.parametrize(
    "why", ["seeded", *(pytest.param(each, marks=long) for each in ("one row", "changed", "tape"))]
)
def test_it_stays_on_the_driver(why):
    def program(random):
        model, _, step = trained()
        noise = (lambda x: tf.random.normal(x.shape)) if why == "seeded" else tf.zeros_like
        predict, x = tf.function(lambda x: model(x + noise(x))), tf.constant(X[:1] if why == "one row" else X)
        step(X, Y)
        seen = [predict(x)] if why == "seeded" else []
        if why == "changed":
            model.weights[0].assign(2 * model.weights[0])
        if why == "tape":
            with tf.GradientTape() as tape:
                predictions = predict(x)
            return seen, tape.gradient(predictions, model.weights)
        return seen, predict(x)

    assert not on_the_hosts(program).evaluations


@long
@pytest.mark.parametrize("takes_iterator", [False, True])
def test_its_error_is_tensorflows(takes_iterator):
    def program(random):
        model, _, step = trained()
        check = tf.function(lambda x: tf.debugging.check_numerics(model(next(x) if takes_iterator else x), "bad row"))
        batches = np.array([X, X * np.nan, 2 * X], "float32")
        given = [iter(tf.data.Dataset.from_tensor_slices(batches))] * 3 if takes_iterator else batches
        step(X, Y)
        first = check(given[0])
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad row"):
            check(given[1])
        step(X, Y)
        return first, check(given[2]), model

    assert on_the_hosts(program).evaluations == 1


@long
def test_a_callbacks_function_runs_beside_the_fit():
    def program(random):
        model, seen = regression("adam"), []
        score = tf.function(lambda x, y: tf.reduce_mean(tf.abs(model(x) - y)))
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(score(X, Y)))
        return model.fit(X, Y, 6, 3, callbacks=[callback], verbose=0).history, seen, model

    assert on_the_hosts(program).evaluations == 3


@long
def test_tf_keras_evaluates_and_predicts_with_no_fit_before():
    import tf_keras

    model = tf_keras.Sequential([tf_keras.layers.Dense(4, "tanh", input_shape=[3]), tf_keras.layers.Dense(1)])
    model.compile("adam", "mse", ["mae"])
    predictions = model(X).numpy()
    with witnessed() as seen, block():
        np.testing.assert_allclose(model.predict(X, 5, verbose=0), predictions, atol=1e-6)
        errors = [np.mean((predictions - Y) ** 2), np.mean(np.abs(predictions - Y))]
        np.testing.assert_allclose(model.evaluate(X, Y, 5, verbose=0), errors, rtol=1e-5)
    assert (seen.evaluations, seen.evaluations_on_driver, seen.programs) == (6, 0, 1)


@long
@pytest.mark.parametrize("broken", ["compiler.lookups.recognise", "payload.steps.SentStep.opened"])
def test_a_fault_of_ours_leaves_it_on_the_driver(broken):
    def program(random):
        model, _, step = trained()
        step(X, Y)
        with mock.patch(f"autodist_ray.{broken}", side_effect=KeyError):
            predictions = tf.function(model)(X)
        step(X, Y)
        return predictions, model

    assert on_the_hosts(program).evaluations_on_driver == 1
