"""Every class in `keras.callbacks`, under `distribute()` and under a trainer, against Keras alone."""

import inspect

import keras
import pytest

from tests.cases.callbacks import CASES, Recorder, alone, by_trainer, distributed, make_model
from tests.support.alone import assert_as_alone, assert_close, outcome, rows
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("shared_runners")
NEEDS_JAX = "OrbaxCheckpoint"
"""It is tested in `tests/hub`: TensorFlow imports JAX where that is installed, which would slow every start."""


def assert_as_in_keras(name, folder):
    def run(train):
        (folder / train.__name__).mkdir()
        return outcome(lambda _: CASES[name](train, folder / train.__name__))

    expected = run(alone)
    for train in (distributed, by_trainer):
        assert_close(run(train), expected, (train.__name__,))


def test_keras_has_no_callback_that_the_tests_do_not_know():
    assert {name for name, _ in inspect.getmembers(keras.callbacks, inspect.isclass)} == set(CASES)


@pytest.mark.parametrize("name", quick(sorted(set(CASES) - {NEEDS_JAX}), "ModelCheckpoint"))
def test_a_callback_behaves_as_in_keras(name, tmp_path):
    assert_as_in_keras(name, tmp_path)


def test_all_three_calls_have_their_hooks_with_several_steps_an_execution():
    def program(random):
        model, recorder = make_model({}), Recorder()
        model.compile("sgd", "mse", steps_per_execution=3)
        options = {"batch_size": 3, "callbacks": [recorder], "verbose": 0}
        model.fit(*rows(), **options), model.evaluate(*rows(), **options), model.predict(rows()[0], **options)
        return model, recorder.heard

    assert_as_alone(program, counts=(1, 1))
