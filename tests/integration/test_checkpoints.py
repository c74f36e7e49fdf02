import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from autodist_ray import TFTrainer, strategy
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.errors import CheckpointError
from tests.support import noisy, replicas, zoo
from tests.support.layouts import BUILDERS, on_cpus

pytestmark = pytest.mark.usefixtures("shared_runners")
FIXTURES = Path(__file__).parents[1] / "data"


@pytest.mark.long
def test_a_run_passes_through_every_builder_and_layout(tmp_path):
    """Each trainer takes up the last one's checkpoint."""
    optimizers, layouts = ["adam", "loss scale", "accumulation"], [(1, 1), (2,), (2, 1), (1, 1, 0)]
    replicas_by_step = []
    for index, name in enumerate([*BUILDERS, BUILDERS[0]]):
        counts = layouts[index % len(layouts)]
        with zoo.trainer(getattr(strategy, name)(), optimizers, on_cpus(*counts)) as trainer:
            if index:
                trainer.restore(f"{tmp_path}/")
            trainer.train(2)
            replicas_by_step += [sum(counts)] * 2
            assert trainer.save(tmp_path) == str(tmp_path / f"checkpoint-{len(replicas_by_step)}")
            nets = trainer.get_model()
            replicas.assert_all_hold(trainer, zoo.variables_of(nets))
    zoo.assert_same(nets, zoo.one_process(optimizers, replicas_by_step))


@pytest.mark.parametrize("builder", [strategy.AllReduce(compressor="HorovodCompressorEF"), strategy.PartitionedPS()])
def test_random_state_data_position_and_feedback_come_back(tmp_path, builder):
    with noisy.trainer(builder, on_cpus(1, 1)) as trainer:
        trainer.train(8)
        path = trainer.save(f"file://{tmp_path}/", checkpoint_prefix="run")
        trainer.train(8)
        trainer.save(tmp_path, "other")
        unbroken = trainer.get_model().get_weights()
    assert path == f"file://{tmp_path}/run-8"
    with noisy.trainer(builder, on_cpus(1, 1)) as trainer:
        for place, prefix in ((path, None), (tmp_path, "run")):
            trainer.restore(place, prefix)
            assert trainer.step_count == 8
            trainer.train(8)
            np.testing.assert_equal(trainer.get_model().get_weights(), unbroken)


@pytest.mark.long
def test_tensors_larger_than_a_piece(tmp_path):
    def model_creator():
        rows = tf.random.normal([70_001, 128])
        return tf.Variable(rows), tf.Variable(rows), keras.optimizers.Adagrad(0.5)

    def step(table, dense, optimizer, ids):
        loss = tf.reduce_sum(tf.gather(table, ids) ** 2) + tf.reduce_mean(dense)
        optimizer.apply(tf.gradients(loss, [table, dense]), [table, dense])

    arguments = step, model_creator, lambda: np.array([3, 70_000])
    with TFTrainer(strategy.UnevenPartitionedPS(), *arguments, scaling_config=on_cpus(1, 0)) as trainer:
        trainer.train()
        parts = list(Path(trainer.save(tmp_path)).glob("*.safetensors"))
        trainer.train()
        expected = trainer.get_model()
    assert max(part.stat().st_size for part in parts) < 33 << 20
    with TFTrainer(strategy.AllReduce(), *arguments, scaling_config=on_cpus(1)) as trainer:
        trainer.restore(tmp_path)
        trainer.train()
        for ours, theirs in zip(trainer.get_model()[:2], expected[:2]):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.versions
def test_format_version_1_still_opens():
    with zoo.trainer(strategy.Parallax(), ["adam"], on_cpus(1, 1)) as trainer:
        trainer.restore(FIXTURES / "checkpoint-v1")
        trainer.train(3)
        zoo.assert_same(trainer.get_model(), zoo.one_process(["adam"], [2] * 6))


def _edit(folder, **changes):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), **changes}))


def _part(folder):
    return next(folder.glob("*.safetensors"))


DAMAGE = {
    "is truncated: it has 100 of": lambda folder: _part(folder).write_bytes(_part(folder).read_bytes()[:100]),
    "safetensors is damaged": lambda folder: _part(folder).write_bytes(_part(folder).read_bytes()[:-1] + b"?"),
    "is missing": lambda folder: _part(folder).unlink(),
    "manifest.json is truncated": lambda folder: (folder / "manifest.json").write_text('{"format": "auto'),
    "not written by autodist_ray": lambda folder: _edit(folder, format="other"),
    "version 2, newer than 1": lambda folder: _edit(folder, version=2),
    "manifest.json is damaged": lambda folder: _edit(folder, content={}),
    "holds no checkpoint": lambda folder: (folder / "manifest.json").unlink(),
    "does not exist": shutil.rmtree,
}


def test_bad_checkpoints_and_failed_saves_lose_nothing(tmp_path, monkeypatch):
    with zoo.trainer(strategy.PS(), ["sgd"], on_cpus(1, 1)) as trainer:
        good = Path(trainer.save(tmp_path / "good"))
        before = {path.name: path.read_bytes() for path in good.iterdir()}
        with monkeypatch.context() as patch:
            write = Folder.write

            def fill_the_disk(folder, name, data):
                write(folder, name, data[:10] if name.startswith("manifest") else data)
                if name.startswith("manifest"):
                    raise OSError(28, "No space left on device")

            patch.setattr(Folder, "write", fill_the_disk)
            for _ in range(2):  # Over the same step's checkpoint, then beside it.
                with pytest.raises(CheckpointError, match="No space left"):
                    trainer.save(good.parent)
                trainer.train()
        assert list(good.parent.iterdir()) == [good]
        assert {path.name: path.read_bytes() for path in good.iterdir()} == before
        for index, (message, damage) in enumerate(DAMAGE.items()):
            damage(copy := Path(shutil.copytree(good, tmp_path / str(index))))
            with pytest.raises(CheckpointError, match=message):
                trainer.restore(copy)
        with pytest.raises(CheckpointError, match="does not match this model and optimizer: it has Adam's state"):
            trainer.restore(FIXTURES / "checkpoint-v1")
        trainer.train()
        assert trainer.step_count == 3
        zoo.assert_same(trainer.get_model(), zoo.one_process(["sgd"], [2] * 3))
