"""`*_on_batch`, calls from callbacks, and `tf.distribute`'s strategies, inside `distribute()`."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.driver.distribute.program import Program
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.messages import Phase
from autodist_ray.strategy import PS
from tests.support.alone import assert_as_alone, assert_close, block, outcome, regression, rows

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
X, Y = rows(12)


@pytest.fixture
def on_hosts(monkeypatch):
    """Compares a program with Keras alone, and gives the steps that the hosts took in each phase."""
    run, steps = Program.run, dict.fromkeys(Phase, 0)

    def counting(program, batches, first=0):
        steps[batches.step.tracing.phase] += len(batches.items)
        return run(program, batches, first)

    def compare(program):
        expected = outcome(program)
        with block():
            assert_close(outcome(program), expected)
        return list(steps.values())

    monkeypatch.setattr(Program, "run", counting)
    return compare


@pytest.mark.versions
def test_the_three_calls_on_a_batch(on_hosts):
    def program(random):
        model, classes = regression("adam", metrics=["mae"]), np.int32(Y > 0)
        return [
            model.train_on_batch(X.astype("float64"), Y),
            model.train_on_batch(X[:1], Y[:1], return_dict=True),
            model.train_on_batch(tf.constant(X), classes, class_weight={0: 1.0, 1: 3.0}),
            model.test_on_batch(X, Y, np.arange(12.0)),
            model.predict_on_batch(X),
            model.fit(X, Y, verbose=0).history,
            model.train_on_batch(X, Y),
        ], model

    assert on_hosts(program) == [5, 1, 1]


def test_a_callback_predicts_and_evaluates_on_the_cluster(on_hosts):
    def program(random):
        model, other, seen = regression("adam", metrics=["mae"]), regression(), []

        def look(epoch, logs):
            seen.extend([model.predict(X, 4, verbose=0), model.evaluate(X, Y, verbose=0), other.predict_on_batch(X)])

        looking = keras.callbacks.LambdaCallback(on_epoch_end=look)
        history = model.fit(X, Y, 6, epochs=2, validation_data=(X, -Y), callbacks=[looking], verbose=0).history
        return history, seen, model

    assert on_hosts(program) == [4, 4 + 2, 6 + 2]


def test_a_schedules_variable_that_a_callback_assigns_reaches_the_hosts(on_hosts):
    class ByVariable(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return self.rate * 1.0

    def program(random):
        schedule = ByVariable()
        schedule.rate = tf.Variable(0.1, trainable=False)
        model = regression(keras.optimizers.SGD(schedule))
        lower = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: schedule.rate.assign(schedule.rate / 3))
        return model.fit(X, Y, 6, epochs=3, callbacks=[lower], verbose=0).history, model

    assert on_hosts(program)[0] == 6


@long
def test_a_callback_that_trains_by_fit_is_named(on_hosts, caplog):
    def program(random):
        model, other = regression(), regression()
        also = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: other.fit(X, Y, verbose=0))
        return model.fit(X, Y, epochs=2, callbacks=[also], verbose=0).history, other

    assert on_hosts(program)[0] == 2
    assert caplog.text.count("With its training started by a callback, the model sequential") == 1


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), marks=pytest.mark.versions, id="two"),
        pytest.param(lambda: tf.distribute.MultiWorkerMirroredStrategy(), id="workers"),
        pytest.param(lambda: tf.distribute.experimental.MultiWorkerMirroredStrategy(), marks=long, id="experimental"),
        pytest.param(lambda: tf.distribute.OneDeviceStrategy("/cpu:0"), marks=long, id="one"),
    ],
)
def test_a_strategy_made_in_the_block_is_one_device(make, monkeypatch):
    def program(strategy):
        with strategy.scope():
            model = regression("adam")
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5 * strategy.num_replicas_in_sync)
        return model.fit(strategy.experimental_distribute_dataset(data), shuffle=False, verbose=0).history, model

    expected = outcome(lambda random: program(tf.distribute.get_strategy()))
    workers = {"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(workers))
    with block() as run:
        strategy = make()
        assert_close(outcome(lambda random: program(strategy)), expected)
        assert strategy.cluster_resolver.task_id is None and len(strategy.extended.worker_devices) == 1
        total = lambda: tf.distribute.get_replica_context().all_reduce("sum", tf.constant(2.0))
        assert float(strategy.reduce("sum", strategy.run(total), None)) == 2
    assert run.explain().startswith("Replicas (3)")


@pytest.mark.versions
def test_a_mirrored_script_has_the_seeded_numbers_that_it_has_on_one_device():
    class Noise(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.generator = tf.random.Generator.from_seed(3)

        def call(self, x):
            return x + self.generator.normal(tf.shape(x))

    def program(random):
        strategy = tf.distribute.MirroredStrategy(["CPU:0"])
        with strategy.scope():
            model = keras.Sequential([keras.Input([3]), Noise(), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            generator = tf.random.Generator.from_seed(4)
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12, seed=1).batch(5)
        history = model.fit(data, epochs=2, validation_data=data.take(1), shuffle=False, verbose=0).history
        return history, model.weights, generator.normal([2]), strategy.run(lambda: generator.normal([2]))

    assert_as_alone(program)


def test_a_merge_call_may_reduce_by_the_scripts_own_strategy():
    def program(random):
        strategy = tf.distribute.MirroredStrategy(["CPU:0"])
        with strategy.scope():
            model, optimizer = regression(), keras.optimizers.SGD(0.1)

        def on_a_replica(x, y):
            with tf.GradientTape() as tape:
                losses = tf.reduce_sum((model(x) - y) ** 2, axis=1)
                loss = tf.reduce_mean(losses)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            total = lambda _, values: strategy.reduce("sum", values, axis=0)
            return tf.distribute.get_replica_context().merge_call(total, [losses])

        with strategy.scope():
            optimizer.build(model.trainable_weights)
        step = tf.function(lambda x, y: strategy.run(on_a_replica, (x, y)))
        return [step(X, Y) for _ in range(2)], model.weights

    assert_as_alone(program)


def test_a_strategy_made_before_the_block_is_refused():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = regression()
    with block(), pytest.raises(UnsupportedError, match="make it inside the block"):
        model.train_on_batch(X, Y)


def test_under_staleness_an_error_in_tracing_a_replicas_rows_is_raised():
    class Strict(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            if x.shape[0] != 12:
                raise ZeroDivisionError("a fault of the model's")
            return self.dense(x)

    model = Strict()
    model.compile("sgd", "mse")
    with block(PS(staleness=1)), pytest.raises(ZeroDivisionError, match="a fault of the model's"):
        model.fit(*rows(12), 12, verbose=0)
