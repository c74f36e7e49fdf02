"""A trainer's rows after a failure: each once a pass, and the batches since the snapshot as they were."""

import itertools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray import TFTrainer
from autodist_ray.driver.recovery.ledger import Ledger
from autodist_ray.protocol.position import KnownPass
from autodist_ray.runtime.data import fingerprints, recall
from autodist_ray.runtime.data.marks import Marker, hashes_of
from autodist_ray.runtime.data.pipeline import Pipeline
from autodist_ray.runtime.data.streams import reader_of
from autodist_ray.strategy import AllReduce
from tests.support.layouts import on_cpus
from tests.support.threads import losing


def in_batches(ids, size):
    return [
        {"id": tf.constant(ids[at : at + size]), "name": tf.strings.as_string(ids[at : at + size])}
        for at in range(0, len(ids), size)
    ]


def read_again(batches, known, index):
    reader = reader_of(iter(batches), lambda passes: iter(batches), lambda: None)
    return list(recall.Recalled(reader, {0: KnownPass(list(map(hashes_of, known)))}, lambda: None).open(0, index, 1))


def ids_of(batches):
    return [batch["id"].numpy().tolist() for batch in batches]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 25), min_size=1, max_size=30), st.integers(1, 5), st.data())
def test_any_other_order_gives_the_same_batches_and_then_the_rows_that_are_left(ids, size, data):
    before, after = in_batches(ids, size), in_batches(data.draw(st.permutations(ids)), size)
    known = data.draw(st.integers(1, len(before)))
    index = data.draw(st.integers(0, known))
    found = ids_of(read_again(after, before[:known], index))
    assert found[: known - index] == ids_of(before[index:known])
    assert sorted(itertools.chain(*found)) == sorted(ids[index * size :])
    assert len(found) == len(before) - index


def test_rows_that_are_altered_at_random_go_on_from_their_place():
    chance, ids = np.random.RandomState(0), np.arange(1, 61)
    before, after = (in_batches(ids * chance.choice([-1, 1], 60), 4) for _ in range(2))
    assert ids_of(read_again(after, before[:9], 5)) == ids_of(after[5:])


def test_a_pass_too_large_to_search_still_has_each_row_once(monkeypatch):
    monkeypatch.setattr(recall, "_HELD_BYTES", 200)
    before, after = (in_batches(np.random.RandomState(seed).permutation(200), 4) for seed in range(2))
    found = ids_of(read_again(after, before[:30], 20))
    assert sorted(itertools.chain(*found)) == sorted(itertools.chain(*ids_of(before[20:])))


def test_batches_that_cannot_be_taken_apart_are_known_whole():
    before = [{"id": tf.constant([n]), "more": tf.ragged.constant([[n] * n])} for n in range(1, 7)]
    assert ids_of(read_again(before[::-1], before[:4], 2)) == [[3], [4], [6], [5]]


def test_new_shards_skip_what_any_replica_has_used():
    ledger, ids = Ledger(shards_itself=True), np.arange(72)
    for rank in range(3):
        marker = Marker()
        for index, batch in enumerate(in_batches(ids[rank::3], 2)[:6]):
            marker.note(0, index, batch)
        ledger.add({rank: {0: marker.take()}})
    known, left = ledger.known([[[0, 4]]] * 3, 2), []
    for rank, shard in enumerate(np.split(ids, 2)):
        reader = reader_of(iter(in_batches(shard[::-1], 2)), None, lambda: None)
        left += itertools.chain(*ids_of(recall.Recalled(reader, known[rank][0], lambda: None).open(0, 6, 1)))
    assert sorted(left) == list(range(24, 72))


def unordered_generator():
    ids = np.random.default_rng().permutation(48)
    return iter([ids[at : at + 4] for at in range(0, 48, 4)])


def unordered_pipeline():
    return tf.data.Dataset.from_tensor_slices(np.random.default_rng().permutation(48)).batch(4)


