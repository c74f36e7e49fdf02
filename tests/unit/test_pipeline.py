"""A rearranged pipeline gives the batches that TensorFlow's own iteration does."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray.runtime.data.fingerprints import fingerprint
from autodist_ray.runtime.data.pipeline import Pipeline

STAGES = {
    "map": lambda rows: rows.map(lambda x: 2 * x + 1),
    "parallel map": lambda rows: rows.map(lambda x: x + 100, num_parallel_calls=2),
    "shuffle": lambda rows: rows.shuffle(7, seed=5),
    "fixed shuffle": lambda rows: rows.shuffle(50, seed=6, reshuffle_each_iteration=False),
    "skip": lambda rows: rows.skip(2),
    "take": lambda rows: rows.take(17),
    "prefetch": lambda rows: rows.prefetch(1),
    "filter": lambda rows: rows.filter(lambda x: tf.reduce_sum(x) % 5 > 0),
}
SOME = st.lists(st.sampled_from(sorted(STAGES)), max_size=2)


def build(below, above, repeat, repeats_rows):
    rows = tf.data.Dataset.from_tensor_slices(np.arange(23))
    for name in below:
        rows = STAGES[name](rows)
    rows = (rows.repeat(repeat) if repeats_rows else rows).batch(3)
    for name in above:
        # Beneath a shuffle, which reads ahead, how far a `take` reaches is not defined.
        rows = rows if name == "take" else STAGES[name](rows)
    return rows if repeats_rows else rows.repeat(repeat)


@pytest.mark.versions
@settings(max_examples=60)
@given(SOME, SOME, st.sampled_from([1, 3, -1]), st.booleans(), st.integers(0, 2), st.integers(0, 30), st.integers(1, 3))
def test_any_place_of_any_pass(below, above, repeat, repeats_rows, passes, index, stride):
    passes = 0 if repeat < 0 else passes
    as_lists = lambda batches, count: [batch.numpy().tolist() for batch in itertools.islice(batches, count)]
    alone = build(below, above, repeat, repeats_rows)
    expected = [as_lists(alone, 70) for _ in range(passes + 1)][-1]
    pipeline = Pipeline(build(below, above, repeat, repeats_rows), lambda: None)
    assert as_lists(pipeline.open(passes, index, stride), 12) == expected[index::stride][:12]


def test_skipping_in_a_source_that_cannot_seek_counts_as_progress():
    ticks = []
    rows = tf.data.Dataset.from_generator(lambda: range(50), output_signature=tf.TensorSpec([], tf.int64))
    pipeline = Pipeline(rows.map(lambda x: -x).batch(2), lambda: ticks.append(1))
    assert [batch.numpy().tolist() for batch in pipeline.open(0, 23, 2)] == [[-46, -47]]
    assert (len(ticks), pipeline.length) == (23, 25)


def test_copies_are_trusted_only_if_they_are_known_to_agree(tmp_path):
    (tmp_path / "lines").write_text("1\n2\n")
    files = tf.data.Dataset.from_tensor_slices([str(tmp_path / "lines")])
    of = lambda rows: fingerprint(Pipeline(rows.batch(2), lambda: None))
    ragged = lambda *rows: tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows))
    read = lambda **options: files.interleave(tf.data.TextLineDataset, 2, **options).map(tf.strings.to_number)
    assert of(ragged([1], [2, 3])) == of(ragged([1], [2, 3])) != of(ragged([2, 3], [1]))
    assert of(read()) == of(read()) is not None
    assert of(tf.data.TextLineDataset(str(tmp_path / "lines")).map(tf.strings.to_number)) is not None
    assert of(read(num_parallel_calls=2, deterministic=False)) is None
    assert of(read().cache()) is None
