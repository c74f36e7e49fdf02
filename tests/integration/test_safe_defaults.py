"""With no options set, on real processes: losses, signals, waiting, settings and Ray datasets."""

import itertools
import logging
import os
import signal
import socket
import threading

import keras
import numpy as np
import psutil
import pytest
import ray
import tensorflow as tf
from ray import tune

import autodist_ray
from autodist_ray import Predictor, TFTrainer
from autodist_ray.cluster import growth
from autodist_ray.cluster.lines import Lines
from autodist_ray.cluster.ray_data.dealer import Dealer
from autodist_ray.cluster.ray_data.shared import SharedDatasets
from autodist_ray.comm import line
from autodist_ray.comm.admission import Tickets
from autodist_ray.driver.state import state_io
from autodist_ray.errors import PlacementError, TrainingError
from autodist_ray.shipping.settings import Settings
from autodist_ray.strategy import AllReduce, UnevenPartitionedPS
from tests.cases import keras_programs
from tests.support import faults, noisy, script_faults
from tests.support.alone import assert_as_alone, assert_close, block, outcome, regression, rows
from tests.support.cluster import ROOT, eventually, everything_is_free, is_running, run_python
from tests.support.layouts import on_cpus

RING = AllReduce(all_reduce_spec="RING")
long = pytest.mark.long


def kill(team, index):
    pid = ray.get(team.runners[index].__ray_call__.remote(lambda _: os.getpid()))
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not is_running(pid))


@pytest.mark.parametrize("seed", range(len(script_faults.FAULTS)))
@long
def test_an_unedited_script_ends_as_it_does_alone_through_a_fault(cluster, seed):
    script_faults.play(cluster, *script_faults.draw(seed))


@long
@pytest.mark.parametrize(("builder", "counts"), [(AllReduce(), (1, 1)), (RING, (2,)), (RING, (1, 1))])
def test_a_runner_is_killed_inside_a_call_and_between_two(cluster, builder, counts):
    def program(random):
        model, strike = regression("adam"), lambda: [kill(each._session.hosts.pool.team, -1) for each in blocks]
        killer = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epoch == 1 and strike())
        first = model.fit(*rows(), 4, epochs=2, validation_split=0.2, callbacks=[killer], verbose=0).history
        strike()
        return first, model.fit(*rows(), 4, verbose=0).history, model

    blocks = []
    expected = outcome(program)
    with block(builder, counts) as distribution:
        blocks.append(distribution)
        assert_close(outcome(program), expected)
        assert distribution._session.programs[0].supervisor.failures == 0
    assert everything_is_free()


@long
def test_a_ring_on_one_host_trains_other_variables_and_after_a_failed_step(cluster):
    def program(random):
        model, (x, y) = regression(), rows(16)
        model.get_layer("a").trainable = False
        for _ in range(2):
            model.compile("sgd", loss)
            model.fit(x, y, 4, verbose=0)
            model.get_layer("a").trainable = True
        with pytest.raises((TrainingError, tf.errors.InvalidArgumentError), match="bad row"):
            model.fit(x, np.where(np.arange(16)[:, None] == 7, np.nan, y), 4, shuffle=False, verbose=0)
        model.set_weights([np.full_like(each, 0.1) for each in model.get_weights()])
        return model.fit(x, y, 4, shuffle=False, verbose=0).history, model.weights

    loss = lambda y, out: tf.square(tf.debugging.check_numerics(y, "bad row") - out)
    assert_as_alone(program, RING, (2,))


@long
@pytest.mark.parametrize("counts", [(2,), (1, 1)])
def test_keras_programs_under_a_ring(cluster, counts):
    programs = keras_programs.PROGRAMS if counts == (2,) else keras_programs.PROGRAMS[:1]
    expected = list(map(outcome, programs))
    with block(RING, counts):
        for program, theirs in zip(programs, expected):
            assert_close(outcome(program), theirs)


