"""The programs whose answer depends on what crosses between processes. tests/unit has all, with hosts as threads."""

import keras
import pytest

from autodist_ray import ScalingConfig, distribute
from tests.cases import scenarios
from tests.support.alone import assert_as_alone, assert_close, outcome
from tests.support.cluster import run_python

pytestmark = pytest.mark.usefixtures("shared_runners")


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(scenarios.batch_normalization, marks=pytest.mark.versions),
        pytest.param(scenarios.draws_of_tf_random, marks=pytest.mark.long),
        pytest.param(scenarios.variables_of_open_shape, marks=pytest.mark.long),
        scenarios.settings_and_python_state_of_the_script,
        pytest.param(scenarios.a_frozen_saved_model_under_a_new_head, marks=pytest.mark.long),
        scenarios.python_in_the_step,
    ],
)
def test_a_program_gives_what_it_gives_alone(program, caplog):
    assert_as_alone(program)
    assert "driver alone" not in caplog.text


def test_a_run_that_loses_a_host_ends_on_the_weights_of_keras(cluster, caplog):
    def program(random, *callbacks):
        middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
        return scenarios.trained(random, *middle, loss=scenarios.in_batch_negatives, callbacks=list(callbacks))

    def lose_a_host(batch, logs):
        if batch == 5 and "127.0.0.4" in cluster.nodes:
            assert run.explain().startswith("Replicas (3)")
            cluster.remove(cluster.nodes.pop("127.0.0.4"), abruptly=True)

    expected, failures = outcome(program), {"max_failures": 1, "snapshot_every": 4}
    scaling = ScalingConfig(num_hosts=3, min_hosts=2, use_gpu=False)
    try:
        with distribute(scaling_config=scaling, failure_config=failures) as run:
            losing = keras.callbacks.LambdaCallback(on_train_batch_end=lose_a_host)
            assert_close(outcome(lambda random: program(random, losing)), expected)
            assert run.explain().startswith("Replicas (2)")
    finally:
        if "127.0.0.4" not in cluster.nodes:
            cluster.nodes["127.0.0.4"] = cluster.add("127.0.0.4")


def test_connecting_draws_nothing_from_the_scripts_generators(cluster):
    script = (
        "import random, numpy; from autodist_ray import ScalingConfig; "
        "from autodist_ray.cluster.connection import Connection; "
        "state = lambda: (random.getstate(), numpy.random.get_state()[1].tobytes()); "
        "before = state(); Connection(ScalingConfig()); print('kept:', state() == before)"
    )
    assert "kept: True" in run_python("-c", script, env={"RAY_ADDRESS": cluster.address})
