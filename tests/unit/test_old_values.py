"""A pipeline that reads the model sees its newest weights, however it is run and whenever it was made."""

import contextlib

import keras
import pytest
import tensorflow as tf

from autodist_ray.driver.supervisor import Supervisor
from tests.support.alone import assert_close, block, outcome, regression, rows

pytestmark = pytest.mark.usefixtures("threads")
X, Y = rows(12)


def readers_of(model):
    """Each gives the model's loss. Some are traced now, and keep only a pipeline's tensor."""
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    losses = data.map(lambda x, y: tf.reduce_sum((model(x) - y) ** 2))
    total = lambda dataset: dataset.reduce(0.0, tf.add)

    def looped(dataset):
        found = 0.0
        for loss in dataset:
            found += loss
        return found

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    iterators = [iter(losses.repeat().with_options(options)) for _ in range(2)]
    made_by_a_function = tf.function(lambda: losses.take(3))()
    inside_a_function = data.take(1).flat_map(lambda x, y: losses)
    as_an_element = tf.data.Dataset.from_tensor_slices([losses]).flat_map(lambda dataset: dataset)
    takes_it = tf.function(looped)
    return {
        "reduce": lambda: total(losses),
        "a single element": losses.take(1).get_single_element,
        "an optional": lambda: iterators[0].get_next_as_optional().get_value(),
        "an argument": lambda: takes_it(losses),
        "a captured dataset": tf.function(lambda: looped(losses)).get_concrete_function(),
        "a captured iterator": tf.function(lambda: next(iterators[1])).get_concrete_function(),
        "made by a function": lambda: total(made_by_a_function),
        "inside a function": lambda: total(inside_a_function),
        "as an element": lambda: total(as_an_element),
    }


@pytest.mark.versions
@pytest.mark.parametrize("made", ["before the block", "inside it"])
def test_a_callback_scores_the_model_through_a_pipeline(made):
    def program(opened):
        with contextlib.ExitStack() as stack:
            stack.enter_context(opened if made == "inside it" else contextlib.nullcontext())
            model = regression("adam")
            readers, scores = readers_of(model), {}
            stack.enter_context(opened if made == "before the block" else contextlib.nullcontext())
            # One reader an epoch, so that none finds the weights that another has fetched.
            names = list(readers)
            score = lambda epoch, logs: scores.update({names[epoch]: readers[names[epoch]]()})
            hook = keras.callbacks.LambdaCallback(on_epoch_end=score)
            model.fit(X, Y, 4, epochs=len(names), callbacks=[hook], verbose=0)
        return scores

    expected = outcome(lambda random: program(contextlib.nullcontext()))
    assert_close(outcome(lambda random: program(block(counts=(1,)))), expected)


def test_a_pipeline_that_reads_no_variable_moves_no_weight(monkeypatch):
    fetches, tensors = [], Supervisor.tensors
    monkeypatch.setattr(Supervisor, "tensors", lambda *given, **named: fetches.append(1) or tensors(*given, **named))
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).map(lambda x, y: (x * 2, y))
    nested = tf.data.Dataset.from_tensor_slices([data, data]).flat_map(lambda dataset: dataset)
    count = tf.function(lambda: data.reduce(0, lambda total, batch: total + 1)).get_concrete_function()
    seen = []
    hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append((int(count()), len(fetches))))
    with block(counts=(1,)):
        regression().fit(nested, epochs=3, shuffle=False, callbacks=[hook], verbose=0)
    assert seen == [(3, 0)] * 3
