"""Compiled models, epochs, validation and callbacks."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import ray.train
import tensorflow as tf

from autodist_ray import Predictor, TFTrainer
from autodist_ray.callbacks import MLflowLogger, TensorBoardLogger
from autodist_ray.errors import ConfigError, TrainingError
from autodist_ray.strategy import PS, AllReduce, PartitionedPS
from tests.support.cluster import run_python
from tests.support.layouts import on_cpus
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("shared_runners")


def rows(count, seed=0):
    random = np.random.RandomState(seed)
    x = random.randn(count, 4).astype("float32")
    return x, np.float32(x.sum(axis=1, keepdims=True) + random.randn(count, 1) > 0)


def classifier(config):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(6, "tanh"), keras.layers.Dense(1, "sigmoid")])
    optimizer = keras.optimizers.Adam(0.05, **config)
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")])
    return model


def batched(data, size):
    return tf.data.Dataset.from_tensor_slices(data).batch(size)


def assert_same_weights(model, expected):
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("builder", "counts", "config"),
    [(PartitionedPS(), (1, 1), {"use_ema": True}), *quick([(AllReduce(), (1,), {}), (AllReduce(), (2, 2), {})])],
)
def test_fit_equals_keras_fit(builder, counts, config):
    """Weights, history and validation, with a short last batch."""
    training, validation = rows(41), rows(23, seed=1)
    data_creator = lambda: (batched(training, 12 // sum(counts)), batched(validation, 5))
    with TFTrainer(builder, None, classifier, data_creator, config=config, scaling_config=on_cpus(*counts)) as trainer:
        alone = classifier(config)
        alone.set_weights(trainer.get_model().get_weights())
        result = trainer.fit(epochs=3)
        model, validated = trainer.get_model(), trainer.validate()
    history = alone.fit(batched(training, 12), epochs=3, validation_data=validation, shuffle=False, verbose=0).history
    assert_same_weights(model, alone)
    for name, values in history.items():
        assert list(result.metrics_dataframe[name]) == pytest.approx(values, abs=1e-5), name
    assert validated == pytest.approx(model.evaluate(*validation, return_dict=True, verbose=0), abs=1e-6)
    assert (result.metrics["epoch"], result.metrics["step"]) == (3, 12)


class TwoHeads(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.first, self.second = (
            keras.layers.Embedding(9, 4),
            keras.layers.Dense(1),
            keras.layers.Dense(2),
        )

    def call(self, inputs):
        hidden = inputs["x"] + self.table(inputs["id"])
        return self.first(hidden), self.second(hidden)

    def train_step(self, data):
        return {**super().train_step(data), "mean_id": tf.reduce_mean(tf.cast(data[0]["id"], tf.float32))}


def test_overridden_step_sample_weights_and_several_inputs_and_outputs(tmp_path):
    def model_creator():
        model = TwoHeads()
        model.compile("sgd", ["mse", "mae"])
        return model

    x, y = rows(22)
    inputs = {"x": x, "id": np.arange(22) % 9}
    data = inputs, (y, x[:, :2]), np.linspace(0, 2, 22, dtype="float32")
    with TFTrainer(PS(), None, model_creator, lambda: batched(data, 4), scaling_config=on_cpus(1, 1)) as trainer:
        alone = trainer.get_model()
        result = trainer.fit(2)
        model = trainer.get_model()
    history = alone.fit(batched(data, 8), epochs=2, shuffle=False, verbose=0).history
    assert_same_weights(model, alone)
    assert result.metrics["mean_id"] == pytest.approx(history["mean_id"][-1]) == inputs["id"][-6:].mean()
    predicted = Predictor(result.checkpoint, model_creator)(inputs)
    np.testing.assert_allclose(predicted["predictions_1"], model(inputs)[1], atol=1e-6)


@pytest.mark.parametrize("builder", [AllReduce(), PS(), PS(staleness=2), PS(sync=False)])
def test_uneven_and_empty_shards_use_every_row_once(builder):
    """Each row adds to its own element of the weights."""
    sizes = [20, 21, 0]

    def data_creator(context):
        first = sum(sizes[: context.rank])
        return tf.data.Dataset.range(first, first + sizes[context.rank]).batch(2)

    def step(w, ids):
        keras.optimizers.SGD(1.0).apply([-tf.reduce_sum(tf.one_hot(ids, 41), axis=0)], [w])
        return {"mean_row": tf.reduce_mean(tf.cast(ids, tf.float32))}

    with TFTrainer(
        builder, step, lambda: tf.Variable(tf.zeros(41)), data_creator, scaling_config=on_cpus(2, 1)
    ) as trainer:
        result = trainer.fit(2)
        weights = trainer.get_model().numpy()
        assert len(trainer.train(15)) == 2
        assert trainer.step_count == 37
        is_async = not trainer.strategy.node_config[0].PSSynchronizer.sync and isinstance(builder, PS)
    assert list(result.metrics_dataframe["mean_row"]) == [20, 20]
    assert weights == pytest.approx([2 / 3] * 41 if is_async else [1] * 40 + [2])


def test_validation_of_a_custom_step_merges_rows_and_counts():
    """Neither replica alone sees both classes."""
    shards = [([1.0] * 3, [0.0] * 3, [0.1, 0.2, 0.9]), ([5.0], [1.0], [0.5])]

    def validation_step(auc, batch):
        loss, label, score = batch
        auc.update_state(label, score)
        return {"loss": tf.reduce_mean(loss)}

    options = {
        "validation_step": validation_step,
        "validation_data_creator": lambda context: batched(shards[context.rank], 3),
        "scaling_config": on_cpus(1, 1),
    }
    endless = lambda: tf.data.Dataset.range(3).repeat()
    with TFTrainer(PS(), lambda auc, x: x, lambda: keras.metrics.AUC(name="auc"), endless, **options) as trainer:
        assert trainer.validate() == trainer.validate() == pytest.approx({"loss": 2.0, "auc": 2 / 3})
        with pytest.raises(ConfigError, match="needs steps_per_epoch"):
            trainer.fit()
        assert trainer.fit(2, steps_per_epoch=4).metrics["val_loss"] == 2.0
        assert trainer.step_count == 8


def test_a_failed_validation_leaves_the_trainer_usable():
    options = {
        "validation_step": lambda w, x: tf.debugging.check_numerics(x, "bad row"),
        "validation_data_creator": lambda: tf.data.Dataset.from_tensor_slices([1.0, np.nan]),
        "scaling_config": on_cpus(1, 1),
    }
    with TFTrainer(PS(), lambda w, x: x, lambda: tf.Variable(0.0), lambda: 7, **options) as trainer:
        with pytest.raises(TrainingError, match=r"(?s)rank 1.*bad row"):
            trainer.validate()
        assert list(trainer.train().values()) == [7, 7]


@pytest.mark.parametrize("builder", [AllReduce(), PS()])
def test_callbacks_decide_once_from_the_global_loss(builder):
    """Rank 0's loss is flat from the start, and rank 1's only from the fourth epoch."""

    def step(w, count, optimizer, rank):
        optimizer.apply([tf.constant(1.0)], [w])
        return tf.where(rank == 0, 1.0, tf.maximum(4.0 - tf.cast(count.assign_add(1), tf.float32), 1.0))

    model_creator = lambda: (tf.Variable(0.0), tf.Variable(0), keras.optimizers.SGD(1.0))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1)
    stopping = keras.callbacks.EarlyStopping("loss", patience=3, restore_best_weights=True)
    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(float(trainer.get_model()[0])))
    with TFTrainer(builder, step, model_creator, lambda context: context.rank, scaling_config=on_cpus(1, 1)) as trainer:
        history = trainer.fit(20, callbacks=[plateau, stopping, watch]).metrics_dataframe
        assert trainer.get_model()[0].numpy() == -3
    assert list(history["loss"]) == [2, 1.5, 1, 1, 1, 1]
    assert list(history["learning_rate"]) == [1, 1, 1, 1, 0.5, 0.25]
    assert seen == [-1, -2, -3, -4, -4.5, -4.75]


@pytest.mark.long
def test_checkpoints_logs_resuming_and_export(tmp_path, capsys, monkeypatch):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    data_creator = lambda: (batched(rows(40), 4).shuffle(10), batched(rows(12, seed=1), 4))
    start = lambda: TFTrainer(AllReduce(), None, classifier, data_creator, scaling_config=on_cpus(1, 1))
    keep = ray.train.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="loss", checkpoint_score_order="max")
    logger = MLflowLogger("runs", tracking_uri=(tmp_path / "mlflow").as_uri())
    callbacks = [logger, TensorBoardLogger(tmp_path / "board"), keras.callbacks.EarlyStopping("val_auc", patience=9)]
    with start() as trainer:
        result = trainer.fit(4, storage_path=tmp_path, name="run", checkpoint_config=keep, callbacks=callbacks)
        unbroken = trainer.get_model()
    losses = list(result.metrics_dataframe["loss"])
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        "checkpoint-20",
        "checkpoint-5",
        "result.json",
    ]
    assert [json.loads(line)["loss"] for line in (tmp_path / "run/result.json").read_text().splitlines()] == losses
    assert [
        m.value for m in mlflow.MlflowClient((tmp_path / "mlflow").as_uri()).get_metric_history(logger.run_id, "loss")
    ] == losses
    assert [
        event.value for event in EventAccumulator(str(tmp_path / "board")).Reload().Scalars("loss")
    ] == pytest.approx(losses)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]
    assert len(lines) == 4
    assert "val_loss" in lines[-1] and lines[-1].endswith("rows/s")

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with start() as trainer:
        resumed = trainer.fit(4, resume_from_checkpoint=result.get_best_checkpoint("loss", "max"))
        model = trainer.get_model()
    assert "15/15" in capsys.readouterr().err
    assert list(resumed.metrics_dataframe["loss"]) == losses
    np.testing.assert_equal(model.get_weights(), unbroken.get_weights())

    x = rows(3)[0]
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved", verbose=False)
    Path(tmp_path, "load.py").write_text(
        "import sys; sys.modules['autodist_ray'] = None\n"
        "import keras, numpy as np, tensorflow as tf\n"
        f"x = np.float32({x.tolist()})\n"
        "saved = tf.saved_model.load('saved')\n"
        "np.save('out', [keras.saving.load_model('model.keras')(x), saved.serve(x)])\n"
    )
    run_python("load.py", cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), [model(x)] * 2, atol=1e-6)
