"""Every row once a pass, from any source, and no more work than that needs."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import FailureConfig, TFTrainer
from autodist_ray.strategy import PS, AllReduce
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")
Dataset = tf.data.Dataset


class Shuffled(keras.utils.PyDataset):
    num_batches = 20

    def __init__(self):
        super().__init__()
        self.order = np.arange(120)

    def __getitem__(self, index):
        return self.order[6 * index : 6 * index + 6]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def shuffling_generator():
    order = np.arange(120)
    np.random.shuffle(order)
    yield from order.reshape(20, 6)


def sources():
    tens = lambda start: Dataset.range(start, start + 10)
    unseeded = lambda: np.random.default_rng().permutation(120)
    order, rows = unseeded(), iter(np.tile(np.arange(120), 99))
    in_python = lambda function: Dataset.range(120).map(lambda i: tf.numpy_function(function, [i], tf.int64)).batch(6)
    racing = Dataset.range(0, 120, 10).interleave(tens, 12, num_parallel_calls=4, deterministic=False)
    return (
        racing.map(tf.identity).batch(6),
        Dataset.range(0, 120, 60)
        .flat_map(lambda i: Dataset.from_tensor_slices(i + tf.random.shuffle(tf.range(60, dtype=tf.int64))))
        .batch(6),
        Dataset.from_tensor_slices(unseeded()).batch(6),
        Dataset.range(120).batch(6).map(lambda i: tf.gather(order, i)),
        in_python(lambda i: order[i]),
        in_python(lambda _: next(rows)),
        Dataset.range(120).shuffle(120, seed=int(order[0] + 120 * order[1])).batch(6),
        Dataset.range(120).filter(lambda i: i >= 0).shuffle(50).map(tf.identity).batch(6),
        Shuffled(),
        shuffling_generator(),
    )


@pytest.mark.parametrize(("builder", "counts"), [(AllReduce(), (2, 1)), (PS(sync=False), (1, 1))])
def test_no_source_loses_or_doubles_a_row(builder, counts):
    def step(seen, *batches):
        counted = [tf.reduce_sum(tf.one_hot(rows, 120), axis=0) for rows in batches]
        seen.assign_add(counted)
        return tf.reduce_sum(counted)

    with TFTrainer(
        builder, step, lambda: tf.Variable(tf.zeros([10, 120]), False), sources, scaling_config=on_cpus(*counts)
    ) as trainer:
        for epochs in (1, 2, 3):
            trainer.fit(verbose=False)
            np.testing.assert_allclose(trainer.get_model().numpy() * sum(counts), epochs, rtol=1e-6)
        trainer.train(20)
        np.testing.assert_allclose(trainer.get_model().numpy() * sum(counts), 3 + sum(counts), rtol=1e-6)


def test_handed_out_batches_keep_their_structure_and_their_place(tmp_path):
    def data_creator():
        for number in range(7):
            yield {
                "n": number,
                "text": [f"é{number}"],
                "ragged": tf.ragged.constant([[True] * (number + 1), []]),
                "none": None,
            }

    step = lambda model, batch: (batch["n"], batch["text"][0], tf.size(batch["ragged"]))
    expected = lambda *numbers: [(number, f"é{number}".encode(), number + 1) for number in numbers]
    with TFTrainer(AllReduce(), step, tf.Module, data_creator, scaling_config=on_cpus(1, 1)) as trainer:
        assert list(trainer.train(4).values()) == expected(6, 0)
        path = trainer.save(tmp_path)
        trainer.train(2)
        trainer.restore(path)
        assert list(trainer.train().values()) == expected(1, 2)


def logged(path):
    def work(number):
        with open(path, "a") as file:
            file.write("x")
        return number

    return lambda number: tf.reshape(tf.numpy_function(work, [number], tf.int64), [])


@pytest.mark.parametrize("map_first", [False, True])
def test_each_replica_maps_only_its_own_rows_in_the_order_of_one_process(tmp_path, map_first):
    def pipeline(path):
        rows = Dataset.range(240)
        rows = rows.map(logged(path)).shuffle(240, seed=3) if map_first else rows.shuffle(240, seed=3).map(logged(path))
        return rows.batch(8)

    data_creator = lambda: pipeline(tmp_path / f"replica{threading.get_native_id()}")
    tf.random.set_seed(None)  # An earlier test's would be mixed into the shuffle's own.
    alone = pipeline(tmp_path / "alone")
    expected = [batch.numpy().tolist() for _ in range(2) for batch in alone]
    with TFTrainer(
        AllReduce(), lambda model, x: x, tf.Module, data_creator, scaling_config=on_cpus(1, 1, 1)
    ) as trainer:
        assert [batch.tolist() for _ in range(20) for batch in trainer.train().values()] == expected
    work = [path.stat().st_size for path in tmp_path.glob("replica*")]
    assert len(work) == 3 and max(work) <= 1.3 / 3 * 480


@pytest.mark.parametrize("is_dealt", [True, False])
def test_a_restore_maps_nothing_that_came_before_it(tmp_path, is_dealt):
    def pipeline():
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # How far that reads ahead depends on the clock.
        rows = Dataset.range(64).shuffle(64, seed=1).repeat()
        return rows.map(logged(tmp_path / "work")).batch(3).with_options(options)

    data_creator = pipeline if is_dealt else lambda context: pipeline()
    options = {"scaling_config": on_cpus(1, 1), "failure_config": FailureConfig(timeout_s=60)}
    with TFTrainer(AllReduce(), lambda model, x: x, tf.Module, data_creator, **options) as trainer:
        trainer.train(300)
        path, unbroken = trainer.save(tmp_path), trainer.train(50)
        before = (tmp_path / "work").stat().st_size
        trainer.restore(path)
        np.testing.assert_equal(trainer.train(50), unbroken)
    assert (tmp_path / "work").stat().st_size - before < 2 * (50 + 10) * 3
