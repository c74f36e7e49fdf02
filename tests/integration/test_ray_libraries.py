"""RaySGD's API, Tune and Ray Data."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest
import ray
import tensorflow as tf
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from autodist_ray import ScalingConfig, TFTrainer, sgd, to_tune_trainable
from autodist_ray.strategy import PS, AllReduce
from tests.support.cluster import everything_is_free
from tests.support.layouts import on_cpus

X = np.linspace(-1, 1, 32, dtype="float32")[:, None]


def model_creator(config):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(config.get("rate", 0.1)), "mse", metrics=["mae"])
    return model


def data_creator(config):
    dataset = tf.data.Dataset.from_tensor_slices((X, 2 * X + 1)).batch(config.get("batch_size", 8))
    return dataset.repeat(), dataset


def keras_losses(epochs, steps, batch_size, rate=0.1):
    model, (training, _) = model_creator({"rate": rate}), data_creator({"batch_size": batch_size})
    return model.fit(training, epochs=epochs, steps_per_epoch=steps, shuffle=False, verbose=0).history["loss"]


def test_raysgd_trainer(shared_runners, tmp_path):
    config = {"fit_config": {"steps_per_epoch": 2}, "evaluate_config": {"steps": 2}}
    trainer = sgd.TFTrainer(model_creator, data_creator, config, num_replicas=2)
    try:
        first = trainer.train()
        trainer.save(tmp_path / "model")
        second = trainer.train()
        trainer.restore(tmp_path / "model")
        assert trainer.train() == second
        assert [first["train_loss"], second["train_loss"]] == pytest.approx(keras_losses(2, 2, 16), rel=1e-5)
        loss, mae = trainer.get_model().evaluate(X, 2 * X + 1, verbose=0)
        assert trainer.validate() == pytest.approx({"validation_loss": loss, "validation_mae": mae}, rel=1e-5)
    finally:
        trainer.shutdown()


@pytest.mark.long
def test_callbacks_under_raysgd_and_tune_are_those_of_keras(shared_runners):
    class Halve(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2
            self.model.stop_training = int(self.model.optimizer.iterations) == 5

    model, (training, _) = model_creator({}), data_creator({"batch_size": 16})
    options = {"epochs": 9, "steps_per_epoch": 2, "verbose": 0}
    losses = model.fit(training, callbacks=[Halve()], shuffle=False, **options).history["loss"]
    trainer = sgd.TFTrainer(model_creator, data_creator, {"fit_config": {**options, "callbacks": [Halve()]}}, 2)
    try:
        assert trainer.train()["train_loss"] == pytest.approx(losses[-1], rel=1e-5)
    finally:
        trainer.shutdown()
    given = {"scaling_config": on_cpus(1, 1), "steps_per_epoch": 2, "callbacks": [Halve()]}
    trial = to_tune_trainable(AllReduce(), None, model_creator, data_creator, **given)({})
    try:
        results = [trial.step() for _ in losses]
    finally:
        trial.cleanup()
    assert [result["loss"] for result in results] == pytest.approx(losses, rel=1e-5)
    assert [result.get("done") for result in results] == [None, None, True]


def test_a_trial_that_could_not_save_is_told_before_it_trains(cluster, tmp_path):
    """Ray's marker of the storage is taken away, as a host with another disk would find it."""

    class Unshare(tune.Callback):
        def on_step_begin(self, **details):
            for marker in tmp_path.glob("*/.validate_storage_marker"):
                marker.unlink()

    trainable = to_tune_trainable(PS(), None, model_creator, data_creator, steps_per_epoch=1)
    config = tune.RunConfig(storage_path=str(tmp_path), callbacks=[Unshare()], verbose=0)
    (result,) = tune.Tuner(trainable, run_config=config).fit()
    assert "cannot see Tune's storage_path" in str(result.error) and "loss" not in result.metrics


