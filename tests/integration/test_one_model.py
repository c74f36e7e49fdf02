"""Vocabularies and the like are the chief's everywhere; and the state is never half changed or silently reset."""

import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from autodist_ray import FailureConfig, Predictor, TFTrainer, to_tune_trainable
from autodist_ray.driver.recovery import snapshots
from autodist_ray.errors import CheckpointError, ConfigError, UnsupportedError
from autodist_ray.strategy import AllReduce, Auto
from tests.support.cluster import ROOT, run_python
from tests.support.joined import batched
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")
WORDS = np.array([f"wörd{number}" for number in range(12)], object)


class Drawn(keras.Model):
    """Every build makes all of its state differently."""

    def __init__(self):
        super().__init__()
        draw = np.random.default_rng()
        self.lookup = layers.StringLookup(vocabulary=list(draw.permutation(WORDS)))
        self.text, self.bins, self.scale = (
            layers.TextVectorization(output_mode="tf_idf"),
            layers.Discretization(num_bins=3),
            layers.Normalization(),
        )
        self.text.adapt([*WORDS, *draw.choice(WORDS, 30)])
        for layer in (self.bins, self.scale):
            layer.adapt(draw.uniform(0, 12, (9, 1)).astype("float32"))
        self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(WORDS, draw.permutation(12)), -1)
        self.projection = tf.constant(draw.normal(size=(13, 2)), tf.float32)
        self.embedding = layers.Embedding(13, 2)

    def call(self, words):
        number = tf.cast(self.table.lookup(words), tf.float32)[:, None]
        rest = self.text(words) @ self.projection + tf.cast(self.bins(number), tf.float32) + self.scale(number)
        return self.embedding(self.lookup(words)) + rest


@pytest.mark.long
def test_one_vocabulary_on_replicas_in_checkpoints_and_on_the_driver(tmp_path):
    start = lambda: TFTrainer(
        AllReduce(), lambda model, x: model(x), Drawn, lambda: WORDS, scaling_config=on_cpus(2, 1)
    )
    with start() as trainer:
        chief, other = trainer.train().values()
        model, path = trainer.get_model(), trainer.save(tmp_path)
    with start() as trainer:
        trainer.restore(path)
        restored = trainer.train().values()
    for outputs in (other, *restored, model(tf.constant(WORDS)), Predictor(path, Drawn).predict(WORDS)):
        np.testing.assert_allclose(outputs, chief, atol=1e-5)
    assert model.lookup.get_config()["vocabulary"] == model.lookup.get_vocabulary()


def test_tables_that_cannot_be_made_the_chiefs_are_refused():
    def sized_by_rank(context):
        lookup = layers.StringLookup(vocabulary=list(WORDS[: 5 + context.rank]), name="words")
        return keras.Sequential(
            [keras.Input([], dtype="string"), lookup, layers.Embedding(lookup.vocabulary_size(), 2)]
        )

    def hidden(context):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [context.rank]), -1)
        return lambda words: table.lookup(words)

    for model_creator, message in ((sized_by_rank, "vocabulary of words"), (hidden, "differ in their lookup tables")):
        with pytest.raises(UnsupportedError, match=message):
            TFTrainer(
                AllReduce(), lambda model, x: model(x), model_creator, lambda: WORDS, scaling_config=on_cpus(1, 1)
            )


def counting(**options):
    step = lambda w, x: (keras.optimizers.SGD(1.0).apply([-x], [w]), w)[1]
    return TFTrainer(AllReduce(), step, lambda: tf.Variable(0.0), lambda: 1.0, scaling_config=on_cpus(1), **options)


