"""A step of the user's own goes through the same compiler as any other, and keeps its meaning: one replica's code."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from autodist_ray import TFTrainer, all_gather, all_reduce
from autodist_ray.compiler import usage, varying
from autodist_ray.compiler.draws import Draws
from autodist_ray.compiler.trace.own import OwnTracer
from autodist_ray.compiler.trace.whole import TraceSettings
from autodist_ray.errors import TrainingError, UnsupportedError
from autodist_ray.strategy import AllReduce
from tests.cases import noisy_steps
from tests.support.alone import assert_as_alone
from tests.support.cluster import ROOT
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("threads")
Dataset = tf.data.Dataset
SGD = keras.optimizers.SGD


def start(step, model_creator, data_creator, counts=(1, 1), **options):
    return TFTrainer(AllReduce(), step, model_creator, data_creator, scaling_config=on_cpus(*counts), **options)


def by_rank(*values):
    return lambda context: np.asarray(values[context.rank])


def test_its_python_runs_once_for_each_of_four_shapes_and_once_for_all_others():
    def step(seen, x):
        seen.traces += 1
        return seen.traces

    def model_creator():
        seen = tf.Module()
        seen.traces = 0
        return seen

    lengths = [1, 2, 1, 3, 4, 5, 6, 2]
    with start(step, model_creator, lambda context: (np.ones(length) for length in lengths)) as trainer:
        assert [min(trainer.train().values()) for _ in lengths] == [1, 2, 1, 3, 4, 5, 5, 2]


def test_seeded_ops_are_tensorflows_on_rank_0_and_each_other_rank_has_its_own_streams():
    def step(model, x):
        picture, mask = (tf.random.uniform([8], seed=3) for _ in range(2))
        return picture, mask, tf.random.categorical(tf.zeros([1, 50]), 8, seed=4)[0]

    tf.random.set_seed(None)  # An earlier test's would be mixed into the ops' own.
    with start(step, tf.Module, lambda: np.ones(1)) as trainer:
        steps = [list(trainer.train().values()) for _ in range(2)]
    alone = tf.function(lambda: step(None, None))
    for first, second in steps:
        np.testing.assert_equal(first, tuple(each.numpy() for each in alone()))
        np.testing.assert_equal(second[0], second[1])
        assert not any(map(np.array_equal, first, second))


def test_a_checkpoint_with_one_counter_for_all_random_ops_still_opens():
    """The fixture is `noisy_steps.trainer()` after one epoch."""
    folder = ROOT / "tests/data/checkpoint-v1-own-step"
    saved = {key: value for part in folder.glob("*.safetensors") for key, value in load_file(part).items()}
    with noisy_steps.trainer() as trainer:
        runs = []
        for _ in range(2):
            trainer.restore(folder)
            runs.append([list(trainer.train().values()) for _ in range(2)])
    np.testing.assert_equal(*runs)
    assert len({float(each["noise"]) for step in runs[0] for each in step}) == 4
    for rank, result in enumerate(runs[0][0]):
        assert result["weight"] == saved["model/0@0"]
        assert result["before"] == saved[f"replica/{rank}/step/0@0"] + 1 == 4
        assert result["after"] == saved[f"replica/{rank}/step/2@0"] + 10 == 40


def micro_batches(weight, optimizer, x):
    seen = 0.0
    for part in Dataset.from_tensor_slices(x).batch(2):
        if seen > 3:
            break
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(weight - part))
        optimizer.apply([tape.gradient(loss, weight)], [weight])
        seen += 2
    return seen


def built():
    weight, optimizer = tf.Variable(0.0), SGD(0.1, momentum=0.5)
    optimizer.build([weight])
    return weight, optimizer


def test_it_may_train_in_a_loop_over_a_dataset():
    rows = np.arange(12, dtype="float32").reshape(2, 6) ** 2
    with start(micro_batches, built, by_rank(*rows)) as trainer:
        assert list(trainer.train(2).values()) == [4, 4]
        trained = trainer.get_model()[0].numpy()
    weight, optimizer = built()
    for _ in range(2):
        micro_batches(weight, optimizer, rows.mean(axis=0))
    assert trained == pytest.approx(weight.numpy())


class InMicroBatches(keras.Model):
    def __init__(self):
        super().__init__()
        self.weight = self.add_weight((), "zeros")

    def train_step(self, x):
        return {"seen": micro_batches(self.weight, self.optimizer, x)}


def in_micro_batches():
    model = InMicroBatches()
    model.compile(SGD(0.1, momentum=0.5))
    model.optimizer.build([model.weight])
    return model


def test_so_may_a_compiled_model():
    rows = np.arange(6, dtype="float32").reshape(2, 3) ** 2
    with start(None, in_micro_batches, by_rank(*rows)) as trainer:
        trainer.train()
        trained = trainer.get_model().weight.numpy()
    weight, optimizer = built()
    micro_batches(weight, optimizer, rows.ravel())
    assert trained == pytest.approx(weight.numpy())


def test_so_may_a_compiled_model_under_distribute():
    def program(random):
        model = in_micro_batches()
        return model.fit(np.arange(12, dtype="float32"), batch_size=6, shuffle=False, verbose=0).history, model

    assert_as_alone(program)


def test_a_pipeline_in_it_may_read_the_weights_but_not_train_them():
    def reading(weight, optimizer, x):
        optimizer.apply([Dataset.from_tensor_slices(x).map(lambda row: row + weight).reduce(0.0, tf.add)], [weight])
        return weight

    def training(weight, optimizer, x):
        updates = Dataset.from_tensor_slices(x).map(lambda row: optimizer.apply_gradients([(row, weight)]))
        return updates.reduce(0, lambda count, _: count + 1)

    data_creator = by_rank(np.float32([1, 2]), np.float32([3, 4]))
    with start(reading, built, data_creator) as trainer:
        assert list(trainer.train().values()) == pytest.approx([-0.5, -0.5])
    with pytest.raises(UnsupportedError, match=r"optimizer in a function of a tf\.data pipeline"):
        start(training, built, data_creator)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int64"])
def test_collectives_leave_out_a_replica_whose_data_has_ended(dtype):
    def step(seen, x):
        x = tf.cast(x, dtype)
        total = all_reduce(tf.reduce_sum(x) + 1, "sum")
        mean = total if dtype == "int64" else all_reduce(tf.reduce_sum(x) + 1)
        columns = all_gather(tf.reshape(x, [-1, 1]), axis=-1)
        seen.assign(tf.cast([total, mean, tf.reduce_sum(columns), tf.cast(tf.shape(columns)[1], dtype)], "float32"))

    def data_creator(context):
        return Dataset.from_tensors(np.float32([1, 2]) * (context.rank + 1)).repeat(1 if context.rank == 1 else 2)

    with start(step, lambda: tf.Variable(tf.zeros(4), False), data_creator, (2, 1)) as trainer:
        trainer.fit(verbose=False)
        assert trainer.get_model().numpy().tolist() == [14, 14 if dtype == "int64" else 7, 12, 2]


@pytest.mark.parametrize("sizes", [(3, 4), (3, 400_000), (400_000, 500_000)])
def test_a_sum_of_other_shapes_is_an_error_at_any_size(sizes):
    data_creator = by_rank(*(np.ones(sizes[rank > 0], "float32") for rank in range(3)))
    trainer = start(lambda model, x: tf.reduce_sum(all_reduce(x)), tf.Module, data_creator, (2, 1))
    with trainer, pytest.raises(TrainingError, match=r"all_reduce.*shapes"):
        trainer.train()


def traced(function):
    return OwnTracer(function, Draws(0), 2).for_types((tf.TensorSpec([2]),), TraceSettings()).step


SOURCES = {
    "constant": (False, lambda x, last: tf.constant(np.inf)),
    "batch": (True, lambda x, last: tf.reduce_sum(x)),
    "noise": (True, lambda x, last: tf.random.normal([])),
    "python": (True, lambda x, last: tf.reshape(tf.numpy_function(np.float32, [1.0], tf.float32), [])),
    "mean": (False, lambda x, last: all_reduce(tf.reduce_sum(x) + last)),
    "gathered": (False, lambda x, last: tf.reduce_sum(all_gather(x * last))),
    "last": (None, lambda x, last: last + 0.0),
    "branch": (None, lambda x, last: tf.cond(last > 0, lambda: 1.0, lambda: 0.0)),
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(sorted(SOURCES)), min_size=1, max_size=4))
def test_a_variable_varies_if_what_is_written_to_it_does_in_this_step_or_the_next(kinds):
    """Each variable is written from the one before, and the first from the last, as the step before has left it."""
    variables = [tf.Variable(0.0) for _ in kinds]

    def step(x):
        for place, kind in enumerate(kinds):
            variables[place].assign(SOURCES[kind][1](x, variables[place - 1]))

    varies = [False] * len(kinds)
    for place, kind in [*enumerate(kinds)] * 2:
        varies[place] = varies[place - 1] if SOURCES[kind][0] is None else SOURCES[kind][0]
    found = varying.varying_variables(traced(step), lambda variable: True)
    assert [id(variable) in found for variable in variables] == varies


UPDATES = {
    usage.Update.ADD: [
        lambda v, x: v.assign_sub(x),
        lambda v, x: v.assign(tf.cast(tf.cast(v, tf.float64) + 1.0, tf.float32) - x),
        lambda v, x: tf.cond(x[0] > 0, lambda: v.assign([0.0, 0.0]), lambda: v.assign(tf.add_n([x, v, x]))),
    ],
    usage.Update.MAX: [lambda v, x: v.assign(tf.maximum(x, tf.maximum(v, 0.0)))],
    usage.Update.MIN: [lambda v, x: v.assign(tf.minimum(v, x))],
    usage.Update.RESET: [lambda v, x: v.assign(tf.zeros(2))],
    usage.Update.OTHER: [
        lambda v, x: v.assign(x),
        lambda v, x: v.assign(x - v),
        lambda v, x: v.assign(0.5 * v + x),
        lambda v, x: v.assign(tf.maximum(v + x, 0.0)),
        lambda v, x: (v.assign_add(x), v.assign(tf.maximum(v, x))),
    ],
}


@pytest.mark.parametrize("kind", UPDATES)
def test_how_a_metric_is_merged_follows_from_how_it_is_written(kind):
    variable = tf.Variable([0.0, 0.0])
    for write in UPDATES[kind]:
        assert usage.updates(traced(lambda x, write=write: write(variable, x))) == {id(variable): kind}
