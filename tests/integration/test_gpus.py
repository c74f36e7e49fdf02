"""The paths that GPUs take, on logical CPU devices and on a node whose GPUs exist only for Ray."""

import logging
import re
import sys
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import ray
import tensorflow as tf

from autodist_ray import FailureConfig, ScalingConfig, TFTrainer, to_tune_trainable
from autodist_ray.api.check import cases, command
from autodist_ray.cluster import devices
from autodist_ray.errors import PlacementError
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.strategy import PS, AllReduce, Auto
from tests.cases import c11
from tests.support import faults, zoo
from tests.support.alone import assert_close, block, exchanged, outcome
from tests.support.cluster import everything_is_free, run_python, with_gpus
from tests.support.layouts import on_cpus

COMMAND = Path(sys.executable).with_name("autodist-ray")


@pytest.mark.long
def test_a_runners_threads_stay_flat_over_ten_thousand_steps_of_collectives(cluster):
    step = lambda w, x: keras.optimizers.SGD(1.0).apply([x], [w])
    creators = lambda: tf.Variable(0.0), lambda context: 2.0 * context.rank
    with TFTrainer(AllReduce(all_reduce_spec="RING"), step, *creators, scaling_config=on_cpus(2)) as trainer:
        runner = psutil.Process(faults.runner_pids(trainer)[0])
        trainer.train(20)
        before = runner.num_threads()
        for steps in (100, 9880):
            trainer.train(steps)
            assert runner.num_threads() < before + 10
        assert trainer.get_model().numpy() == -10_000


def uneven_rows(context):
    """Each step has another number of rows, and the replicas run out one after another."""
    random = np.random.RandomState(context.rank)
    return iter([random.randint(3000, size=size) for size in (1, 700, 0, 64, 65, 5)[: 6 - context.rank]])


def table_model():
    return tf.Variable(tf.ones([3000, 4])), keras.optimizers.Adagrad(0.1)


def table_step(table, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(tf.gather(table, ids)))
    optimizer.apply([tape.gradient(loss, table)], [table])
    return loss


@pytest.mark.versions
@pytest.mark.long
def test_rows_stay_on_their_devices_behind_a_leader_that_is_not_the_first_host(cluster):
    builder, scaling = AllReduce(all_reduce_spec="RING"), on_cpus(0, 2, 1)
    options = {"scaling_config": scaling, "failure_config": {"max_failures": 0}}  # Recovery would send rows' hashes.
    with TFTrainer(builder, table_step, table_model, uneven_rows, **options) as trainer:
        trainer.train()
        assert max(trainer.profile(1).bytes_sent.values()) < 2000  # 700 rows would be 11,200.
        trainer.fit(verbose=False)
        ours = trainer.get_model()[0]
    table, optimizer = table_model()
    own = [list(uneven_rows(type("Context", (), {"rank": rank}))) for rank in range(3)]
    for step in [0, 1, *range(6)]:
        batches = [each[step] for each in own if step < len(each)]
        counts = np.bincount(np.concatenate(batches), minlength=3000)[:, None]
        optimizer.apply([2 * table * np.float32(counts) / len(batches)], [table])
    np.testing.assert_allclose(ours, table, atol=1e-6)


@pytest.mark.long
def test_logical_devices_treated_as_gpus_are_measured_and_get_their_batches_from_the_cpu(cluster):
    def model_creator(config):
        from autodist_ray.autotune import engine
        from autodist_ray.runtime import replica

        engine.is_gpu = replica.is_gpu = lambda device: True
        tf.config.experimental.get_memory_info = lambda device: {"peak": 0, "current": 0}  # Only GPUs count it.
        return zoo.model_creator(config)

    def data_creator():
        assert tf.constant(0.0).device.endswith("CPU:0")
        return zoo.data_creator()

    options = {"config": {"optimizers": ["adam"]}, "scaling_config": on_cpus(2)}
    with TFTrainer(Auto(), zoo.train_step, model_creator, data_creator, **options) as trainer:
        trainer.train(8)
        zoo.assert_same(trainer.get_model(), zoo.one_process(["adam"], [2] * 8))
        gpus = trainer._supervisor.run.measurements.cluster.gpus
    assert 0 < gpus.memory < np.inf and gpus.update_s_per_byte > 1e-11


@pytest.mark.long
def test_gpus_are_asked_for_and_waited_for_but_not_needed(cluster, shared_runners, caplog, monkeypatch):
    monkeypatch.setattr(devices, "_with_unseen_gpus", set())
    caplog.set_level(logging.INFO, "autodist_ray")
    arguments = PS(), c11.train_step, c11.Model, c11.data_creator
    with with_gpus(cluster, 64):
        trainable = to_tune_trainable(*arguments, scaling_config={"num_hosts": 1, "replicas_per_host": 2})
        assert trainable.default_resource_request({}).bundles == [{"CPU": 2, "GPU": 2}]

        taken = ray.util.placement_group([{"GPU": 64}])
        ray.get(taken.ready())
        with pytest.raises(PlacementError, match="1 GPU"):
            TFTrainer(*arguments, scaling_config=ScalingConfig(1, 60), failure_config=FailureConfig(timeout_s=0.1))
        ray.util.remove_placement_group(taken)

        with TFTrainer(*arguments, scaling_config={"num_hosts": 1}) as trainer:
            trainer.train(c11.STEPS)
            assert trainer.get_model().W.numpy() == pytest.approx(c11.expected(1)[0][0])
    assert re.search(r"Going on with CPUs.*granted 64 GPUs.*sees.*\n.*Running 1 CPU", caplog.text)
    assert everything_is_free()


