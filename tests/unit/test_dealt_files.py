"""A pipeline that shuffles its files with no seed is read by the hosts, and every row comes once a pass."""

import os
import types
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray.data.lanes import DealtFiles, dealt_files
from autodist_ray.driver.distribute.input.pipelines import route_of
from autodist_ray.driver.distribute.remote_step import RemoteStep
from autodist_ray.payload import lanes
from autodist_ray.payload.lanes import LaneRows
from autodist_ray.protocol.messages import Lane
from autodist_ray.strategy import PS
from tests.support import pictures, texts
from tests.support.alone import block
from tests.support.threads import in_threads, losing

long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`", "ignore:Your input ran out")


@pytest.fixture(autouse=True)
def no_seed():
    tf.random.set_seed(None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return texts.written_to(pictures.written_to(tmp_path_factory.mktemp("files")))


def nobody(readers):
    return types.SimpleNamespace(readers=lambda: readers, ask=lambda question: None)


def of_csv(folder):
    data = tf.data.experimental.make_csv_dataset(
        f"{folder}/*.csv", 4, column_defaults=[0, ""], label_name="number", num_epochs=1, shuffle_buffer_size=9
    )
    return data.map(lambda x, y: (tf.strings.length(x["text"]), y / texts.COUNT))


def of_pictures(folder):
    paths = sorted(tf.io.gfile.glob(f"{folder}/*/*.jpg"))
    named = tf.data.Dataset.from_tensor_slices((paths, np.arange(len(paths), dtype="float32") / texts.COUNT))
    return named.shuffle(len(paths)).map(pictures.load, tf.data.AUTOTUNE).map(pictures.augment).batch(4)


DEALT = {
    "records": texts.of_records,
    "lines": texts.of_lines,
    "CSV": of_csv,
    "pictures": of_pictures,
    "rows that are repeated": lambda folder: texts.records(folder).repeat(2).map(texts.parser()).padded_batch(4),
    "batches that are repeated": lambda folder: texts.of_lines(folder).repeat(2),
    "a filter": lambda folder: (
        texts.records(folder).map(texts.parser()).filter(lambda x, y: tf.size(x) > 1).padded_batch(4)
    ),
    "URIs": lambda folder: texts.of_lines(f"file://{folder}"),
}
NOT_DEALT = {
    "a seed": lambda folder: texts.of_records(folder, seed=1),
    "files in order": lambda f: (
        tf.data.TextLineDataset(tf.data.Dataset.list_files(f"{f}/*.csv", False)).shuffle(9).batch(4)
    ),
    "take": lambda folder: texts.records(folder).take(5).batch(4),
    "batches that are skipped": lambda folder: texts.of_lines(folder).skip(1),
    "a cache": lambda folder: texts.records(folder).cache().batch(4),
    "numbered rows": lambda folder: texts.records(folder).enumerate().batch(4),
    "Python": lambda f: texts.records(f).filter(lambda x: tf.numpy_function(lambda: True, [], tf.bool)).batch(4),
    "names that are made": lambda f: (
        tf.data.Dataset.from_tensor_slices(["0", "1"])
        .shuffle(2)
        .flat_map(lambda name: tf.data.TextLineDataset(f + "/" + name + ".csv"))
        .batch(4)
    ),
    "no files": lambda folder: tf.data.Dataset.range(9).shuffle(9).map(tf.strings.as_string).batch(4),
}


def labels_by_batch(batches):
    return [np.round(np.asarray(y) * texts.COUNT).astype(int).tolist() for _, y in batches]


def assert_same_rows(ours, theirs):
    assert list(map(len, ours)) == list(map(len, theirs))
    assert sorted(row for batch in ours for row in batch) == sorted(row for batch in theirs for row in batch)


@pytest.mark.versions
@pytest.mark.parametrize("name", DEALT)
def test_a_pass_has_the_rows_and_the_sizes_of_the_pipelines_own(threads, folder, name):
    data = DEALT[name](folder)
    route = route_of(data, nobody(3))
    assert route.in_words().startswith("the hosts read the")
    passes = [labels_by_batch(batch.load() for batch in route.open_pass()) for _ in range(3)]
    assert_same_rows(passes[0], labels_by_batch(data))
    assert name != "records" or passes[0] != passes[1] != passes[2]


@pytest.mark.parametrize("name", NOT_DEALT)
def test_a_pipeline_whose_order_or_state_counts_is_not_dealt(threads, folder, name):
    assert not route_of(NOT_DEALT[name](folder), nobody(3)).in_words().startswith("the hosts read")


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0, 1, 4, 130]), min_size=2, max_size=4),
    st.integers(1, 5),
    st.sampled_from([1, 3, 200]),
    st.booleans(),
)
def test_any_files_give_every_row_once(tmp_path_factory, lengths, readers, size, drops):
    folder = texts.written_to(tmp_path_factory.mktemp("any"), lengths)
    files = tf.data.Dataset.list_files(f"{folder}/*.gz")
    data = tf.data.TFRecordDataset(files, "GZIP").batch(size, drops)
    with in_threads():
        route = route_of(data, nobody(readers))
        ours = [batch.load().numpy().tolist() for batch in route.open_pass()]
    theirs = [batch.numpy().tolist() for batch in data]
    assert route.in_words().startswith("the hosts read") and list(map(len, ours)) == list(map(len, theirs))
    assert len({row for batch in ours for row in batch}) == sum(map(len, theirs))


def test_a_lane_gives_the_same_rows_and_draws_whenever_it_is_read(folder):
    rows = texts.records(folder).map(lambda x: (x, tf.random.uniform([])), 4, deterministic=False)
    files = dealt_files(rows.filter(lambda x, drawn: drawn > 0.3).shuffle(7))
    read = [list(files.rows_of(Lane(None, seed, 0, 1)).as_numpy_iterator()) for seed in (1, 1, 2)]
    assert read[0] == read[1] != read[2] and len({drawn for _, drawn in read[0]}) == len(read[0])


def test_files_that_differ_are_told_apart(tmp_path):
    files = dealt_files(texts.records(texts.written_to(tmp_path)))
    assert files.are_here()
    texts.written_to(tmp_path, (19, 0, 1, 8, 11))
    assert not files.are_here()
    os.remove(tmp_path / "0.gz")
    assert not files.are_here()


@pytest.fixture
def dealt(threads, monkeypatch):
    """Whether each batch that the hosts got was only described."""
    found, deal = [], RemoteStep.deal

    def noting(step, run, items):
        shares = deal(step, run, items)
        found.extend(isinstance(shares[0].wholes.get(at), LaneRows) for at in range(len(items)))
        return shares

    monkeypatch.setattr(RemoteStep, "deal", noting)
    monkeypatch.setattr(lanes, "_BLOCK_ROWS", 3)
    return found


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("records", (2, 1)),
        ("lines", (2, 1)),
        *(pytest.param(name, counts, marks=long) for name in DEALT for counts in [(1,), (1, 1, 1), (1, 3)]),
    ],
)
def test_every_row_is_trained_on_once_an_epoch_though_a_host_is_lost(dealt, folder, name, counts):
    alone, ours = texts.Counting(), texts.Counting()
    alone.fit(DEALT[name](folder), epochs=3, verbose=0)
    with losing(lambda number: number == 4) as calls, block(counts=counts) as run:
        ours.fit(DEALT[name](folder), epochs=3, validation_data=DEALT[name](folder), verbose=0)
    np.testing.assert_array_equal(ours.seen.numpy(), alone.seen.numpy())
    assert int(ours.optimizer.iterations) == int(alone.optimizer.iterations) and len(calls) > 4
    assert sum(dealt) > 0.8 * len(dealt) and "Input: the hosts read the" in run.explain()


def test_an_endless_pipeline_goes_from_pass_to_pass_with_a_batch_hook(dealt, folder):
    model, data = texts.Counting(), texts.records(folder).repeat().map(texts.parser()).padded_batch(3, ([6], []))
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)
    with block():
        model.fit(data, epochs=2, steps_per_epoch=texts.COUNT // 3, callbacks=[hook], verbose=0)
    assert set(model.seen.numpy()) == {2} and sum(dealt) > 20


@pytest.mark.parametrize("from_call", [1, 3])
def test_if_a_host_lacks_the_files_the_driver_reads_them(dealt, folder, from_call):
    """The host may be one that comes in after a failure."""
    model, asked = texts.Counting(), []

    def are_here(files):
        asked.append(files)
        return len(asked) < from_call

    with mock.patch.object(DealtFiles, "are_here", are_here), losing(lambda number: number == 4), block() as run:
        model.fit(texts.of_lines(folder), epochs=3, verbose=0)
    assert set(model.seen.numpy()) == {3} and any(dealt) == (from_call > 1) and not dealt[-1]
    assert "a host lacks its files" in run.explain()


def test_a_damaged_file_raises_what_it_does_alone(dealt, tmp_path):
    folder = texts.written_to(tmp_path)
    (tmp_path / "3.gz").write_bytes((tmp_path / "3.gz").read_bytes()[:-30])
    with pytest.raises(tf.errors.DataLossError), block():
        texts.Counting().fit(texts.of_records(folder), epochs=2, verbose=0)


@long
def test_stale_replicas_get_every_row_too(dealt, folder):
    with block(PS(staleness=1)):
        for make in (texts.of_lines, texts.of_records):
            model = texts.regressor()
            model.fit(make(folder), epochs=2, verbose=0)
            assert int(model.optimizer.iterations) == 2 * texts.BATCHES
