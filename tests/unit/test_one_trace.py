"""A script's function is traced as often as it is alone, and a strategy still applies to its optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.strategy import PS, Parallax
from tests.support.alone import assert_close, block, exchanged, outcome, regression, rows
from tests.support.witness import on_the_hosts, witnessed

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
X, Y = rows(12)


def learn(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def explained(program, *arguments, **options):
    expected = outcome(program)
    with witnessed() as seen, block(*arguments, **options) as run:
        assert_close(outcome(program), expected)
    assert all(seen.rows.values()) and not seen.steps_on_driver
    return run


def step_of(run):
    """As the hosts have found it."""
    return run._session._explained.__self__.supervisor.run.description.step


def test_the_scripts_own_generator_moves_as_it_does_alone():
    def program(random):
        model, optimizer, drawn = regression(), keras.optimizers.Adam(0.05), []

        @tf.function
        def step(x, y):
            drawn.append(random.uniform())
            return learn(model, optimizer, x * drawn[-1], y)

        return [step(X[:size], Y[:size]) for size in (12, 12, 7)], drawn, random.uniform(), model, optimizer.variables

    assert [each.name for each in step_of(explained(program, PS())).optimizers] == ["Adam"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("mixed_bfloat16", marks=long)])
def test_a_table_in_a_nested_function_lives_on_parameter_servers(dtype):
    def program(random):
        table = keras.layers.Embedding(50, 4, dtype=dtype)
        model = keras.Sequential(
            [keras.Input([3], dtype="int32"), table, keras.layers.Flatten(), keras.layers.Dense(1)]
        )
        optimizer, ids = keras.optimizers.SGD(0.1), random.randint(50, size=(12, 3))
        inner = tf.function(lambda x, y: learn(model, optimizer, x, y))
        outer = tf.function(lambda x, y: [inner(x, y), inner(x[::-1], y)])
        return [outer(ids, Y), outer(ids, Y)], model

    step = step_of(explained(program, Parallax()))
    assert len(step.calls) == 2 and step.is_table(0) and 0 not in step.read_whole


def test_a_row_that_is_looked_up_after_an_update_is_the_one_that_was_read():
    def program(random):
        table, optimizer = tf.Variable(random.randn(9, 3).astype("float32")), keras.optimizers.SGD(0.5)

        @tf.function
        def step(ids):
            before = tf.identity(table)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(tf.identity(table), ids) ** 2)
            optimizer.apply([tape.gradient(loss, table)], [table])
            return tf.gather(before, ids), tf.gather(tf.identity(table), ids)

        return step(np.arange(6)), table

    on_the_hosts(program)


@pytest.mark.versions
def test_batch_normalization_is_fused_and_the_trace_still_runs_on_the_driver_afterwards():
    def made():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([3]), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
        optimizer = keras.optimizers.SGD(0.1, 0.9)
        step = tf.function(lambda x, y: learn(model, optimizer, x, y))
        return lambda random: ([step(X, Y), step(X, Y)], model)

    alone, ours = made(), made()
    expected = outcome(alone)
    with block() as run:
        assert_close(outcome(ours), expected)
    assert exchanged(run, "statistics")
    assert_close(outcome(ours), outcome(alone))


@long
def test_a_trace_with_local_statistics_does_not_give_them_to_a_later_block(caplog):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.BatchNormalization(momentum=0.0), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.1)
    step = tf.function(lambda x, y: learn(model, optimizer, x, y))
    with block(batch_statistics="local"):
        step(X, Y)
    assert not np.allclose(model.layers[0].moving_variance, X.var(axis=0), atol=1e-3)
    with block():
        step(X, Y)
    np.testing.assert_allclose(model.layers[0].moving_variance, X.var(axis=0), atol=1e-5)
    assert 'under batch_statistics="local"' in caplog.text


def test_each_trace_keeps_the_settings_that_its_optimizer_had():
    def program(random):
        model, optimizer = regression(), keras.optimizers.SGD(0.1, 0.9)
        step = tf.function(lambda x, y: learn(model, optimizer, x, y))
        losses = [step(X, Y), step(X, Y)]
        optimizer.momentum = 0.1
        return losses, [step(X[:size], Y[:size]) for size in (7, 12, 7, 12)], model

    on_the_hosts(program)


@long
@pytest.mark.parametrize("kind", ["branches", "leaves a tensor", "takes a tensor"])
def test_an_optimizer_of_the_scripts_own(kind):
    def program(random):
        class Own(keras.optimizers.SGD):
            def apply(self, grads, trainable_variables=None):
                norm = tf.linalg.global_norm(grads)
                if kind == "branches":
                    if norm > 1:
                        grads = [each / norm for each in grads]
                elif kind == "leaves a tensor":
                    extra[0] = norm + tf.cast(self.iterations, tf.float32)
                else:
                    grads = [each * extra[0] for each in grads]
                super().apply(grads, trainable_variables)

        model, optimizer, extra = regression(), Own(0.1), [None]

        @tf.function
        def step(x, y):
            extra[0] = tf.reduce_mean(x**2)
            return learn(model, optimizer, x, y), extra[0]

        return [step(X, Y), step(X, Y)], model

    on_the_hosts(program)


@long
def test_an_optimizer_that_takes_other_arguments():
    class ByName(keras.optimizers.SGD):
        def apply(self, named, scale):
            super().apply([scale * gradient for gradient, _ in named.values()], [each for _, each in named.values()])

    def program(random):
        model, optimizer = regression(), ByName(0.1)

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            pairs = zip(tape.gradient(loss, model.weights), model.weights)
            optimizer.apply({pair[1].path: pair for pair in pairs}, scale=0.5)

        return step(X, Y) or model

    on_the_hosts(program)
