"""The driver reads a pipeline's raw rows and the hosts run its maps, which gives the pipeline's own batches."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray import distribute
from autodist_ray.driver.distribute import detour, workload
from autodist_ray.driver.distribute.input import sources
from autodist_ray.driver.distribute.input.pipelines import route_of
from autodist_ray.payload.batches import TensorBatch
from autodist_ray.payload.decoded import EncodedRows
from tests.support import texts
from tests.support.alone import assert_as_alone, assert_close, block, outcome
from tests.support.pictures import COUNT, augment, classifier, load, named, written_to
from tests.support.pretending import computing_takes, replicas_of, tiny
from tests.support.threads import in_threads, losing


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written_to(tmp_path_factory.mktemp("pictures"))


def of_records(folder):
    def record(path, label):
        picture = tf.train.Feature(bytes_list={"value": [tf.io.read_file(path).numpy()]})
        features = {"picture": picture, "label": tf.train.Feature(float_list={"value": [label]})}
        return tf.train.Example(features={"feature": features}).SerializeToString()

    def parse(text):
        kinds = {"picture": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.float32)}
        found = tf.io.parse_single_example(text, kinds)
        picture = tf.io.decode_image(found["picture"], 3, expand_animations=False)
        return {"picture": tf.image.resize(picture, [8, 8]), "text": tf.strings.as_string(found["label"])}

    return tf.data.Dataset.from_tensor_slices([record(*each) for each in named(folder)]).map(parse).batch(4)


def zipped(folder):
    pictures = named(folder).map(lambda path, label: load(path, label)[0])
    return tf.data.Dataset.zip(pictures, tf.data.Dataset.range(100).shuffle(100, seed=1)).batch(4)


def with_captures(folder):
    mean = tf.constant(np.arange(192, dtype="float32").reshape(8, 8, 3))
    return named(folder).map(load).map(lambda x, y: (x - mean, y)).batch(4).map(lambda x, y: (x * mean, y))


def with_python(folder):
    counted = iter(range(1000))
    number = lambda: tf.ensure_shape(tf.numpy_function(lambda: np.float32(next(counted)), [], tf.float32), [])
    return named(folder).map(load).map(lambda x, y: (x + number(), y)).batch(4)


def with_a_variable(folder):
    scale = tf.Variable(2.0)
    return named(folder).map(load).map(lambda x, y: (x * scale, y)).batch(4)


def of_keras(folder, **options):
    return keras.utils.image_dataset_from_directory(folder, image_size=(8, 8), batch_size=4, verbose=False, **options)


def resized(side):
    pictures = tf.data.Dataset.from_tensor_slices(np.random.rand(10, 8, 8, 3).astype("float32"))
    return pictures.map(lambda x: tf.image.resize(x, [side, side])).batch(4)


def with_a_keras_layer(folder, before_batch):
    flip = keras.layers.RandomFlip(seed=3)
    data = named(folder).map(load)
    return (
        data.map(lambda x, y: (flip(x), y)).batch(4) if before_batch else data.batch(4).map(lambda x, y: (flip(x), y))
    )


def counting_in_a_variable(folder):
    count = tf.Variable(0.0)
    return named(folder).map(load).map(lambda x, y: (x + count.assign_add(1.0), y)).batch(4)


def with_a_mutable_table(folder):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 2.0)
    return (
        named(folder)
        .map(load)
        .map(lambda x, y: (x, tf.reshape(table.lookup(tf.cast(x[0, 0, 0], tf.int64)), [])))
        .batch(4)
    )


def vectorized(folder):
    layer = keras.layers.TextVectorization(vocabulary=texts.WORDS)
    return tf.data.Dataset.from_tensor_slices([texts.text_of(n) for n in range(11)]).batch(4).map(layer)


def where_it_runs(dataset):
    return route_of(dataset, None).in_words()


MOVED = {
    "arrays that are enlarged": lambda folder: resized(16),
    "files": lambda folder: named(folder).shuffle(COUNT).map(load, tf.data.AUTOTUNE).batch(4).prefetch(2),
    "random augmentation": lambda folder: named(folder).map(load).map(augment).repeat(2).batch(4, True),
    "rescaled": lambda folder: of_keras(folder).map(lambda x, y: (keras.ops.cast(x, "float32") / 255, y)),
    "records": of_records,
    "a zip": zipped,
    "captures": with_captures,
    "Python": with_python,
    "a nested function": lambda folder: named(folder).map(load).map(tf.function(lambda x, y: (x * y, y))).batch(4),
    "a seeded shuffle": lambda folder: named(folder).map(load).shuffle(5, seed=1).batch(4),
    "a shuffle that is repeated": lambda folder: named(folder).map(load).shuffle(5).repeat(2).batch(4),
    "a map before a repeat": lambda f: named(f).map(load).shuffle(5).map(lambda x, y: (-x, y)).repeat(2).batch(4),
    "a shuffle in one order": lambda f: named(f).map(load).batch(2).shuffle(5, reshuffle_each_iteration=False),
    "rows that are mixed": lambda folder: named(folder).map(load).batch(4).map(lambda x, y: (x + x[::-1], y)),
    "a constant for each row": lambda f: named(f).map(load).batch(2).map(lambda x, y: (x, y * [1.0, 2.0])),
    "open shapes": lambda f: named(f).map(lambda path, y: tf.io.decode_jpeg(tf.io.read_file(path))).padded_batch(4),
    "a variable": with_a_variable,
    "a variable that counts": counting_in_a_variable,
    "a random layer": lambda folder: with_a_keras_layer(folder, before_batch=True),
    "a random layer on batches": lambda folder: with_a_keras_layer(folder, before_batch=False),
    "tokens of records": lambda folder: texts.of_records(texts.written_to(folder), seed=1),
    "tokens of lines": lambda folder: texts.of_lines(texts.written_to(folder), seed=1),
    "a vocabulary on batches": vectorized,
    "maps after a filter": lambda f: (
        texts.records(texts.written_to(f), 1).filter(texts.is_long).map(texts.parser()).padded_batch(4)
    ),
}
KEPT = {
    "maps that make its rows smaller": lambda folder: resized(4),
    "its cache": lambda folder: named(folder).map(load).cache().batch(4),
    "its filter": lambda folder: named(folder).map(load).filter(lambda x, y: y > 0).batch(4),
    "maps that cost too little": lambda folder: tf.data.Dataset.range(9).map(lambda x: 2 * x).batch(4),
    "a map that draws": lambda f: named(f).map(load).map(lambda x, y: (tf.random.shuffle(x), y)).batch(4),
    "uses a variable on values": with_a_mutable_table,
    "ragged": lambda f: named(f).map(lambda path, y: tf.strings.split(path, "/")).ragged_batch(4),
}


def passes(make, folder, is_moved):
    """Two calls' first two passes each, and between them one that the script takes itself."""
    keras.utils.set_random_seed(0)
    dataset, found = make(folder), []
    for _ in range(2):
        source = sources.source_of(None, {"x": dataset, "shuffle": False}) if is_moved else None
        for _ in range(2):
            found += [batch.load() for batch in source.open_pass()] if source else list(dataset)
        found += list(dataset)
    return found