def unordered_shard(context):
    return tf.data.Dataset.from_tensor_slices(np.random.default_rng().permutation(24) * 2 + context.rank).batch(4)


@pytest.mark.parametrize(
    ("data_creator", "counts"), [(unordered_generator, (1, 1)), (unordered_pipeline, (1,)), (unordered_shard, (1, 1))]
)
def test_a_trainer_repeats_the_batches_of_an_unordered_source(threads, data_creator, counts):
    def step(seen, order, optimizer, ids):
        hot = tf.reduce_sum(tf.one_hot(ids, 48), 0) * len(counts)
        optimizer.apply([-hot, -hot * tf.cast(optimizer.iterations + 1, tf.float32)], [seen, order])

    model_creator = lambda: (tf.Variable(tf.zeros(48)), tf.Variable(tf.zeros(48)), keras.optimizers.SGD(1.0))
    options, steps = {"scaling_config": on_cpus(*counts), "failure_config": {"snapshot_every": 3}}, 12 // len(counts)
    with TFTrainer(AllReduce(), step, model_creator, data_creator, **options) as trainer:
        trainer.train(4)
        order = trainer.get_model()[1].numpy()
        with losing(lambda number: number == 1):
            trainer.train(steps - 4)
        seen, later = (variable.numpy() for variable in trainer.get_model()[:2])
        assert trainer._supervisor.failures == 1
        np.testing.assert_array_equal(seen, 1)
        np.testing.assert_array_equal(later[order > 0], order[order > 0])
        trainer.train(steps)
        np.testing.assert_array_equal(trainer.get_model()[0], 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda name: tf.data.TextLineDataset([name]).map(tf.strings.length).batch(2),
        lambda name: (
            tf.data.Dataset.from_tensor_slices([name]).interleave(tf.data.TextLineDataset).map(tf.strings.length)
        ),
        lambda name: tf.data.Dataset.from_tensor_slices([name]).map(tf.io.read_file).batch(1),
    ],
)
def test_files_of_one_name_are_the_same_only_if_their_bytes_are(tmp_path, make):
    def fingerprint(text):
        (tmp_path / "rows.txt").write_text(text)
        return fingerprints.fingerprint(Pipeline(make(str(tmp_path / "rows.txt")), lambda: None))

    assert fingerprint("a\nb\n") == fingerprint("a\nb\n") is not None
    assert fingerprint("a\nb\n") != fingerprint("b\na\n")


def test_files_whose_names_are_computed_are_read_by_one_replica(tmp_path):
    names, joined = tf.data.Dataset.from_tensor_slices(["a"]), lambda name: f"{tmp_path}{os.sep}" + name
    for dataset in (
        names.map(lambda name: tf.io.read_file(joined(name))),
        names.flat_map(lambda name: tf.data.TextLineDataset(joined(name))).map(tf.strings.length),
        names.cache(str(tmp_path / "cache")).map(tf.strings.length),
    ):
        assert fingerprints.fingerprint(Pipeline(dataset, lambda: None)) is None


@settings(max_examples=40)
@given(
    dtypes=st.lists(st.sampled_from(["uint8", "int32", "float32", "bfloat16", "float64"]), min_size=1, max_size=8),
    width=st.sampled_from([1, 3, 40, 300]),
    size=st.integers(1, 5),
)
def test_a_rows_hash_depends_on_its_values_and_their_places_alone(dtypes, width, size):
    """All rows are ones, but for a two in some place."""
    count = min(len(dtypes) * width, 24)
    values = 1 + np.eye(count, len(dtypes) * width)
    columns = [tf.cast(own, dtype) for own, dtype in zip(np.split(values, len(dtypes), axis=1), dtypes)]
    whole, marker = hashes_of(tuple(columns)), Marker(delay_s=60)
    for index, start in enumerate(range(0, count, size)):
        marker.note(0, index, tuple(column[start : start + size] for column in columns))
    (marks,) = marker.take()
    assert marks.hashes.tolist() == whole.tolist() and len(set(whole.tolist())) == count
