"""A large state moves between the hosts and their storage, and not through the driver."""

import os
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import ray

from autodist_ray import FailureConfig, TFTrainer, distribute
from autodist_ray.checkpoint import files, parts
from autodist_ray.driver.recovery import snapshots
from autodist_ray.driver.state import host_storage, state_io
from autodist_ray.errors import CheckpointError
from autodist_ray.strategy import FullySharded, PartitionedPS, UnevenPartitionedPS
from tests.support import faults, noisy
from tests.support.alone import assert_close, outcome
from tests.support.layouts import on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")


@pytest.fixture(autouse=True)
def through_driver(monkeypatch):
    """Every state counts as large. It lists the keys that the driver reads or writes."""
    moved, read, write = [], state_io.read, state_io.write
    noted = lambda stream: (moved.extend(block.key for block in blocks) or blocks for blocks in stream)
    monkeypatch.setattr(state_io, "BULK_BYTES", 0)
    monkeypatch.setattr(state_io, "read", lambda run, wanted: noted(read(run, wanted)))
    monkeypatch.setattr(state_io, "write", lambda run, stream: write(run, noted(stream)))
    return moved


def start(builder, counts, **options):
    def model_creator():
        model = faults.model_creator()
        model.compile("adam", "mse")
        return model

    data_creator = lambda: noisy.data_creator().map(lambda ids, target: (ids * 2381, target))
    return TFTrainer(builder, None, model_creator, data_creator, scaling_config=on_cpus(*counts), seed=1, **options)


def tensors_in(place):
    reader = files.Reader(place)
    return reader.tensors([entry.key for entry in reader.header.entries])


def test_hosts_write_and_read_what_the_driver_would(tmp_path, through_driver, monkeypatch):
    with start(UnevenPartitionedPS(), (1, 1, 0)) as trainer:
        trainer.train(3)
        with monkeypatch.context() as patch:
            patch.setattr(parts, "read", None)
            saved = trainer.save(f"file://{tmp_path}/by-hosts")
            trainer.train(2)
            trainer.restore(saved, weights_only=True)
            assert trainer.step_count == 5
            trainer.restore(saved)
        assert "model/0" not in through_driver and not any("slot" in key for key in through_driver)
        np.testing.assert_equal(tensors_in(saved), tensors_in(trainer.save(tmp_path / "by-driver")))
        assert [path.name for path in (tmp_path / "by-hosts").iterdir()] == ["checkpoint-3"]

        # To each host, this is another folder.
        monkeypatch.chdir(tmp_path)
        unshared = trainer.save("file:///proc/self/cwd/unshared")
        trainer.train(2)
        trainer.restore(unshared)
        trainer.train(2)
        before = trainer.get_model().get_weights()
        max(Path(saved.removeprefix("file://")).glob("part-*"), key=os.path.getsize).write_bytes(b"cut")
        with pytest.raises(CheckpointError, match="is truncated"):
            trainer.restore(saved)
        np.testing.assert_equal(tensors_in(unshared), tensors_in(tmp_path / "by-driver"))
        np.testing.assert_equal(trainer.get_model().get_weights(), before)


def test_a_fit_goes_on_while_its_checkpoint_is_written(tmp_path, monkeypatch):
    """The first save is held up until the second epoch has ended."""
    trained, write = threading.Event(), host_storage.SetAside.write
    monkeypatch.setattr(host_storage.SetAside, "write", lambda *given: trained.wait(60) and write(*given))
    with start(PartitionedPS(), (1, 1)) as trainer:
        tables = []

        def note(epoch, logs):
            tables.append(trainer.get_model().get_weights()[0])
            if epoch:
                assert not files.has_any(files.Folder.at(tmp_path / "run"))
                trained.set()

        callback = keras.callbacks.LambdaCallback(on_epoch_end=note)
        result = trainer.fit(2, storage_path=f"file://{tmp_path}", name="run", callbacks=[callback], verbose=False)
    np.testing.assert_equal([tensors_in(kept)["model/0"] for kept, _ in result.best_checkpoints], tables)


def test_a_snapshot_adds_only_changed_rows_and_is_on_two_nodes(tmp_path, through_driver):
    with start(PartitionedPS(), (1, 1), failure_config=FailureConfig(max_failures=1, snapshot_every=2)) as trainer:
        supervisor = trainer._supervisor
        trainer.train(2)
        trainer.set_weights([values + 1 for values in trainer.get_model().get_weights()])
        through_driver.clear()
        trainer.train(6)
        assert all(key.startswith(("replica/", "model/")) and key != "model/0" for key in through_driver)
        assert isinstance(supervisor._journal.snapshot, snapshots.OnHosts)
        kept = supervisor._journal.snapshot._tables.batches
        changed = [piece for each in kept if each.are_changes for piece in ray.get(next(iter(each.copies.values())))]
        assert changed and max(len(piece.values) for piece in changed) <= 21
        for each in (each for each in kept if not each.are_changes):
            places = ray.experimental.get_object_locations(list(each.copies.values()))
            assert len(each.copies) == 2 and all(node in places[ref]["node_ids"] for node, ref in each.copies.items())
        before = tensors_in(trainer.save(tmp_path / "before"))
        supervisor._hosting.stop()
        np.testing.assert_equal(tensors_in(trainer.save(tmp_path / "after")), before)


@pytest.mark.long
def test_a_sharded_model_outlives_a_node_and_no_slice_passes_the_driver(cluster, through_driver):
    def program(random, on_epoch_end=None):
        model = keras.Sequential([keras.Input([256]), keras.layers.Dense(256, "tanh"), keras.layers.Dense(256)])
        model.compile(keras.optimizers.Adam(epsilon=1e-3), "mse")
        x, callback = random.randn(16, 256).astype("float32"), keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)
        return model.fit(x, x, 8, epochs=4, callbacks=[callback], verbose=0).history, model

    def lose_the_node(epoch, logs):
        if epoch == 1:
            assert isinstance(run._session.programs[0].supervisor._journal.snapshot, snapshots.OnHosts)
            through_driver.clear()
            cluster.remove(fourth, abruptly=True)
        elif epoch == 3:
            assert not {"model/0", "model/2"} & set(through_driver) and not any("slot" in key for key in through_driver)

    expected, fourth = outcome(program), cluster.add("127.0.0.5")
    options = {"scaling_config": {"num_hosts": 4, "min_hosts": 3}, "failure_config": {"snapshot_every": 3}}
    with distribute(FullySharded(), **options) as run:
        assert_close(outcome(lambda random: program(random, lose_the_node)), expected)
    assert "Replicas (3)" in run.explain() and "sharded (" in run.explain()