def assert_same_batches(make, folder):
    ours, theirs = passes(make, folder, True), passes(make, folder, False)
    tf.nest.assert_same_structure(ours, theirs)
    for own, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs)):
        np.testing.assert_array_equal(own.numpy(), other.numpy(), strict=True)


@pytest.mark.versions
@pytest.mark.parametrize("name", MOVED)
def test_a_pipeline_that_is_cut_gives_its_own_batches(threads, folder, name):
    assert "the hosts run the maps" in where_it_runs(MOVED[name](folder))
    assert_same_batches(MOVED[name], folder)


@pytest.mark.parametrize("name", KEPT)
def test_the_stage_that_keeps_the_maps_on_the_driver_is_named(threads, folder, name):
    said = where_it_runs(KEPT[name](folder))
    assert said.startswith("all of the pipeline runs on the driver, because of") and name in said


def test_an_unseeded_shuffle_in_one_order_keeps_the_order_that_it_has_drawn(threads, folder):
    tf.random.set_seed(None)
    data = named(folder).map(load).shuffle(COUNT, reshuffle_each_iteration=False).batch(COUNT)
    (batch,) = route_of(data, None).open_pass()
    assert isinstance(batch, EncodedRows)
    np.testing.assert_array_equal(batch.load()[0], next(iter(data))[0])


STAGES = [
    lambda data: data.map(augment),
    lambda data: data.map(lambda x, y: (x * y + tf.random.normal([3]), y)),
    lambda data: data.map(lambda x, y: (tf.cond(y > 0, lambda: x, lambda: -x), tf.reduce_max(x))),
    lambda data: data.shuffle(4),
    lambda data: data.shuffle(3, seed=7),
    lambda data: data.skip(1),
    lambda data: data.take(6),
    lambda data: data.repeat(2),
    lambda data: data.prefetch(1),
]


@pytest.mark.long
@settings(max_examples=30)
@given(stages=st.lists(st.sampled_from(STAGES), max_size=4))
def test_any_stages_give_their_own_batches(folder, stages):
    def make(folder):
        data = named(folder).take(8).map(load)
        for stage in stages:
            data = stage(data)
        return data.batch(3)

    with in_threads():
        assert_same_batches(make, folder)


def test_the_hosts_decode_and_the_answer_is_that_of_keras_alone(threads, folder, monkeypatch):
    def program(random):
        data, model = named(folder).shuffle(COUNT).map(load).map(augment).batch(6), classifier()
        history = model.fit(data, epochs=2, validation_data=named(folder).map(load).batch(7), shuffle=False, verbose=0)
        return history.history, model, model.predict(named(folder).map(load).batch(7), verbose=0)

    loaded, plain = [], EncodedRows.load
    monkeypatch.setattr(EncodedRows, "load", lambda self, *fetch: loaded.append(self.rows) or plain(self, *fetch))
    with losing(lambda number: number == 3):
        assert_as_alone(program)
    assert {0, 1, 2} <= set(loaded)  # Shares of 6 rows and of 2, among three replicas.