def test_a_lost_snapshot_and_a_full_disk_never_leave_another_state(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with counting(failure_config=FailureConfig(max_failures=2)) as trainer:
        # As after a failure, but without the wait for new processes.
        lose_the_runners = trainer._supervisor._hosting.stop
        trainer.train(5)
        path = trainer.save(tmp_path / "saved")
        trainer.train(7)
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="temporary folder"):
            patch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
            trainer.restore(path)
        assert [*trainer.train().values(), trainer.step_count] == [13, 13]
        lose_the_runners()
        assert [*trainer.train().values(), trainer.step_count] == [14, 14]

        shutil.rmtree(next(tmp_path.glob("autodist_ray-snapshot-*")))
        lose_the_runners()
        for _ in range(2):
            with pytest.raises(CheckpointError, match="snapshot to go back to is lost"):
                trainer.train()
        trainer.restore(path)
        assert [*trainer.train().values(), trainer.step_count] == [6, 6]


def test_a_runs_name_stays_inside_its_folder_and_is_used_once(tmp_path):
    with counting() as trainer:
        fit = lambda epochs, name, **more: trainer.fit(
            epochs, storage_path=tmp_path / "runs", name=name, verbose=False, **more
        )
        for name in ("../x", "a/../../x", "."):
            with pytest.raises(ConfigError, match="inside storage_path"):
                fit(1, name)
        first, second = fit(2, "first"), fit(1, "second")
        written = Path(first.path, "result.json").read_text()
        for resumed in (None, second.checkpoint):
            with pytest.raises(ConfigError, match="holds an earlier run"):
                fit(3, "first", resume_from_checkpoint=resumed)
        assert (trainer.step_count, Path(first.path, "result.json").read_text()) == (3, written)
        assert fit(3, "first", resume_from_checkpoint=first.path).metrics["step"] == 3
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.long
def test_a_tune_trial_with_moving_averages_equals_one_fit(tmp_path):
    def model_creator():
        model = keras.Sequential([keras.Input([1]), layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8), "mse")
        return model

    x = np.linspace(-1, 1, 16, dtype="float32")[:, None]
    data_creator = lambda: batched((x, 2 * x + 1), 4)
    trainable, losses = to_tune_trainable(AllReduce(), None, model_creator, data_creator, scaling_config=on_cpus(1)), []
    for number in range(2):
        trial = trainable({})
        if number:
            trial.load_checkpoint(str(tmp_path / "0"))
        losses += [trial.step()["loss"] for _ in range(2)]
        trial.save_checkpoint(str(tmp_path / str(number)))
        trial.cleanup()
    alone = model_creator()
    assert losses == pytest.approx(
        alone.fit(data_creator(), epochs=4, shuffle=False, verbose=0).history["loss"], abs=1e-6
    )
    np.testing.assert_allclose(Predictor(tmp_path / "1", model_creator).predict(x), alone(x), atol=1e-6)


def test_auto_does_not_count_a_model_that_is_already_built_against_free_memory():
    def model_creator():
        from autodist_ray.common import process

        def twice(real=process.free_bytes, calls=iter([False, True])):  # noqa: B008
            process.free_bytes = real if next(calls) else twice
            return 1e7

        process.free_bytes = twice
        return tf.Variable(tf.zeros([1_000_000]))

    step = lambda w, x: keras.optimizers.SGD(1.0).apply([w + x], [w])
    with TFTrainer(Auto(), step, model_creator, lambda: 1.0, scaling_config=on_cpus(1)) as trainer:
        (free,) = trainer._supervisor.run.measurements.cluster.memory.values()
        assert 1.4e7 <= free < 1e9  # What timing the step has taken counts as free too.


TWO_RAYS = """
import ray
from autodist_ray.cluster import connection

connection.join_running_cluster = lambda: False
from autodist_ray import ScalingConfig
old = connection.Connection(ScalingConfig())
ray.shutdown()
new = connection.Connection(ScalingConfig())
old.close()
print("after the old one:", ray.is_initialized())
new.close()
print("after the new one:", ray.is_initialized())
"""


@pytest.mark.long
def test_closing_an_old_trainers_connection_leaves_a_later_ray_alone():
    printed = run_python("-c", TWO_RAYS, cwd=ROOT)
    assert "after the old one: True\n" in printed and "after the new one: False\n" in printed