@long
def test_when_tries_run_out_a_snapshot_on_the_hosts_comes_to_the_driver(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(state_io, "BULK_BYTES", 0)
    creators = faults.pausing_step(tmp_path), faults.model_creator, noisy.data_creator
    options = {"scaling_config": on_cpus(1, 1), "failure_config": {"max_failures": 1, "snapshot_every": 3}}
    with TFTrainer(UnevenPartitionedPS(), *creators, **options) as trainer:
        trainer.train(9)
        weights = trainer.get_model().get_weights()
        trainer.train(2)
        trainer._supervisor.failures = 1
        kill(trainer._supervisor.run.team, 1)
        with pytest.raises(TrainingError, match="died"):
            trainer.train()
    assert trainer.step_count == 9 and everything_is_free()
    np.testing.assert_equal(trainer.get_model().get_weights(), weights)


OWN_HANDLER = """
import os, signal, keras, numpy as np, autodist_ray
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
signal.signal(signal.SIGTERM, lambda *_: setattr(model, "stop_training", True))
stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epoch == 2 and os.kill(os.getpid(), 15))
with autodist_ray.distribute(scaling_config={"num_hosts": 1}):
    model.fit(np.ones((4, 1)), np.ones((4, 1)), epochs=1000, callbacks=[stop], verbose=0)
print("steps:", int(model.optimizer.iterations))
"""


@long
def test_connecting_to_ray_leaves_the_scripts_handler(cluster):
    assert "steps: 3" in run_python("-c", OWN_HANDLER, env={"RAY_ADDRESS": cluster.address}, cwd=ROOT)


def counting_trainer(dataset, data_creator=None, counts=(1, 1), **options):
    """Its variables count each row, and sum the steps that had it."""

    def step(seen, order, optimizer, batch):
        hot = tf.math.bincount(tf.cast(batch["id"], tf.int32), minlength=size, dtype=tf.float32)
        optimizer.apply([-hot, -hot * tf.cast(optimizer.iterations + 1, tf.float32)], [seen, order])

    size = 240
    model_creator = lambda: (tf.Variable(tf.zeros(size)), tf.Variable(tf.zeros(size)), keras.optimizers.SGD(2.0))
    options = {
        "datasets": {"train": dataset},
        "config": {"batch_size": 10},
        "scaling_config": on_cpus(*counts),
        **options,
    }
    return TFTrainer(AllReduce(), step, model_creator, data_creator, **options)


def own_batches(context):
    return context.datasets["train"].iter_batches(batch_size=10, local_shuffle_buffer_size=20)


@long
@pytest.mark.parametrize("data_creator", [None, own_batches])
def test_a_shuffled_ray_dataset_gives_the_same_batches_after_a_loss(cluster, data_creator):
    dataset = ray.data.range(240, override_num_blocks=8).randomize_block_order()
    with counting_trainer(dataset, data_creator, failure_config={"snapshot_every": 15}) as trainer:
        trainer.train(18)
        seen, order = (variable.numpy() for variable in trainer.get_model()[:2])
        kill(trainer._supervisor.run.team, 0)
        np.testing.assert_array_equal(trainer.get_model()[1], order)
        trainer.train(6)
        assert trainer._supervisor.failures == 1 and set(seen) == {1, 2}
        np.testing.assert_array_equal(trainer.get_model()[0], 2)


@long
@pytest.mark.parametrize("counts", [(1, 1), (1,)])
def test_a_reader_that_dies_inside_a_call_repeats_its_unordered_batches(cluster, tmp_path, counts):
    def data_creator():
        return iter(np.random.default_rng().permutation(96).reshape(-1, 4))

    def note(number, ids):
        log = tmp_path / f"{autodist_ray.is_chief()}.txt"
        with log.open("a") as file:
            print(number, *ids, file=file)
        if autodist_ray.is_chief() and len(log.read_text().splitlines()) == 7:
            os._exit(1)

    def step(weight, optimizer, ids):
        with tf.control_dependencies([tf.numpy_function(note, [optimizer.iterations, ids], [])]):
            optimizer.apply([tf.identity(tf.ones([]))], [weight])

    model_creator = lambda: (tf.Variable(0.0), keras.optimizers.SGD(1.0))
    with TFTrainer(AllReduce(), step, model_creator, data_creator, scaling_config=on_cpus(*counts)) as trainer:
        trainer.train(24 // len(counts))
    lines = (tmp_path / "True.txt").read_text().splitlines()
    assert lines[:6] == lines[7:13]
    steps = [dict(line.split(" ", 1) for line in log.read_text().splitlines()) for log in tmp_path.iterdir()]
    assert sorted(int(row) for own in steps for ids in own.values() for row in ids.split()) == list(range(96))


@long
def test_a_shuffled_ray_dataset_larger_than_what_is_kept_has_each_row_once(cluster, monkeypatch):
    monkeypatch.setattr(SharedDatasets, "keep_from", lambda self, passes, _: self._actor.keep_from.remote(passes, 0))
    dataset = ray.data.range(240, override_num_blocks=60).randomize_block_order()
    with counting_trainer(dataset, config={"batch_size": 2}, failure_config={"snapshot_every": 10}) as trainer:
        trainer.train(42)
        kill(trainer._supervisor.run.team, 0)
        trainer.train(18)
        kept = lambda dealer: [len(deal.kept) for deal in dealer._deals.values()]
        assert max(ray.get(trainer._supervisor._hosting.setup.shared_datasets._actor.__ray_call__.remote(kept))) < 50
        np.testing.assert_array_equal(trainer.get_model()[0], 1)


def test_blocks_that_are_kept_are_bounded_and_those_that_went_are_stood_in_for(cluster):
    ids = lambda bundle: ray.get(bundle.block_refs[0])["id"].to_pylist()
    dealer = Dealer({"train": ray.data.range(200, override_num_blocks=20).randomize_block_order()}, 500)
    read = lambda count, ahead=0: [
        ids(dealer.get("train", 1, (0, 0), 0, number, 10 * (number - ahead))[0]) for number in range(count)
    ]
    before, (deal,) = read(15), dealer._deals.values()
    assert len(deal.kept) == 500 // 80
    after = read(20)
    assert after[9:15] == before[9:] and list(map(len, after)) == [10] * 20
    assert sorted(row for block in before + after[15:] for row in block) == list(range(200))
    # What a replica has only read ahead stays, whatever its size.
    dealer = Dealer({"train": ray.data.range(200, override_num_blocks=20)}, 0)
    read(15, ahead=8)
    assert sorted(next(iter(dealer._deals.values())).kept) == list(range(6, 15))


@pytest.mark.long
def test_what_can_never_fit_is_refused_and_what_can_is_waited_for(shared_runners, caplog, monkeypatch):
    caplog.set_level(logging.WARNING)
    assert not growth.has_autoscaler()
    with pytest.raises(PlacementError, match="after waiting 0 s"):
        noisy.trainer(AllReduce(), {"cpus_per_replica": 64})
    assert "Waiting" not in caplog.text
    taken = ray.util.placement_group([{"CPU": 4}], "PACK")
    assert taken.wait(30)

    def free_once_it_waits():
        eventually(lambda: "Waiting up to 300 s" in caplog.text)
        ray.util.remove_placement_group(taken)

    threading.Thread(target=free_once_it_waits).start()
    with noisy.trainer(AllReduce(), {"num_hosts": 3, "use_gpu": False}) as trainer:
        assert len(trainer.train()) == 3 and "Waiting up to 300 s" in caplog.text


@long
def test_creators_get_the_drivers_settings(cluster, monkeypatch, tmp_path):
    def model_creator():
        config = keras.config
        assert (config.epsilon(), os.environ["NCCL_DEBUG"], os.environ["TF_OF_THE_SCRIPT"]) == (0.25, "WARN", "1")
        layers = (
            keras.layers.Conv2D(2, 1, activation=keras.saving.get_registered_object("test>doubled")),
            keras.layers.GlobalAveragePooling2D(),
        )
        assert layers[0].activation(1) == 2
        model = keras.Sequential([keras.Input([3, 4, 5]), *layers])
        model.compile("sgd", "mse")
        return model

    def data_creator():
        with pytest.raises(RuntimeError, match="determinism"):
            tf.random.set_seed(None)
            tf.random.normal([])
        assert not tf.config.experimental.tensor_float_32_execution_enabled() and "TF_VAR_password" not in os.environ
        return tf.data.Dataset.from_tensors((np.ones((2, 3, 4, 5), "float32"), np.ones((2, 2), "float32")))

    for name, value in {"NCCL_DEBUG": "WARN", "TF_OF_THE_SCRIPT": "1", "TF_VAR_password": "x"}.items():
        monkeypatch.setenv(name, value)
    with Settings().borrowed():
        monkeypatch.setitem(keras.saving.get_custom_objects(), "test>doubled", lambda x: 2 * x)
        keras.config.set_image_data_format("channels_first")
        keras.config.set_epsilon(0.25)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.config.experimental.enable_op_determinism()
        with TFTrainer(AllReduce(), None, model_creator, data_creator, scaling_config=on_cpus(1)) as trainer:
            trainer.train()
            predictor = Predictor(trainer.save(tmp_path), model_creator)
            expected = trainer.get_model()(np.ones((1, 3, 4, 5)))
    np.testing.assert_allclose(predictor.predict(np.ones((1, 3, 4, 5), "float32")), expected, rtol=1e-6)
    assert keras.config.image_data_format() == "channels_last"


@long
def test_a_trial_gets_the_drivers_settings(cluster, tmp_path):
    def model_creator():
        assert (keras.config.dtype_policy().name, keras.config.epsilon()) == ("mixed_bfloat16", 0.25)
        return regression()

    with Settings().borrowed():
        keras.config.set_dtype_policy("mixed_bfloat16")
        keras.config.set_epsilon(0.25)
        data_creator = lambda: tf.data.Dataset.from_tensors(rows(4))
        trainable = autodist_ray.to_tune_trainable(None, None, model_creator, data_creator, scaling_config=on_cpus(1))
        (result,) = tune.Tuner(trainable, run_config=tune.RunConfig(storage_path=tmp_path, stop={"step": 1})).fit()
    assert result.error is None and result.metrics["step"] == 1


@long
@pytest.mark.parametrize("counts", [(2,), (1, 1)])
def test_a_trainer_under_a_ring_recovers_exactly(cluster, counts):
    with noisy.trainer(RING, on_cpus(*counts), seed=1) as trainer:
        trainer.train(7)
        weights = trainer.get_model().get_weights()
        kill(trainer._supervisor.run.team, -1)
        np.testing.assert_equal(trainer.get_model().get_weights(), weights)
        assert trainer._supervisor.failures == 1


@long
def test_a_default_run_outlives_twenty_kills_with_progress_between_them(cluster):
    def program(random):
        def strike(epoch, logs):
            for each in blocks if epoch else ():
                kill(each._session.hosts.pool.team, epoch % 2)

        model, killer = regression("adam"), keras.callbacks.LambdaCallback(on_epoch_begin=strike)
        return model.fit(*rows(), 4, epochs=21, callbacks=[killer], verbose=0).history, model

    blocks = []
    expected = outcome(program)
    with block(counts=(1, 1)) as distribution:
        blocks.append(distribution)
        assert_close(outcome(program), expected)
        assert distribution._session.programs[0].supervisor.failures == 20


@pytest.mark.parametrize("fault", ["never up", pytest.param("reset in a step", marks=long)])
def test_a_script_does_not_depend_on_the_drivers_direct_lines(cluster, monkeypatch, fault):
    def program(random):
        model, losses = regression("adam"), []
        hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: losses.append(logs["loss"]))
        model.fit(*rows(), 4, epochs=2, callbacks=[hook], verbose=0)
        return losses, model

    def reset_at_the_third(lines, *arguments):
        if next(calls) == 3:
            for each in psutil.Process().net_connections():
                if each.raddr and lines._lines[1].socket.last_endpoint.endswith(b":%d" % each.raddr.port):
                    with socket.socket(fileno=os.dup(each.fd)) as own:
                        own.shutdown(socket.SHUT_RDWR)
        send(lines, *arguments)

    calls, send, expected = itertools.count(1), Lines.send, outcome(program)
    monkeypatch.setattr(Lines, "send", reset_at_the_third)
    if fault == "never up":
        monkeypatch.setattr(line.admission, "for_job", lambda secret, process: Tickets(b"not the job's", process))
    with block(RING, (1, 1)):
        assert_close(outcome(program), expected)
    assert next(calls) > 10 if fault == "reset in a step" else next(calls) == 1
