"""A loop of the script's own gives inside `distribute()` what it gives alone, with its steps on the hosts."""

import collections
import contextlib
import importlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray.strategy import PS, Auto, PartitionedPS
from tests.support.alone import assert_as_alone, assert_close, block, outcome, regression, rows
from tests.support.threads import losing
from tests.support.tiers import quick
from tests.support.witness import on_the_hosts, witnessed

pytestmark = pytest.mark.usefixtures("threads")
long = pytest.mark.long
X, Y = rows(12)
Pair = collections.namedtuple("Pair", "x y")


def learner(optimizer=None):
    model, optimizer = regression(), optimizer or keras.optimizers.Adam(0.05)

    def learn(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return model, optimizer, learn


def script(name):
    return lambda random: importlib.import_module(f"tests.cases.scripts.{name}").main()


NAMES = ["dcgan", "gan_by_batches", "transformer", "dqn", "physics", "mirrored"]


@pytest.mark.parametrize("name", quick(NAMES, "gan_by_batches", "physics"))
def test_a_script(name):
    on_the_hosts(script(name))


@long
@pytest.mark.parametrize("builder", [PS(), PartitionedPS(), Auto()], ids=lambda builder: type(builder).__name__)
@pytest.mark.parametrize("name", ["dcgan", "gan_by_batches"])
def test_a_gan_under_other_strategies(name, builder):
    on_the_hosts(script(name), builder)


@long
@pytest.mark.parametrize("builder", [PS(), Auto()], ids=lambda builder: type(builder).__name__)
@pytest.mark.parametrize("name", ["dcgan", "dqn", "mirrored"])
def test_a_script_on_one_replica(name, builder):
    assert_as_alone(script(name), builder, counts=(1,))


@pytest.mark.versions
def test_what_it_takes_and_returns():
    def program(random):
        model, _, learn = learner()

        @tf.function
        def step(pair, ragged, *, scale, note, repeats=1):
            for _ in range(repeats):
                loss = learn(pair.x * scale["by"], pair.y)
            return {
                "pair": Pair(loss, model(pair.x)),
                "none": None,
                "plain": 3,
                "text": note + "é",
                "ragged": ragged * 2,
            }

        ragged = tf.ragged.constant([[1, 2], [], [2**40]], tf.int64)
        given = lambda scale: {"scale": {"by": np.float32(scale)}, "note": tf.constant("a")}
        results = [step(Pair(X, Y), ragged, **given(1)), step(Pair(X[:1], Y[:1]), ragged, **given(2), repeats=2)]
        assert type(results[0]["pair"]) is Pair and results[0]["none"] is None
        assert all(type(each) is type(tf.constant(0)) for each in (*results[0]["pair"], results[0]["plain"]))
        return [{**each, "none": 0} for each in results], model

    on_the_hosts(program)


def test_between_calls_the_script_has_its_variables(tmp_path):
    def program(random):
        model, optimizer, learn = learner()
        mean, weight, seen = keras.metrics.Mean(), tf.Variable(1.0, trainable=False), []
        step = tf.function(lambda x, y: mean(learn(x * weight, y)))
        changes = [
            lambda: weight.assign(0.5),
            lambda: setattr(optimizer, "learning_rate", 0.2),
            mean.reset_state,
            lambda: model.set_weights([each * 0.5 for each in model.get_weights()]),
            lambda: seen.extend([model(X), tf.function(model)(X), model.predict(X, verbose=0)]),
            lambda: model.save(tmp_path / "model.keras"),
            lambda: seen.append(model.fit(X, Y, verbose=0).history),
            lambda: seen.append(keras.models.load_model(tmp_path / "model.keras").get_weights()),
        ]
        for change in changes:
            seen.append(step(X, Y))
            change()
        return seen, model, optimizer.variables, mean.result()

    on_the_hosts(program)


def test_a_pipeline_and_a_schedule_see_the_variables_as_they_are():
    class ByVariable(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self):
            self.rate = tf.Variable(0.1, trainable=False)

        def __call__(self, step):
            return self.rate * 1.0

    def program(random):
        schedule = ByVariable()
        model, optimizer, learn = learner(keras.optimizers.SGD(schedule))
        options, step = tf.data.Options(), tf.function(learn)
        options.experimental_optimization.inject_prefetch = False
        later = lambda x, y: (x * tf.cast(optimizer.iterations, tf.float32), y)
        for x, y in tf.data.Dataset.from_tensors((X, Y)).repeat(4).map(later).with_options(options):
            step(x, y)
            schedule.rate.assign(schedule.rate / 3)
        return model

    on_the_hosts(program)


@pytest.mark.parametrize(
    ("is_unrolled", "builder"), [(True, None), (False, None), pytest.param(False, PS(), marks=long)]
)
def test_an_iterator_that_ends_inside_a_call_leaves_what_it_does_alone(is_unrolled, builder):
    def program(random):
        # Whether TensorFlow counts a step that fails is a race, so this optimizer does not use its count.
        model, _, learn = learner(keras.optimizers.SGD(0.1))

        @tf.function
        def some(iterator):
            for _ in range(3) if is_unrolled else tf.range(3):
                learn(*next(iterator))

        calls = 0
        for _ in range(2):
            iterator = iter(tf.data.Dataset.from_tensor_slices(rows(28)).batch(6))
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while True:
                    some(iterator)
                    calls += 1
        some(iter(tf.data.Dataset.from_tensors((X, Y)).repeat().unbatch().batch(6)))
        return model, calls

    on_the_hosts(program, builder)


def test_a_script_that_catches_a_steps_error_goes_on_as_alone():
    def program(random):
        model, _, learn = learner()
        step, failed = tf.function(lambda x, y: learn(tf.debugging.check_numerics(x, "bad row"), y)), []
        for number in range(13):
            try:
                step(X * np.float32(np.nan if number == 10 else 1), Y)
            except tf.errors.InvalidArgumentError as error:
                failed.append([number, "bad row" in error.message])
        return model, failed

    on_the_hosts(program)


def test_every_call_returns_real_tensors():
    def program(random):
        model, _, learn = learner()
        step = tf.function(lambda x, y: learn(x, y) > 1e9)
        # As in a notebook, whose next cell the source of this one does not show.
        for _ in range(30):
            diverged = step(X + np.float32(random.randn() / 9), Y)
        later = locals()["diverged"]
        return bool(later), tf.cast(later, tf.float32) ** 0.5, type(later).__name__, model

    with losing(lambda number: number == 12):
        on_the_hosts(program)


def test_each_call_raises_its_own_error_into_whatever_catches_it():
    class Skipping:
        def __enter__(self):
            pass

        def __exit__(self, kind, error, traceback):
            return isinstance(error, tf.errors.InvalidArgumentError)

    def program(random):
        model, _, learn = learner()
        step, taken = tf.function(lambda x, y: learn(tf.debugging.check_numerics(x, "bad row"), y)), []
        for number in range(16):
            with Skipping():
                step(X * np.float32(np.nan if number in (12, 14) else 1), Y)
                taken.append(number)
        return model, taken

    # No frame of another thread's has a `try` around the call.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(on_the_hosts, program).result()


def test_two_functions_that_take_turns_end_in_one_program():
    def program(random):
        first, _, learn = learner()
        second, optimizer = regression(), keras.optimizers.SGD(0.1, 0.9)

        @tf.function
        def follow(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((second(x) - first(x)) ** 2)
            optimizer.apply(tape.gradient(loss, second.trainable_weights), second.trainable_weights)
            return loss

        lead = tf.function(learn)
        return [[lead(X, Y), follow(X[:size])] for size in (12, 12, 12, 7)], first, second

    with losing(lambda number: number == 6):
        assert on_the_hosts(program).programs == 2


def test_a_function_keeps_the_python_state_of_its_trace():
    def made():
        keras.utils.set_random_seed(0)
        model, optimizer, learn = learner()
        scale = [1.0]
        step = tf.function(lambda x, y: learn(x * scale[0], y))
        step(X, Y)
        scale[0], optimizer.beta_1 = 5.0, 0.1
        return lambda random: ([step(X, Y), step(X, Y)], model)

    expected, traced_before = outcome(made()), made()
    with witnessed() as seen, block():
        assert_close(outcome(traced_before), expected)
    assert all(seen.rows.values()) and not seen.steps_on_driver


def test_what_python_draws_while_it_is_traced_is_drawn_as_alone():
    def program(random):
        model, _, learn = learner()
        step = tf.function(lambda x, y: learn(x + np.random.randn(3).astype("float32"), y))
        return [step(X, Y), step(X, Y)], np.random.rand(), model

    on_the_hosts(program)


def test_an_optimizers_later_settings_do_not_reach_hosts_that_start_again():
    def program(random):
        model, optimizer, learn = learner()
        step = tf.function(lambda x, y: learn(tf.debugging.check_numerics(x, "bad row"), y))
        step(X, Y)
        optimizer.beta_1 = 0.1
        with pytest.raises(tf.errors.InvalidArgumentError):
            step(X * np.float32(np.nan), Y)
        return [step(X, Y), step(X, Y)], model

    on_the_hosts(program)


@long
def test_seeded_draws_in_nested_functions_and_a_batch_that_the_step_makes():
    def program(random):
        model, _, learn = learner()
        noisy = tf.function(lambda x: x + tf.random.normal(tf.shape(x)))
        step = tf.function(lambda: learn(noisy(tf.random.uniform([9, 3])), tf.random.normal([9, 1])))
        return [step() for _ in range(3)], model

    on_the_hosts(program)


@long
@pytest.mark.parametrize("kind", ["concrete", "compiled", "variables", "summaries", "open rank"])
def test_other_kinds_of_function(kind, tmp_path):
    def program(random):
        model, optimizer, learn = learner()
        count, arguments = tf.Variable(0.0), (X, Y)
        if kind == "concrete":
            step, arguments = tf.function(learn).get_concrete_function(X, Y), (tf.constant(X), tf.constant(Y))
        elif kind == "compiled":
            step = tf.function(learn, jit_compile=True)
        elif kind == "variables":
            step, arguments = tf.function(lambda own, x, y: own.assign_add(learn(x, y))), (count, X, Y)
        elif kind == "open rank":
            step = tf.function(lambda x, y: learn(tf.reshape(x, [-1, 3]), y), [tf.TensorSpec(None)] * 2)
        else:
            writer = tf.summary.create_file_writer(str(tmp_path))

            @tf.function
            def step(x, y):
                with writer.as_default():
                    return tf.summary.scalar("loss", learn(x, y), optimizer.iterations)

        return [step(*arguments) for _ in range(3)], count, model

    on_the_hosts(program)


def warnings_of(program, caplog):
    expected = outcome(program)
    with caplog.at_level(logging.WARNING, "autodist_ray"), block():
        assert_close(outcome(program), expected)
    return [record.message for record in caplog.records if record.name == "autodist_ray"]


def test_an_eager_loop_says_so_once_and_the_block_that_it_went_unused(caplog):
    def program(random):
        learners = learner(), learner()
        return [[learn(X, Y) for _, _, learn in learners] for _ in range(3)]

    eager, unused = warnings_of(program, caplog)
    assert "in learn of" in eager and __file__ in eager and "add @tf.function" in eager
    assert "Nothing in this distribute() block has run on the cluster" in unused


def test_a_loop_on_another_thread_runs_on_the_cluster_too():
    def program(random):
        model, _, learn = learner()
        step = tf.function(learn)
        thread = threading.Thread(target=lambda: [step(X, Y) for _ in range(3)])
        thread.start()
        thread.join()
        return model

    on_the_hosts(program)
