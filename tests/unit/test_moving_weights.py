"""When one program replaces another, the weights go from host to host, and none is lost on the way."""

import threading
from unittest import mock

import keras
import pytest
import tensorflow as tf

from autodist_ray import FailureConfig
from autodist_ray.checkpoint import mapped
from autodist_ray.driver.distribute.program import Program
from autodist_ray.driver.recovery import snapshots
from autodist_ray.driver.state import set_aside, state_io
from autodist_ray.errors import CheckpointError, PlacementError, lost
from autodist_ray.strategy import PS, PartitionedPS
from tests.cases.adversaries import adversaries
from tests.support.alone import assert_as_alone, assert_close, block, outcome, regression, rows
from tests.support.threads import losing
from tests.support.traffic import through_the_driver
from tests.support.witness import on_the_hosts

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
X, Y = rows(12)
NO_SNAPSHOTS = FailureConfig(max_failures=0)


def taking_turns(random):
    first, second, validate, models = adversaries()
    return [[first(X), second(X), validate(X)] for _ in range(2)], models


@pytest.mark.parametrize("builder", [None, pytest.param(PS(), marks=long), pytest.param(PartitionedPS(), marks=long)])
def test_two_steps_and_a_validation_move_no_weight_through_the_driver(builder):
    def program(random):
        first, second, validate, models = adversaries()
        first(X)
        with through_the_driver() as moved:
            losses = [[second(X), validate(X), first(X)] for _ in range(2)]
        assert moved.fetched == 0
        # The second optimizer's first state, and the weights that no step had changed yet.
        assert moved.sent <= 3 * sum(each.numpy().nbytes for each in models[0].weights)
        return losses, models

    assert_as_alone(program, builder, failure_config=NO_SNAPSHOTS)


def descending(model, variables, rate=0.1):
    optimizer = keras.optimizers.SGD(rate)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    return step


def test_a_function_that_follows_another_takes_its_weights_over_on_the_hosts():
    def program(random):
        model = regression()
        head, whole = descending(model, model.weights[2:]), descending(model, model.weights, 0.01)
        head(X, Y)
        with through_the_driver() as moved:
            losses = [step(X, Y) for step in (whole, whole, head, whole, head)]
        assert (moved.fetched, moved.sent) == (0, 0)
        return losses, model

    assert on_the_hosts(program, failure_config=NO_SNAPSHOTS).programs == 3


@long
def test_any_number_of_functions_share_the_variables():
    def program(random):
        model = keras.Sequential([keras.Input([3]), *(keras.layers.Dense(2, "tanh") for _ in range(10))])
        steps = [descending(model, layer.weights) for layer in model.layers]
        steps[0](X, Y)
        with through_the_driver() as moved:
            losses = [step(X, Y) for step in steps * 3]
        assert (moved.fetched, moved.sent) == (0, 0)
        return losses, model

    # Each function is planned for at most twice: when it is new, and when it has come round.
    assert on_the_hosts(program, failure_config=NO_SNAPSHOTS).programs <= 2 * 10


def test_a_model_that_is_compiled_again_sends_only_what_the_script_has_changed():
    def program(random, is_counted=False):
        model = regression()
        model.predict(X, verbose=0)
        with through_the_driver() as moved:
            model.fit(X, Y, shuffle=False, verbose=0)
            model.layers[1].bias.assign([7.0])
            model.compile(keras.optimizers.SGD(0.01), "mse")
            model.fit(X, Y, shuffle=False, verbose=0)
        assert moved.sent == 4 * is_counted
        return model

    expected = outcome(program)
    with block():
        assert_close(outcome(lambda random: program(random, is_counted=True)), expected)


def test_of_two_programs_that_hold_a_weight_the_newer_hands_it_over():
    def program(random):
        model = regression()
        model.predict(X, verbose=0)
        model.fit(X, Y, shuffle=False, verbose=0)
        descending(model, model.weights)(X, Y)
        model.compile(keras.optimizers.SGD(0.01), "mse")
        return [model.train_on_batch(X, Y) for _ in range(2)], model

    assert_as_alone(program)


@pytest.mark.parametrize("number", [2, pytest.param(3, marks=long)])
def test_a_host_that_is_lost_afterwards_costs_nothing(number):
    with losing(lambda count: count == number):
        assert_as_alone(taking_turns)


@long
def test_a_host_that_is_lost_before_the_new_programs_snapshot_costs_nothing():
    take, failures = snapshots.take, [lost("A runner died.")]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return take(*arguments)

    with mock.patch.object(snapshots, "take", failing_once):
        assert_as_alone(taking_turns, failure_config=FailureConfig(max_failures=1))
    assert not failures


@pytest.mark.parametrize("loses_objects", [False, pytest.param(True, marks=long)])
def test_if_the_new_program_cannot_start_the_model_has_the_newest_weights(loses_objects):
    def program(random, fails=False):
        first, second, _, models = adversaries()
        first(X), first(X)
        if fails:
            write, refusals = Program._write_weights, [PlacementError("No room.")]

            def refusing_once(*arguments):
                if refusals:
                    raise refusals.pop()
                write(*arguments)

            fetched = mock.Mock(side_effect=CheckpointError("Gone.")) if loses_objects else set_aside._fetched
            with mock.patch.object(Program, "_write_weights", refusing_once):
                with mock.patch.object(set_aside, "_fetched", fetched), pytest.raises(PlacementError):
                    second(X)
        return [each.get_weights() for each in models], second(X)

    expected = outcome(program)
    with block():
        assert_close(outcome(lambda random: program(random, fails=True)), expected)


@long
def test_a_thread_that_reads_a_weight_meanwhile_gets_the_newest():
    def program(random):
        first, second, _, models = adversaries()
        first(X)
        read = []
        reader = threading.Thread(target=lambda: read.append(models[1].weights[0].numpy()))
        write = Program._write_weights
        with mock.patch.object(Program, "_write_weights", lambda *given: reader.start() or write(*given)):
            second(X)
        if reader.ident is None:
            reader.start()
        reader.join()
        return read

    assert_as_alone(program)


def test_a_large_state_comes_to_the_driver_in_a_file(monkeypatch):
    monkeypatch.setattr(mapped, "MAPPED_FROM_BYTES", 1000)
    monkeypatch.setattr(mapped, "_LEAST_PACKED_BYTES", 100)
    monkeypatch.setattr(state_io.state.batches, "__defaults__", (300_000, lambda key: ()))
    packed = mock.Mock(wraps=mapped._Packed)
    monkeypatch.setattr(mapped, "_Packed", packed)

    def made():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(333, "tanh"), keras.layers.Dense(401, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([3]), *layers])
        model.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
        return lambda random: (model.fit(X, Y, shuffle=False, verbose=0).history, model)

    alone, ours = made(), made()
    expected = outcome(alone)
    with block():
        assert_close(outcome(ours), expected)
    assert packed.called
    assert_close(outcome(ours), outcome(alone))  # The driver can train on those values.


@long
def test_values_that_are_lost_on_their_way_are_made_again_from_the_snapshot():
    gone = mock.patch.object(set_aside.SetAside, "write_to", side_effect=lost("A node died."))
    with gone as write_to, mock.patch.object(set_aside, "_fetched", side_effect=CheckpointError("Gone.")):
        assert_as_alone(taking_turns)
    assert write_to.called