def verdicts(output):
    return {name.strip(): verdict for verdict, name in re.findall(r"^(ok|FAILED) +(.{16})  \S", output, re.MULTILINE)}


@pytest.mark.versions
@pytest.mark.long
def test_check_passes_on_a_sound_cluster(cluster):
    output = run_python(COMMAND, "check", "--address", cluster.address, "--replicas-per-host", "1,1", "--no-gpu")
    assert list(verdicts(output).values()) == ["ok"] * 7 and len(output.splitlines()) == 7, output
    assert re.search(r"links +[\d,]+ Mbit/s", output)


@pytest.mark.long
def test_check_names_other_versions_and_missing_gpus_and_goes_on(cluster, tmp_path):
    (tmp_path / "numpy-1.0.dist-info").mkdir()
    (tmp_path / "numpy-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 1.0\n")
    driver = f"import sys; from autodist_ray.api.cli import main; sys.path.insert(0, {str(tmp_path)!r}); exit(main())"
    with with_gpus(cluster, 64):
        output = run_python("-c", driver, "check", "--address", cluster.address, "--num-hosts", 1, status=1)
    assert [name for name, verdict in verdicts(output).items() if verdict != "ok"] == ["versions", "devices"], output
    assert f"NumPy is 1.0 on the driver, and {np.__version__} on 127.0.0.9" in output
    assert "Ray granted 64 GPUs" in output and "2 of 7 checks failed" in output


@pytest.mark.long
def test_check_notices_a_wrong_weight_and_a_trainer_notices_other_versions(cluster, monkeypatch, caplog):
    monkeypatch.setattr("autodist_ray.cluster.versions.installed", lambda: {"Keras": "3.0"})
    monkeypatch.setattr(command, "LINE", cases.LINE._replace(data_creator=lambda context: cases._points(0)))
    checks = command.Checks(on_cpus(2), FailureConfig(), is_local=False)
    try:
        with pytest.raises(command.Failed, match="Under PS, a weight is .* away"):
            checks.line()
    finally:
        checks.close()
    assert re.search(f"Versions differ.*: Keras is 3.0 on the driver, and {keras.__version__} on 127", caplog.text)


@pytest.mark.long
def test_check_passes_where_its_all_reduce_is_tensorflows(cluster, monkeypatch, capsys):
    """As with two GPUs, where each of its cases uses NCCL in the same process."""
    monkeypatch.setattr(AllReduce.__init__, "__defaults__", (128, "RING", "NoneCompressor"))
    command.run(on_cpus(2), FailureConfig(0, timeout_s=60))
    assert set(verdicts(capsys.readouterr().out).values()) == {"ok"}


@pytest.mark.parametrize("counts", [(2, 1), pytest.param((3,), marks=pytest.mark.long)])
def test_tensorflows_collectives_carry_the_sums_and_gathers_inside_a_step_too(cluster, counts):
    def program(random, rows=24):
        hidden = [keras.layers.Dense(512), keras.layers.BatchNormalization(), keras.layers.Reshape([2, 256])]
        model = keras.Sequential([keras.Input([3]), *hidden])
        model.compile("sgd", lambda _, pairs: tf.reduce_mean(tf.tanh(pairs[:, 0] @ tf.transpose(pairs[:, 1]) / 99), 1))
        return model.fit(random.rand(rows, 3), np.zeros(rows), 12, epochs=2, verbose=0).history, model

    def with_a_last_batch(random):
        return program(random, 14)

    expected, expected_last = outcome(program), outcome(with_a_last_batch)
    with block(AllReduce(all_reduce_spec="RING"), counts) as run:
        assert_close(outcome(program), expected)
        # One batch's statistics would be 12,288 bytes, and a replica's rows 4,096.
        assert max(run._session.programs[0].supervisor.run.team.everywhere(FullEngine.bytes_profiled)) < 4000
        assert exchanged(run, "rows") and exchanged(run, "statistics")
        # A second size of batch is traced with its size open, which TensorFlow's collectives cannot gather.
        assert_close(outcome(with_a_last_batch), expected_last)


@pytest.mark.long
def test_a_host_sums_on_its_devices_before_it_speaks_to_the_others(cluster):
    def model_creator():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(4), keras.layers.BatchNormalization()])
        model.compile("sgd", "mse")
        return model

    def as_on_gpus():
        from autodist_ray.runtime.sync.plan import SyncPlan

        SyncPlan.sums_on_gpus = lambda plan, host: len(plan.ranks[host]) > 1
        return model_creator()

    x, y = np.split(np.random.RandomState(0).rand(20, 7).astype("float32"), [3], axis=1)
    data_creator = lambda: tf.data.Dataset.from_tensor_slices((x, y)).batch(2)
    with TFTrainer(AllReduce(), None, as_on_gpus, data_creator, scaling_config=on_cpus(2, 3)) as trainer:
        trainer.train(2)
        ours, team = trainer.get_model(), trainer._supervisor.run.team
        sizes = lambda runner: [replica.links.tensorflow.size for replica in runner._engine._replicas]
        assert ray.get([runner.__ray_call__.remote(sizes) for runner in team.runners]) == [[2] * 2, [3] * 3]
    alone = model_creator()
    alone.fit(x, y, 10, shuffle=False, verbose=0)
    for own, wanted in zip(ours.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-6)