@pytest.mark.long
def test_a_trainable_that_fails_at_iteration_6_resumes_from_5(cluster, tmp_path):
    class Faulty(sgd.TFTrainable):
        def step(self):
            with open(tmp_path / "steps", "a") as log:
                print(os.getpid(), file=log)
            if self.iteration == 5 and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise RuntimeError("lost")
            return super().step()

    space = {
        "model_creator": model_creator,
        "data_creator": data_creator,
        "trainer_config": {"fit_config": {"steps_per_epoch": 2}},
        "num_replicas": 2,
        "use_gpu": False,
        "num_cpus_per_worker": 1,
        "strategy_builder": AllReduce(),
    }
    run_config = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 10},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=5),
        failure_config=tune.FailureConfig(max_failures=1),
        verbose=0,
    )
    ray.cloudpickle.register_pickle_by_value(__import__(__name__, fromlist=["_"]))
    try:
        (result,) = tune.Tuner(Faulty, param_space=space, run_config=run_config).fit()
    finally:
        ray.cloudpickle.unregister_pickle_by_value(__import__(__name__, fromlist=["_"]))
    pids = Path(tmp_path, "steps").read_text().split()
    assert (result.error, pids.count(pids[0]), pids.count(pids[-1])) == (None, 6, 5)
    assert result.metrics["train_loss"] == pytest.approx(keras_losses(10, 2, 16)[-1], rel=1e-4)
    assert "validation_loss" in result.metrics
    assert everything_is_free()


@pytest.mark.long
def test_trials_take_turns_and_asha_stops_the_bad_ones(cluster, tmp_path):
    """All but one node's CPUs are taken, and a trial needs three of its four."""
    taken = ray.util.placement_group([{"CPU": 4}] * 2)
    ray.get(taken.ready())
    scaling = ScalingConfig(num_hosts=1, cpus_per_replica=3, use_gpu=False)
    trainable = to_tune_trainable(PS(), None, model_creator, data_creator, scaling_config=scaling, steps_per_epoch=4)
    choices = [(0.1, "AllReduce"), (1e-3, PS()), (1e-4, "PartitionedPS")]
    space = {
        "rate": tune.grid_search([rate for rate, _ in choices]),
        "strategy_builder": tune.sample_from(lambda config: dict(choices)[config["rate"]]),
    }
    scheduler = ASHAScheduler(metric="val_loss", mode="min", max_t=6, grace_period=2, reduction_factor=2)
    try:
        tuner = tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=1),
            run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
        )
        results = {result.config["rate"]: result for result in tuner.fit()}
    finally:
        ray.util.remove_placement_group(taken)
    assert [results[rate].metrics["training_iteration"] for rate, _ in choices] == [6, 2, 2]
    assert results[0.1].metrics["loss"] == pytest.approx(keras_losses(6, 4, 8)[-1], rel=1e-4)
    assert everything_is_free()


@pytest.mark.long
def test_ray_data_streams_every_row_once_an_epoch(shared_runners):
    def step(counts, batch):
        keras.optimizers.SGD(1.0).apply([-tf.reduce_sum(tf.one_hot(batch["id"], 45), axis=0)], [counts])
        return {"double": tf.reduce_mean(tf.cast(batch["double"], tf.float64))}

    numbers = ray.data.range(45, override_num_blocks=5).map_batches(lambda b: {**b, "double": 2 * b["id"]})
    options = {
        "datasets": {"train": numbers, "validation": ray.data.range(7)},
        "validation_step": lambda counts, batch: {"id": tf.reduce_mean(tf.cast(batch["id"], tf.float64))},
        "config": {"batch_size": 4},
        "scaling_config": on_cpus(1, 1),
    }
    with TFTrainer(AllReduce(), step, lambda: tf.Variable(tf.zeros(45)), **options) as trainer:
        history = trainer.fit(2).metrics_dataframe
        # A row counts a half if both replicas had a batch in its step, else whole.
        assert set(trainer.get_model().numpy()) <= {1, 1.5, 2}
        before = trainer.step_count
        trainer.train(20)
        assert trainer.step_count == before + 20
    assert list(history["double"]) == pytest.approx([44, 44])
    assert list(history["val_id"]) == pytest.approx([3, 3])
