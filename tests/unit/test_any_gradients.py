"""A function that takes gradients runs on the hosts, whoever applies them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.strategy import PS, Auto
from tests.support.alone import assert_as_alone, block, regression, rows
from tests.support.witness import on_the_hosts

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
X, Y = rows(12)


def gradients_of(model, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    return loss, tape.gradient(loss, model.trainable_weights)


@pytest.mark.parametrize("builder", [None, pytest.param(PS(), marks=long), pytest.param(Auto(), marks=long)])
def test_momentum_by_hand_is_traced_once(builder):
    def program(random):
        model, traces = regression(), []
        velocities = [tf.Variable(tf.zeros_like(weight)) for weight in model.trainable_weights]

        @tf.function
        def step(x, y):
            traces.append(random.uniform(0.01, 0.1))
            loss, gradients = gradients_of(model, x, y)
            for weight, velocity, gradient in zip(model.trainable_weights, velocities, gradients):
                weight.assign_sub(traces[-1] * velocity.assign(0.9 * velocity + gradient))
            return loss

        return [step(X[:size], Y[:size]) for size in (12, 12, 2, 12)], model.weights, velocities, traces

    on_the_hosts(program, builder)


@pytest.mark.parametrize("width", [4, pytest.param(2000, marks=long)])
def test_one_function_accumulates_and_another_applies(width):
    def program(random):
        layers = [keras.layers.Dense(width, "tanh"), keras.layers.Dense(1)]
        model, optimizer = keras.Sequential([keras.Input([3]), *layers]), keras.optimizers.SGD(0.1 / width, 0.9)
        sums = [tf.Variable(tf.zeros_like(weight), trainable=False) for weight in model.trainable_weights]

        @tf.function
        def accumulate(x, y):
            loss, gradients = gradients_of(model, x, y)
            for total, gradient in zip(sums, gradients):
                total.assign_add(gradient)
            return loss

        @tf.function
        def apply():
            optimizer.apply([total / 2 for total in sums], model.trainable_weights)
            for total in sums:
                total.assign(tf.zeros_like(total))

        losses = []
        for _ in range(4):
            losses += [accumulate(X[:7], Y[:7]), accumulate(X[5:], Y[5:])]
            apply()
        return losses, accumulate(X[:7], Y[:7]), sums, model.weights, optimizer.variables

    seen = on_the_hosts(program)
    assert seen.rows.total() >= 9 * 7  # Every forward pass.
    assert seen.programs == 2  # The two steps are joined, and do not trade weights through the driver.


@pytest.mark.parametrize("counts", [(2, 1), pytest.param((1, 1), marks=long)])
def test_large_gradients_leave_one_by_one_and_small_ones_together(counts, monkeypatch):
    def program(random):
        widths = [300, 300, 100, 100, 100, 100, 100, 100, 1]
        model = keras.Sequential([keras.Input([3]), *(keras.layers.Dense(width, "tanh") for width in widths)])

        @tf.function
        def step(x, y):
            for weight, gradient in zip(model.trainable_weights, gradients_of(model, x, y)[1]):
                weight.assign_sub(0.01 * gradient)

        return step(X, Y) or model

    sizes, all_reduce = [], Collectives.all_reduce
    monkeypatch.setattr(
        Collectives,
        "all_reduce",
        lambda own, flat, *rest: sizes.append((own.rank, flat.size)) or all_reduce(own, flat, *rest),
    )
    assert_as_alone(program, counts=counts)
    bucket, large = (size for rank, size in sizes if rank == 0)
    assert bucket > 7 * 100 * 100 and large == 300 * 300


@long
def test_an_optimizer_of_tensorflow_1():
    def program(random):
        weight = tf.Variable(np.ones((3, 1), "float32"))
        optimizer = tf.compat.v1.train.AdamOptimizer(0.1)

        @tf.function
        def step(x, y):
            optimizer.minimize(lambda: tf.reduce_mean((x @ weight - 2 * y) ** 2), var_list=[weight])

        for _ in range(3):
            step(X, Y)
        return weight, optimizer.variables()

    on_the_hosts(program)


@long
@pytest.mark.parametrize(("per_execution", "is_legacy"), [(1, False), (1, True), (2, False)])
def test_a_tf_keras_model(per_execution, is_legacy):
    import tf_keras

    def program(random):
        tf_keras.utils.set_random_seed(0)
        layers = tf_keras.layers
        stack = [layers.Embedding(9, 4, input_length=3), layers.Reshape([3, 2, 2]), layers.BatchNormalization()]
        model = tf_keras.Sequential([*stack, layers.Flatten(), layers.Dropout(0.2), layers.Dense(1)])
        optimizer = (tf_keras.optimizers.legacy if is_legacy else tf_keras.optimizers).Adam(0.01)
        model.compile(optimizer, "mse", ["mae"], steps_per_execution=per_execution)
        ids, halving = random.randint(9, size=(12, 3)), lambda epoch, rate: rate / 2
        callbacks = [tf_keras.callbacks.LearningRateScheduler(halving)]
        history = model.fit(ids, Y, 7, epochs=3, validation_data=(ids, Y), callbacks=callbacks, verbose=0).history
        return history, model.predict(ids, verbose=0), model.get_weights(), optimizer.variables()

    seen = on_the_hosts(program)
    assert (seen.rows.total(), seen.evaluations, seen.evaluations_on_driver) == (3 * 12, 3 * 2 + 1, 0)


@long
def test_a_tf_keras_model_that_stays_on_the_driver_is_named(caplog):
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    model = tf_keras.Sequential([tf_keras.layers.Dropout(0.5), tf_keras.layers.Dense(1)], "old")
    model.compile("adam", "mse")
    model.fit(X, Y, verbose=0)
    with block():
        model.fit(X, Y, verbose=0)
    assert "The tf_keras model old trains on the driver alone, as it has seeded tf.random ops" in caplog.text


@long
@pytest.mark.parametrize(("kind", "axis"), [("Layer", -1), ("Layer", [1, 2, 3]), ("Batch", -1)])
def test_tf_keras_normalizes_without_gathering_rows(kind, axis):
    """Both are fused batch normalizations: one has a channel for each row, and the other moves its own averages.

    The last batch leaves a replica with no rows.
    """
    import tf_keras

    def program(random):
        tf_keras.utils.set_random_seed(0)
        layers = tf_keras.layers
        stack = [layers.Dense(5, "tanh", input_shape=[2, 2, 3]), getattr(layers, f"{kind}Normalization")(axis)]
        model = tf_keras.Sequential([*stack, layers.Dense(2, "tanh"), layers.Flatten(), layers.Dense(1)])
        model.compile(tf_keras.optimizers.Adam(0.01), "mse")
        x, y = np.float32(random.randn(13, 2, 2, 3)), np.float32(random.randn(13, 1))
        return model.fit(x, y, 11, epochs=2, verbose=0).history, model.get_weights()

    assert_as_alone(program)
    with block() as distribution:
        program(np.random.RandomState(0))
        exchanges = str(distribution.explain()).partition("Collectives inside a step")[2]
    assert "MatMul" in exchanges
    assert " rows " not in exchanges
    assert "Adam/ReadVariableOp" not in exchanges
