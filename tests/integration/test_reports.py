"""Auto's measurements, `explain` and `profile`."""

import json
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import TFTrainer, strategy
from autodist_ray.strategy import Auto, ClusterCosts, StepCosts, estimate
from tests.support import noisy
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")


def mixed(builder, counts, rows=6000):
    """Each replica looks up 200 rows of its own."""

    def step(table, kernel, ids):
        loss = tf.reduce_mean(tf.square(tf.gather(table, ids) @ kernel))
        keras.optimizers.SGD(0.1).apply(tf.gradients(loss, [table, kernel]), [table, kernel])

    model_creator = lambda: (
        tf.Variable(tf.ones([rows, 128]), name="table"),
        tf.Variable(tf.ones([128, 900]), name="kernel"),
    )
    data_creator = lambda context: np.arange(context.rank, rows, rows // 200)
    return TFTrainer(builder, step, model_creator, data_creator, scaling_config=on_cpus(*counts))


@pytest.mark.parametrize(
    ("builder", "counts"),
    [
        pytest.param(strategy.AllReduce(), (1, 1), marks=pytest.mark.long),
        (strategy.AllReduce(compressor="HorovodCompressor"), (2, 1)),
        pytest.param(strategy.PartitionedPS(), (1, 1, 1), marks=pytest.mark.long),
        (strategy.PSLoadBalancing(local_proxy_variable=True), (2, 1)),
        pytest.param(strategy.PartitionedAR(), (2, 1), marks=pytest.mark.long),
    ],
)
def test_predicted_bytes_match_the_counted_ones(builder, counts):
    with mixed(builder, counts) as trainer:
        run, rows = trainer._supervisor.run, StepCosts(rows={"table:0": (200, 200 * sum(counts))})
        predicted = estimate(trainer.strategy, run.description.graph_item, run.resources, step=rows)
        assert trainer.profile(3).bytes_sent == pytest.approx(predicted.bytes_sent, rel=0.01)


def test_auto_counts_rows_keeps_within_memory_and_says_why():
    # Half of the table fits beside the step's activations, and all of it does not.
    with mixed(Auto(cluster=ClusterCosts(memory=140e6)), (1, 1), rows=300_000) as trainer:
        text = trainer.explain()
        trainer.train()
    assert "table:0 (200 rows a step): split over parameter servers; all-reduce would not fit" in text
    assert "[300000, 128]  153.6 MB" in text


@pytest.mark.long
def test_on_a_slow_link_auto_sends_fewer_bytes_than_the_fixed_builders():
    """Judged by what the sockets count, and not by the cost model."""

    def busiest_hosts_bytes(builder):
        step = lambda table, ids: keras.optimizers.SGD().apply(tf.gradients(tf.gather(table, ids), [table]), [table])
        creators = lambda: tf.Variable(tf.ones([6000, 128])), lambda context: np.arange(context.rank, 6000, 10)
        with TFTrainer(builder, step, *creators, scaling_config=on_cpus(1, 1, 1)) as trainer:
            return max(trainer.profile(2).bytes_sent.values())

    fixed = [busiest_hosts_bytes(each()) for each in (strategy.AllReduce, strategy.PS, strategy.PartitionedPS)]
    assert busiest_hosts_bytes(Auto(cluster=ClusterCosts(bandwidth=1e6))) < 0.95 * min(fixed)


@pytest.mark.long
def test_measuring_uses_no_data_and_changes_no_state():
    with noisy.trainer(Auto(), on_cpus(1, 1), seed=3) as trainer:
        trainer.train(6)
        chosen, weights = trainer.strategy, trainer.get_model().get_weights()
    with noisy.trainer(chosen, None, seed=3) as trainer:
        trainer.train(6)
        np.testing.assert_equal(trainer.get_model().get_weights(), weights)


@pytest.mark.parametrize("builder", [strategy.AllReduce(), strategy.PS()])
def test_profile_names_the_replica_that_was_slowed(builder, tmp_path):
    def data_creator(context):
        while True:
            time.sleep(0.2 * (context.rank == 1))
            yield np.float32(1)

    step = lambda w, g: keras.optimizers.SGD(1.0).apply([g], [w])
    with TFTrainer(builder, step, lambda: tf.Variable(0.0), data_creator, scaling_config=on_cpus(2, 1)) as trainer:
        profile = trainer.profile(5)
        assert (trainer.step_count, trainer.get_model().numpy()) == (5, -5)
    assert profile.straggler == 1
    assert [max(own, key=own.get) for own in profile.seconds.values()] == ["waiting", "input", "waiting"]
    assert "Straggler: rank 1" in str(profile)
    profile.save_trace(tmp_path / "trace.json")
    profile.plot(tmp_path / "plot.png")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "communication" for event in events) == 15
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
