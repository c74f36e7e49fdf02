"""Sharded tables, partitions, compression, staleness and TensorFlow's collectives."""

import threading
import time
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import TFTrainer
from autodist_ray.errors import TrainingError
from autodist_ray.strategy import PS, AllReduce, Parallax, PartitionedPS, Strategy
from tests.support import zoo
from tests.support.cluster import eventually
from tests.support.layouts import on_cpus, one_node

SGD = keras.optimizers.SGD


def table_trainer(builder, rows, counts, look_up, ids=lambda rank: [0, 5, 5, 1000 - rank]):
    def model_creator():
        layer = keras.layers.Embedding(rows, 16, embeddings_initializer="ones")
        layer.build()
        return layer

    def step(layer, wanted):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(look_up(layer, wanted))) / 2
        SGD(0.25).apply(tape.gradient(loss, layer.weights), layer.weights)
        return loss

    data_creator = lambda context: np.array(ids(context.rank))
    return TFTrainer(builder, step, model_creator, data_creator, scaling_config=on_cpus(*counts))


def expected_table(rows, replicas, steps, extra=0.0):
    counts = np.bincount([i for rank in range(replicas) for i in (0, 5, 5, 1000 - rank)], minlength=rows)
    return np.repeat(((1 - 0.25 * (counts / replicas + extra)) ** steps)[:, None], 16, axis=1)