@pytest.mark.long
@pytest.mark.parametrize(("sending", "is_tried"), [(0.5, False), (2, True)])
def test_decoding_is_tried_on_the_driver_only_over_a_slow_link_and_counts_there(
    threads, folder, monkeypatch, sending, is_tried
):
    timed, plain = [], EncodedRows.load
    monkeypatch.setattr(EncodedRows, "load", lambda self, *fetch: time.sleep(0.1) or plain(self, *fetch))
    monkeypatch.setattr(workload.Workload, "is_held_up", lambda own, fraction: own.step_s > 0 and sending >= fraction)
    monkeypatch.setattr(detour.Detour, "note", lambda own, seconds: timed.append(seconds))
    with computing_takes(tiny), distribute(scaling_config={"use_gpu": False}):
        classifier().fit(named(folder).map(load).batch(6), epochs=3, shuffle=False, verbose=0)
    assert bool(timed) == is_tried and all(seconds >= 0.1 for seconds in timed)


def test_a_broken_file_raises_what_it_does_alone_and_keeps_the_steps(threads, folder, tmp_path):
    def program(random):
        model = classifier()
        with pytest.raises(tf.errors.InvalidArgumentError, match="Unknown image file format"):
            model.fit(named(folder).take(9).concatenate(broken).map(load).batch(3), shuffle=False, verbose=0)
        return model.weights, model.optimizer.iterations

    (tmp_path / "broken.jpg").write_text("no picture")
    broken = tf.data.Dataset.from_tensors((str(tmp_path / "broken.jpg"), 0.0)).repeat(3)
    expected = outcome(program)
    with block():
        assert_close(outcome(program), expected)


def test_decoding_counts_in_the_choice_of_hosts(threads, folder, monkeypatch):
    monkeypatch.setattr(EncodedRows, "load_s", lambda self: 0.1)
    with computing_takes(tiny), distribute(scaling_config={"use_gpu": False}) as run:
        classifier().fit(named(folder).map(load).batch(7), shuffle=False, verbose=0)
    assert replicas_of(run) == 3


@pytest.mark.parametrize("counts", [(2, 1), pytest.param((1,), marks=pytest.mark.long)])
def test_padded_batches_are_made_by_the_replicas_in_turn(threads, folder, monkeypatch, counts):
    def program(random):
        data, model = texts.of_records(texts.written_to(folder), seed=1), texts.regressor()
        history = model.fit(data, epochs=2, validation_data=data, shuffle=False, verbose=0)
        return history.history, model, model.predict(data, verbose=0)

    expected, loaded, plain = outcome(program), [], EncodedRows.load
    monkeypatch.setattr(EncodedRows, "load", lambda self, *fetch: loaded.append(bool(fetch)) or plain(self, *fetch))
    with losing(lambda number: number == 3), block(counts=counts) as run:
        assert_close(outcome(program), expected)
    # The driver makes the first batch of each dataset that Keras is given, and one as the example for the plan.
    assert loaded.count(False) == 4 and loaded.count(True) >= 5 * texts.BATCHES
    assert "Input: the driver reads the rows and fixes their order, and the hosts run the maps." in run.explain()


@pytest.mark.parametrize("counts", [(2, 1), pytest.param((1,), marks=pytest.mark.long)])
def test_a_map_that_drops_rows_from_a_later_batch_goes_back_to_the_driver(threads, folder, counts):
    def program(random):
        def without_one(x, y):
            return x[y != 17 / texts.COUNT], y[y != 17 / texts.COUNT]

        data = tf.data.TFRecordDataset(texts.written_to(folder) + "/0.gz", "GZIP").repeat(2)
        data, model = data.map(texts.parser()).padded_batch(2).map(without_one), texts.regressor()
        history = model.fit(data, validation_data=data, shuffle=False, verbose=0)
        return history.history, model, model.predict(data, verbose=0)

    expected = outcome(program)
    with block(counts=counts) as run:
        assert_close(outcome(program), expected)
    assert "a map that changes the number of a batch's rows" in run.explain()


def test_a_broken_record_in_a_padded_batch_raises_what_it_does_alone_and_keeps_the_steps(threads, folder):
    def program(random):
        sound, model = texts.records(texts.written_to(folder), 1), texts.regressor()
        data = sound.take(21).concatenate(tf.data.Dataset.from_tensors("no record")).concatenate(sound)
        with pytest.raises(tf.errors.InvalidArgumentError, match="Could not parse"):
            model.fit(data.map(texts.parser()).padded_batch(4), shuffle=False, verbose=0)
        return model.weights, model.optimizer.iterations

    assert_as_alone(program)


def test_a_batch_of_text_counts_its_bytes():
    assert TensorBatch(tf.constant(["x" * 1000] * 4)).nbytes >= 4000
