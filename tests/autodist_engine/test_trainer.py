"""TFTrainer on the real AutoDist."""

import re
import tempfile

import numpy as np
import pytest
import ray
import tensorflow as tf
from autodist import strategy
from autodist.proto import strategy_pb2
from autodist.strategy.base import Strategy as TheirStrategy

from autodist_ray import TFTrainer
from autodist_ray import strategy as ours
from autodist_ray.errors import TrainingError, UnsupportedError
from tests.cases import both_engines, c11
from tests.support.cluster import HOSTS, ROOT, everything_is_free, run_python
from tests.support.layouts import BUILDERS, LAYOUTS, on_cpus
from tests.support.listening import assert_closed_to_outsiders
from tests.support.tiers import quick

pytestmark = pytest.mark.usefixtures("cluster")


class UsersBuilder(strategy.AllReduce):
    def build(self, graph_item, resource_spec):
        built = super().build(graph_item, resource_spec)
        built.node_config[0].CopyFrom(strategy.PS().build(graph_item, resource_spec).node_config[0])
        return built


@pytest.mark.parametrize(
    ("builder", "layout"),
    quick(
        [*((name, "1+1") for name in BUILDERS), ("PS", "2"), ("AllReduce", "2"), ("AllReduce", "2+1")],
        ("PartitionedPS", "1+1"),
        ("AllReduce", "2+1"),
    ),
)
def test_c11(builder, layout):
    results, weights = c11.main(getattr(strategy, builder)(), LAYOUTS[layout])
    assert [b for _, _, b in results.values()] == pytest.approx([weights[-1]] * len(results), rel=1e-10)


@pytest.mark.parametrize(("layout", "warnings"), [("2", 0), ("1+1", 1)])
@pytest.mark.long
def test_a_users_builder_that_mixes_both_synchronizers(caplog, layout, warnings):
    c11.main(UsersBuilder(), LAYOUTS[layout])
    assert caplog.text.count("the parameter server also takes V:0, b:0") == warnings