LOOKUPS = {
    "Embedding": lambda layer, ids: layer(ids),
    "embedding_lookup": lambda layer, ids: tf.nn.embedding_lookup(layer.embeddings, ids),
    "gather": lambda layer, ids: tf.gather(layer.embeddings.value, ids),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_table_lives_on_its_owners_and_only_rows_travel(shared_runners, lookup):
    """One of the two owners has no replica."""
    with table_trainer(PartitionedPS(), 1001, [1, 0], LOOKUPS[lookup]) as trainer:
        assert len(trainer.train(2)) == 1
        assert max(trainer.profile(3).bytes_sent.values()) < 2000
        owners = [part.PSSynchronizer.reduction_destination for part in trainer.strategy.node_config[0].part_config]
        assert sorted(map(owners.count, set(owners))) == [3, 4]
        np.testing.assert_allclose(trainer.get_model().embeddings, expected_table(1001, 1, 5), atol=1e-6)


def test_a_prime_number_of_rows_gives_as_many_parts_and_still_runs(shared_runners):
    with table_trainer(PartitionedPS(), 100_003, [1, 1], LOOKUPS["Embedding"]) as trainer:
        trainer.train(3)
        assert len(trainer.strategy.node_config[0].part_config) == 100_003
        np.testing.assert_allclose(trainer.get_model().embeddings, expected_table(100_003, 2, 3), atol=1e-6)


def test_a_table_that_is_also_used_densely(shared_runners):
    def tied(layer, ids):
        return tf.concat([layer(ids), layer.embeddings], 0)

    def read_whole(layer, ids):
        return layer(ids) * tf.stop_gradient(tf.reduce_max(layer.embeddings))

    for look_up, extra in ((tied, 1.0), (read_whole, 0.0)):
        with table_trainer(Parallax(), 1001, [1, 1], look_up) as trainer:
            trainer.train(3)
            np.testing.assert_allclose(trainer.get_model().embeddings, expected_table(1001, 2, 3, extra), atol=1e-6)


def test_a_row_outside_a_sharded_table_is_an_error(shared_runners):
    with table_trainer(PS(), 1000, [1, 1], LOOKUPS["Embedding"]) as trainer, pytest.raises(
        TrainingError, match=r"(?s)rank 0.*row 1000 of embedding/embeddings:0, which has 1000 rows"
    ):
        trainer.train()


@pytest.mark.parametrize("counts", [(1, 1), (1, 1, 1)])
def test_compression_halves_the_bytes_and_feedback_repays_the_error(shared_runners, counts):
    gradient = np.random.RandomState(0).uniform(1, 2, 20_000).astype("float32")
    gradient[0] = 1e30
    step = lambda w, g: SGD(1.0).apply([g], [w])
    sent, means = {}, {}
    for name in ("NoneCompressor", "HorovodCompressor", "HorovodCompressorEF"):
        creators = lambda: tf.Variable(tf.zeros(20_000)), lambda: gradient
        with TFTrainer(AllReduce(compressor=name), step, *creators, scaling_config=on_cpus(*counts)) as trainer:
            sent[name] = max(trainer.profile(50).bytes_sent.values())
            means[name] = trainer.get_model().numpy() / -50
    assert sent["NoneCompressor"] == pytest.approx(2 * gradient.nbytes * (1 - 1 / len(counts)), rel=0.01)
    assert (
        sent["HorovodCompressor"] == sent["HorovodCompressorEF"] == pytest.approx(sent["NoneCompressor"] / 2, rel=0.01)
    )
    np.testing.assert_allclose(
        means["HorovodCompressor"], gradient.astype(ml_dtypes.bfloat16).astype("float32"), rtol=1e-5
    )
    # Rounding alone is off by up to 2**-8; with feedback, only the last step's rounding is left.
    np.testing.assert_allclose(means["HorovodCompressorEF"], gradient, rtol=2 * 2**-8 / 50)


@pytest.mark.parametrize(("builder", "lead"), [(PS(), 0), (PS(staleness=3), 3), (PS(sync=False), None)])
def test_how_far_others_get_past_a_replica_that_is_held(shared_runners, tmp_path, builder, lead):
    held_at, steps, gate = 2, 30, tmp_path / "gate"

    def data_creator(context):
        for index in range(steps):
            Path(tmp_path, f"{context.rank}-{index}").touch()
            while context.rank == 1 and index == held_at and not gate.exists():
                time.sleep(0.01)
            yield np.float32(1 + context.rank)

    step = lambda w, g: SGD(1.0).apply([g], [w])
    with TFTrainer(builder, step, lambda: tf.Variable(0.0), data_creator, scaling_config=on_cpus(1, 1)) as trainer:
        training = threading.Thread(target=trainer.train, args=[steps])
        training.start()
        furthest = steps - 1 if lead is None else held_at + lead
        assert eventually((tmp_path / f"0-{furthest}").exists)
        assert not eventually((tmp_path / f"0-{furthest + 1}").exists, seconds=0.5)
        gate.touch()
        training.join()
        assert trainer.get_model().numpy() == -1.5 * steps


@pytest.mark.parametrize("builder", [PS(staleness=1), PartitionedPS(staleness=2)])
def test_large_stale_variables_each_take_every_update_once(shared_runners, tmp_path, builder):
    """Each has a channel of its own. The gradients are constant, so staleness changes nothing."""

    def model_creator():
        return [tf.Variable(tf.zeros(size)) for size in (600_000, 2, 700_000)], SGD(0.1, momentum=0.5)

    def step(variables, optimizer, slope):
        optimizer.apply([tf.fill(v.shape, slope * (i + 1)) for i, v in enumerate(variables)], variables)

    data_creator = lambda context: np.float32(1 + context.rank)
    with TFTrainer(builder, step, model_creator, data_creator, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(3)
        trainer.save(tmp_path)
        trainer.train(2)
        trainer.restore(tmp_path)
        trainer.train(3)
        trained, _ = trainer.get_model()
    expected, optimizer = model_creator()
    for _ in range(6):
        step(expected, optimizer, 1.5)
    for actual, wanted in zip(trained, expected):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)


@pytest.mark.long
def test_stale_tables_beside_all_reduced_variables_still_learn(shared_runners):
    with zoo.trainer(Parallax(staleness=2), ["global_clipnorm", "sgd"], on_cpus(2, 1)) as trainer:
        trainer.train(20)
        nets = trainer.get_model()
    start, exact = zoo.Net("sgd"), zoo.one_process(["sgd"], [3] * 20)[0]
    moved = np.abs(exact.table.numpy() - start.table.numpy()).max()
    assert np.abs(nets[1].table.numpy() - exact.table.numpy()).max() < moved / 4
    # Each replica clips its own gradient, which is scaled by 8, to the optimizer's limit of 0.1.
    clip = lambda gradients: tf.clip_by_global_norm(gradients, 8 * 0.1)[0]
    clipped = zoo.one_process(["global_clipnorm"], [3] * 20, clip)[0]
    moved = np.abs(clipped.table.numpy() - start.table.numpy()).max()
    assert np.abs(nets[0].table.numpy() - clipped.table.numpy()).max() < moved / 4


@pytest.mark.parametrize("clipping", ["global_clipnorm", "clipnorm"])
def test_a_stale_norm_that_spans_owners_is_clipped_on_each_replica(shared_runners, clipping):
    """The gradients are constant, so staleness changes nothing. Rank 0's is under the limit, and rank 1's far over."""
    rows, dense = np.float32([[3, 0], [0, 4]]), np.float32([0, 12])

    def step(table, bias, slope):
        gradients = [tf.IndexedSlices(slope * rows, tf.constant([0, 3])), slope * dense]
        SGD(1.0, **{clipping: 2.0}).apply(gradients, [table, bias])

    creators = (
        lambda: (tf.Variable(tf.zeros([4, 2])), tf.Variable(tf.zeros(2))),
        lambda context: np.float32([0.1, 10][context.rank]),
    )
    builder = Parallax(staleness=2) if clipping == "global_clipnorm" else PartitionedPS(staleness=2)
    with TFTrainer(builder, step, *creators, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(6)
        table, bias = trainer.get_model()
    norms = (13, 13) if clipping == "global_clipnorm" else (5, 12)
    np.testing.assert_allclose(table.numpy()[[0, 3]], -6 * rows * (0.1 + 2 / norms[0]) / 2, rtol=1e-5)
    np.testing.assert_allclose(bias, -6 * dense * (0.1 + 2 / norms[1]) / 2, rtol=1e-5)


@pytest.mark.long
def test_collectives_match_one_process(cluster):
    """NCCL where there are two GPUs; else RING, through the same communicator."""
    scaling, optimizers = one_node(), ["adagrad", "loss scale"]
    with zoo.trainer(AllReduce(3, "NCCL" if scaling.use_gpu else "RING"), optimizers, scaling) as trainer:
        trainer.train(20)
        zoo.assert_same(trainer.get_model(), zoo.one_process(optimizers, [2] * 20))


def test_a_saved_strategy_runs_again_and_places_its_own_hosts(shared_runners, tmp_path):
    with zoo.trainer(PartitionedPS(), ["sgd"], on_cpus(1, 1, 0)) as trainer:
        path = trainer.strategy.serialize(tmp_path / "strategy")
    with zoo.trainer(Strategy.deserialize(path=path), ["sgd"], None) as trainer:
        assert len(trainer.train(5)) == 2
        zoo.assert_same(trainer.get_model(), zoo.one_process(["sgd"], [2] * 5))
