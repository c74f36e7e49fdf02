"""A trainer goes on from whole steps: after Ctrl-C or a bad batch, from given weights, and from inside an epoch."""

import os
import signal
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import Predictor, TFTrainer
from autodist_ray.errors import ConfigError, TrainingError
from autodist_ray.strategy import PS, AllReduce
from tests.support.alone import assert_close, outcome, regression, rows
from tests.support.cluster import everything_is_free
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")


def batches(size):
    return tf.data.Dataset.from_tensor_slices(rows(40)).batch(size)


def trainer_of(model, builder=None, data_creator=lambda: batches(2)):
    return TFTrainer(builder or AllReduce(), None, model, data_creator, scaling_config=on_cpus(1, 1))


def assert_same(ours, theirs):
    assert_close(*(outcome(lambda _, each=each: [each.weights, each.optimizer.variables]) for each in (ours, theirs)))


@pytest.mark.parametrize("builder", [AllReduce(), PS()])
def test_ctrl_c_frees_the_hosts_and_keeps_a_whole_step(builder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    model = regression(keras.optimizers.Adam(1e-4))
    with trainer_of(model, builder) as trainer:
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            trainer.train(10**9)
        assert int(trainer.get_model().optimizer.iterations) == trainer.step_count > 0
        assert everything_is_free()
        trainer.train(3)
        model.fit(batches(4).repeat(), steps_per_epoch=trainer.step_count, shuffle=False, verbose=0)
        assert_same(trainer.get_model(), model)


def test_a_batch_that_fails_between_two_optimizers_is_taken_back_whole():
    def step(w, v, first, second, x):
        first.apply([x], [w])
        second.apply([tf.debugging.check_numerics(w / (x - 5), "bad row")], [v])

    optimizer = lambda: keras.optimizers.SGD(0.1, 0.9)
    model_creator = lambda: (tf.Variable(1.0), tf.Variable(0.0), optimizer(), optimizer())
    data_creator = lambda: tf.data.Dataset.range(100, output_type=tf.float32)
    with TFTrainer(AllReduce(), step, model_creator, data_creator, scaling_config=on_cpus(1, 1)) as trainer:
        with pytest.raises(TrainingError, match=r"(?s)rank 1, in step 3: .*test_going_on.py.*bad row") as caught:
            trainer.train(10)
        assert (caught.value.step, trainer.step_count) == (3, 2) and everything_is_free()
        kept = trainer.get_model()[:2]
        trainer.train()  # The bad batch is behind it.
        assert trainer.step_count == 3
    w, v, first, second = model_creator()
    for pair in np.float32([[0, 1], [2, 3]]):
        first.apply([tf.reduce_mean(pair)], [w])
        second.apply([tf.reduce_mean(w / (pair - 5))], [v])
    np.testing.assert_allclose(kept, [w, v], rtol=1e-6)


def test_a_model_its_weights_and_weights_only(tmp_path):
    model, options = regression("adam"), {"shuffle": False, "verbose": 0}
    first = model.get_weights()
    with trainer_of(model, PS()) as trainer:
        trainer.fit(verbose=False)
        saved = trainer.save(tmp_path)
        np.testing.assert_equal(model.get_weights(), first)
        for wrong, cause in ((first[:1], "4 arrays"), ([*first[:3], np.ones(2)], r"shape \(2,\) for .*bias")):
            with pytest.raises(ConfigError, match=cause):
                trainer.set_weights(wrong)
        trainer.set_weights(first)
        trainer.fit(verbose=False)
        trainer.restore(saved, weights_only=True)
        trainer.fit(verbose=False)
        ours, steps = trainer.get_model(), trainer.step_count
    model.fit(batches(4), **options)
    second = model.get_weights()
    for weights in (first, second):
        model.set_weights(weights)
        model.fit(batches(4), **options)
    assert steps == 30
    assert_same(ours, model)


def test_a_run_that_dies_inside_an_epoch_resumes_there_by_itself(tmp_path):
    model, seen = regression("adam"), []

    def fit(last_step):
        class Dies(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                seen.append(batch)
                assert len(seen) != last_step

        options = {"storage_path": tmp_path, "name": "run", "checkpoint_every_steps": 7, "callbacks": [Dies()]}
        with trainer_of(model) as trainer:
            with pytest.raises(ConfigError, match="needs the run's name"):
                trainer.fit(resume_from_checkpoint="auto")
            return trainer.fit(3, resume_from_checkpoint="auto", verbose=False, **options), trainer.get_model()

    with pytest.raises(AssertionError):
        fit(17)
    assert sorted(path.name for path in (tmp_path / "run").glob("check*")) == ["checkpoint-10", "checkpoint-14"]
    result, ours = fit(None)
    assert seen[17:] == [*range(4, 10), *range(10)]
    history = model.fit(batches(4), epochs=3, shuffle=False, verbose=0).history
    assert list(result.metrics_dataframe["loss"]) == pytest.approx(history["loss"], abs=1e-5)
    assert_same(ours, model)


def test_bare_arrays_are_warned_of_and_a_predictor_takes_named_inputs(caplog):
    inputs = {name: keras.Input([3], name=name) for name in ("left", "right")}
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs["left"] - 2 * inputs["right"]))
    model.compile("sgd", "mse")
    x, y = rows()
    columns = {"right": x, "left": x[::-1]}
    with trainer_of(model, data_creator=lambda: (columns, y)) as trainer:
        checkpoint, trained = trainer.fit(verbose=False).checkpoint, trainer.get_model()
    assert "inside autodist_ray.distribute()" in caplog.text
    expected = trained.predict(columns, verbose=0)
    renamed = Predictor(checkpoint, model, input_columns={"left": "a", "right": "b"})
    np.testing.assert_allclose(renamed({"b": x, "a": x[::-1]})["predictions"], expected, atol=1e-6)
    np.testing.assert_allclose(Predictor(checkpoint, model)({"id": y, **columns})["predictions"], expected, atol=1e-6)