@pytest.mark.long
def test_a_parameter_server_counts_steps_once_a_host_and_says_so(caplog):
    def step(model, batch):
        optimizer = tf.keras.optimizers.SGD(tf.keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
        optimizer.apply_gradients([(batch + 0 * model, model)])
        return model

    arguments = step, lambda: tf.Variable(0.0, name="w"), lambda: np.float32(1)
    with TFTrainer(strategy.AllReduce(), *arguments, scaling_config=on_cpus(1, 1)) as trainer:
        assert set(trainer.train(3).values()) == {-(1 + 0.5 + 0.25)}
    assert "counts each step" not in caplog.text
    with TFTrainer(strategy.PS(), *arguments, scaling_config=on_cpus(1, 1)) as trainer:
        assert min(trainer.train(3).values()) > -1.75
    assert caplog.text.count("for w:0, the optimizer counts each step once for every host") == 1


@pytest.mark.long
def test_a_parameter_server_weighs_unequal_hosts_alike_and_says_so(caplog):
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        c11.main(strategy.PS(), LAYOUTS["2+1"])
    assert caplog.text.count("for W:0, b:0, V:0, each host counts the same") == 1


@pytest.mark.long
def test_a_checkpoint_restores_under_another_strategy(tmp_path):
    """A checkpoint moves between strategies, on a Keras model that is built by its first step, from unseeded values."""

    def step(model, batch):
        loss = tf.reduce_mean(tf.square(model(batch) - 1))
        tf.keras.optimizers.RMSprop(0.1).apply_gradients(zip(tf.gradients(loss, model.weights), model.weights))
        return loss

    def data_creator():
        return tf.data.Dataset.from_tensor_slices(np.random.randn(30, 4).astype("float32")).shuffle(30).batch(4)

    arguments = step, lambda: tf.keras.layers.Dense(2), data_creator
    with TFTrainer(strategy.PartitionedPS(), *arguments, scaling_config=on_cpus(1, 1)) as trainer:
        trainer.train(3)
        trainer.save(tmp_path)
        losses, weights = trainer.train(3), trainer.get_model().get_weights()
    for builder in (strategy.AllReduce(), strategy.PS(local_proxy_variable=True)):
        with TFTrainer(builder, *arguments, scaling_config=on_cpus(1, 1)) as trainer:
            trainer.restore(tmp_path)
            assert trainer.train(3) == pytest.approx(losses, abs=1e-5)
            for actual, expected in zip(trainer.get_model().get_weights(), weights):
                np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.long
def test_a_failure_names_its_host_and_a_try_recovers_from_it(tmp_path):
    class Fragile(c11.Inputs):
        calls = 0

        def get_next(self):
            self.calls += 1
            if self.calls == 8 and len(list(tmp_path.iterdir())) < 2:
                (tmp_path / str(len(list(tmp_path.iterdir())))).touch()
                raise ValueError("bad row")
            return self.values

    def data_creator(context):
        x, y = c11.shard(context.rank)
        return (Fragile if context.rank else c11.Inputs)(x), y

    arguments = strategy.PS(), c11.train_step, c11.Model, data_creator
    with pytest.raises(TrainingError, match=r"host 127\S+ ValueError: bad row"):
        TFTrainer(*arguments, scaling_config=on_cpus(1, 1)).train(c11.STEPS)
    assert everything_is_free()
    failure = {"max_failures": 1, "snapshot_every": 4}
    with TFTrainer(*arguments, scaling_config=on_cpus(1, 1), failure_config=failure) as trainer:
        trainer.train(c11.STEPS)
        assert trainer.get_model().b.numpy() == pytest.approx(c11.expected(2)[0][-1], rel=1e-10)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.long
def test_both_engines_agree_and_run_each_others_strategy_files(tmp_path):
    built, weights = both_engines.train(strategy.PartitionedPS())
    TheirStrategy(strategy_pb2.Strategy.FromString(built.to_bytes())).serialize(str(tmp_path / "theirs"))
    with tempfile.TemporaryDirectory() as scratch:  # The two versions of Ray must not find each other.
        python, env = ROOT / ".venv/bin/python", {"RAY_TMPDIR": scratch}
        run_python("-m", "tests.cases.both_engines", tmp_path, cwd=ROOT, python=python, env=env)
    np.testing.assert_allclose(np.load(tmp_path / "weights.npy"), weights, atol=1e-5)
    _, again = both_engines.train(TheirStrategy.deserialize(path=str(tmp_path / "ours")))
    np.testing.assert_allclose(again, weights, atol=1e-5)


@pytest.mark.long
def test_the_example_runs_with_only_its_import_changed(cluster, tmp_path):
    source = (ROOT / "examples/linear_regression_ray.py").read_text()
    (tmp_path / "example.py").write_text(
        source.replace("from autodist_ray import strategy", "from autodist import strategy")
    )
    output = run_python("example.py", "--strategy", "AllReduce", "--address", cluster.address, cwd=tmp_path)
    assert sorted(re.findall(r"step 30  host (\S+)  loss 0.9364  b 2.0105", output)) == list(HOSTS[:2])


def test_the_other_engines_builder_gets_one_sentence():
    with pytest.raises(UnsupportedError, match=r"need TensorFlow 2.19 or later and Keras 3.*from autodist.strategy"):
        TFTrainer(ours.PS(), c11.train_step, c11.Model, c11.data_creator)


def test_a_strategy_with_our_additions_is_refused():
    added = ours.Strategy.deserialize(path=ROOT / "tests/data/strategy-v1-additions")
    with pytest.raises(UnsupportedError, match="PowerSGDCompressor and factors and xla, which AutoDist does not have"):
        TFTrainer(added, c11.train_step, c11.Model, c11.data_creator, scaling_config=on_cpus(1))


@pytest.mark.parametrize("name", quick(BUILDERS, "PS"))
def test_its_servers_admit_only_the_runs_hosts_and_a_lost_runner_is_replaced(name):
    arguments = getattr(strategy, name)(), c11.train_step, c11.Model, c11.data_creator
    with TFTrainer(*arguments, scaling_config=on_cpus(1, 1)) as trainer:
        team = trainer._supervisor.run.team
        assert assert_closed_to_outsiders(team) == 2
        trainer.train(3)
        if name == "PS":
            ray.kill(team.runners[1])
        trainer.train(c11.STEPS - 3)
        assert trainer.get_model().b.numpy() == pytest.approx(c11.expected(2)[0][-1], rel=1e-10)
