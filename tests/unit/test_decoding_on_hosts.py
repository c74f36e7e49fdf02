"""The driver reads a pipeline's files and the hosts decode them, which gives the pipeline's own batches."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from autodist_ray import distribute
from autodist_ray.driver.distribute import detour, pipeline, sources, workload
from autodist_ray.payload.batches import Shares, TensorBatch
from autodist_ray.payload.decoded import EncodedRows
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
}
KEPT = {
    "arrays that are made smaller": lambda folder: resized(4),
    "a seeded shuffle": lambda folder: named(folder).map(load).shuffle(5, seed=1).batch(4),
    "a cache": lambda folder: named(folder).map(load).cache().batch(4),
    "a filter": lambda folder: named(folder).map(load).filter(lambda x, y: y > 0).batch(4),
    "rows that are mixed": lambda folder: named(folder).map(load).batch(4).map(lambda x, y: (x + x[::-1], y)),
    "a constant for each row": lambda f: named(f).map(load).batch(2).map(lambda x, y: (x, y * [1.0, 2.0])),
    "open shapes": lambda f: named(f).map(lambda path, y: tf.io.decode_jpeg(tf.io.read_file(path))).padded_batch(4),
    "a draw in the picture's shape": lambda f: named(f).map(load).map(lambda x, y: (tf.random.shuffle(x), y)).batch(4),
    "a variable": with_a_variable,
}


def passes(make, folder, is_moved):
    """Two calls' first two passes each."""
    keras.utils.set_random_seed(0)
    dataset, found = make(folder), []
    for _ in range(2):
        source = sources.source_of(None, {"x": dataset, "shuffle": False}) if is_moved else None
        for _ in range(2):
            found += [batch.load() for batch in source.open_pass()] if source else list(dataset)
    return found


def assert_same_batches(make, folder):
    ours, theirs = passes(make, folder, True), passes(make, folder, False)
    tf.nest.assert_same_structure(ours, theirs)
    for own, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs)):
        np.testing.assert_array_equal(own.numpy(), other.numpy(), strict=True)


@pytest.mark.versions
@pytest.mark.parametrize("name", MOVED)
def test_a_pipeline_that_is_cut_gives_its_own_batches(threads, folder, name):
    assert pipeline.for_hosts(MOVED[name](folder))
    assert_same_batches(MOVED[name], folder)


@pytest.mark.parametrize("name", KEPT)
def test_what_does_not_commute_with_the_decoding_keeps_it_on_the_driver(folder, name):
    assert pipeline.for_hosts(KEPT[name](folder)) is None


def test_a_shuffle_with_no_seed_moves_only_if_it_is_drawn_anew(folder):
    tf.random.set_seed(None)
    assert pipeline.for_hosts(named(folder).map(load).shuffle(5).batch(4))
    assert not pipeline.for_hosts(named(folder).map(load).shuffle(5, reshuffle_each_iteration=False).batch(4))


STAGES = [
    lambda data: data.map(augment),
    lambda data: data.map(lambda x, y: (x * y + tf.random.normal([3]), y)),
    lambda data: data.map(lambda x, y: (tf.cond(y > 0, lambda: x, lambda: -x), tf.reduce_max(x))),
    lambda data: data.shuffle(4),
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


def test_a_batch_that_was_begun_ahead_is_the_same(threads, folder):
    data = named(folder).map(load).batch(4)
    batches = list(sources.source_of(None, {"x": data, "shuffle": False}).open_pass())
    shares = Shares([(batch, None) for batch in batches], [])
    for expected in data:
        np.testing.assert_array_equal(shares.next(False).flat[0], expected[0])
        shares.coming()


def test_a_batch_of_text_counts_its_bytes():
    assert TensorBatch(tf.constant(["x" * 1000] * 4)).nbytes >= 4000
