"""A function that loops over a dataset or an iterator has each batch split by rows, and gives what it gives alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.strategy import PS
from tests.support.alone import assert_close, block, outcome, regression, rows
from tests.support.threads import losing
from tests.support.witness import on_the_hosts

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
X, Y = rows(22)


def learner():
    model, optimizer = regression(), keras.optimizers.Adam(0.05)
    optimizer.build(model.trainable_weights)

    def learn(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return model, learn


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(22, seed=1).batch(6)


@pytest.mark.parametrize("builder", [pytest.param(None, marks=pytest.mark.versions), pytest.param(PS(), marks=long)])
def test_a_loop_over_a_dataset(builder):
    def program(random):
        (model, learn), dataset = learner(), batches()

        @tf.function
        def epoch(dataset):
            total, count = 0.0, 0
            for x, y in dataset:
                total += learn(x, y)
                count += 1
            return total / tf.cast(count, tf.float32)

        return [epoch(dataset), epoch(dataset), epoch(dataset.take(0))], model

    seen = on_the_hosts(program, builder)
    assert seen.rows.total() == 2 * 22 and seen.programs == 1


def test_optional_elements_in_a_range():
    def program(random):
        model, learn = learner()

        @tf.function
        def some(iterator):
            losses = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[])
            for number in tf.range(3):
                optional = iterator.get_next_as_optional()
                if not optional.has_value():
                    break
                losses = losses.write(number, learn(*optional.get_value()))
            return losses.stack()

        iterator = iter(batches())
        return [some(iterator) for _ in range(3)], model

    with losing(lambda number: number == 2):
        seen = on_the_hosts(program)
    assert seen.programs == 1 and seen.rows.total() == 22


@long
@pytest.mark.parametrize("source", ["iterator", "made inside", "captured", "enumerated", "ragged"])
def test_other_sources_with_a_break_and_a_validation(source):
    def program(random):
        (model, learn), captured, error = learner(), batches(), keras.metrics.MeanAbsoluteError()
        epochs = tf.Variable(0)

        @tf.function
        def train(given):
            dataset = {"made inside": batches, "captured": lambda: captured}.get(source, lambda: given)()
            epochs.assign_add(1)
            count = 0
            for element in iter(dataset) if source == "made inside" else dataset:
                x, y = element[1] if source == "enumerated" else element
                learn(x.to_tensor(shape=[None, 3]) if source == "ragged" else x, y)
                count += 1
                if count == 3:
                    break
            for x, y in captured:
                error.update_state(y, model(x))
            return count, error.result()

        made = {
            "iterator": lambda: iter(batches()),
            "enumerated": lambda: batches().enumerate(),
            "ragged": lambda: batches().map(lambda x, y: (tf.RaggedTensor.from_tensor(x), y)),
        }
        return [train(made.get(source, batches)()) for _ in range(2)], model, epochs

    seen = on_the_hosts(program)
    assert seen.rows.total() >= 2 * 18 and seen.evaluations == 2 * 4


@long
def test_a_pipeline_inside_the_function_reads_the_newest_weights():
    def program(random):
        model, learn = learner()

        @tf.function
        def epoch(dataset):
            for x, y in dataset:
                learn(x, y)
            return dataset.map(lambda x, y: tf.reduce_sum(model(x))).reduce(0.0, tf.add)

        return [epoch(batches()), epoch(batches())], model

    on_the_hosts(program)


@long
def test_seeded_draws_in_a_range_are_tensorflows():
    def program(random):
        model, learn = learner()

        @tf.function
        def some(iterator):
            shift = tf.random.normal([3])
            for _ in tf.range(2):
                x, y = next(iterator)
                learn(x + shift + tf.random.normal(tf.shape(x)), y)

        iterator = iter(batches())
        return some(iterator) or some(iterator) or model

    on_the_hosts(program)


@long
def test_seeded_draws_in_a_loop_over_a_dataset_stay_on_the_driver_and_say_so(caplog):
    def program(random):
        model, learn = learner()

        @tf.function
        def epoch(dataset):
            for x, y in dataset:
                learn(x + tf.random.normal(tf.shape(x)), y)

        return epoch(batches()) or epoch(batches()) or model

    expected = outcome(program)
    with block():
        assert_close(outcome(program), expected)
    assert "The function epoch trains on the driver alone, as it has seeded tf.random ops in a loop" in caplog.text


@long
def test_a_batch_whose_tensors_differ_in_length():
    def program(random):
        model, learn = learner()
        graphs = [(X[:size], np.arange(7) % size, Y[:7]) for size in (9, 7, 4)]
        specs = tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 1])

        @tf.function
        def epoch(dataset):
            for nodes, edges, labels in dataset:
                learn(tf.gather(nodes, edges), labels)

        return epoch(tf.data.Dataset.from_generator(lambda: iter(graphs), output_signature=specs)) or model

    on_the_hosts(program)
