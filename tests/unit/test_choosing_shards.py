"""`Auto` shards what it must to fit the hosts' memory, and refuses what cannot fit."""

import re
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray.driver import measuring
from autodist_ray.errors import StrategyError
from autodist_ray.strategy import (
    Auto,
    ClusterCosts,
    FullySharded,
    GraphItem,
    ResourceSpec,
    StepCosts,
    Strategy,
    VariableSpec,
    estimate,
)
from tests.support.alone import assert_close, block, outcome

MIB = 1 << 20
HOSTS = ResourceSpec.from_dict({"nodes": [{"address": f"node{i}", "chief": i == 0} for i in range(4)]})
KERNELS = [VariableSpec(f"kernel{i}:0", [2048, 2048], "float32") for i in range(16)]
"""256 MiB in all."""


def sharded_names(strategy):
    return [node.var_name for node in strategy.node_config if node.AllReduceSynchronizer.sharding]


def costs(item, memory, activations):
    """Adam, on a batch so large that no rows move."""
    slots = {kernel.name: 2 for kernel in item}
    step = StepCosts(compute_s=1.0, slots=slots, activation_bytes=activations * MIB, is_global=True)
    return {"cluster": ClusterCosts(memory=memory * MIB), "step": step}


def count_sharded(memory, activations=0, item=GraphItem(KERNELS)):  # noqa: B008
    strategy = Auto(**costs(item, memory, activations)).build(item, HOSTS)
    assert max(estimate(strategy, item, HOSTS, **costs(item, memory, activations)).memory.values()) <= memory * MIB
    return len(sharded_names(strategy))


def test_the_less_room_there_is_the_more_is_sharded():
    assert 0 == count_sharded(4000) < count_sharded(520) < count_sharded(380) <= 16
    assert count_sharded(1000) < count_sharded(1000, activations=550)


def test_frozen_weights_are_sharded_only_if_they_must_be():
    adapted = GraphItem([VariableSpec("adapter:0", [2048, 4], "float32")], KERNELS)
    assert count_sharded(1000, item=adapted) == 0 and 0 < count_sharded(220, item=adapted) < 16


@pytest.mark.parametrize(("memory", "activations", "advice"), [(200, 0, "Add hosts"), (500, 400, "a smaller batch")])
def test_what_cannot_fit_is_refused_with_its_needs_and_advice(memory, activations, advice):
    with pytest.raises(StrategyError, match=rf"would hold [\d,]+ MiB, and has {memory} MiB free.*768 MiB.*{advice}"):
        count_sharded(memory, activations)


@given(st.lists(st.lists(st.sampled_from([0, 1, 3, 4, 33]), max_size=3), min_size=1, max_size=4), st.booleans())
def test_any_shapes_give_a_strategy_that_survives_its_text_form(shapes, is_frozen):
    specs = [VariableSpec(f"v{at}:0", shape, "float32") for at, shape in enumerate(shapes)]
    item = GraphItem(specs[:1], specs[1:]) if is_frozen else GraphItem(specs)
    strategy = FullySharded("rows", min_bytes=0).build(item, HOSTS)
    assert sharded_names(strategy) == [each.name for each in specs if each.nbytes and max(each.shape, default=0) >= 4]
    assert Strategy.from_bytes(str(strategy).encode()).node_config == strategy.node_config
    assert estimate(strategy, item, HOSTS).step_s >= 0


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("factors", True, "neither factors"), ("compressor", 1, "nor a compressor"), ("sharding", 0, "not trainable")],
)
def test_a_strategy_that_cannot_be_sharded_so_is_refused(field, value, message):
    item = GraphItem(KERNELS[:1], KERNELS[1:2])
    strategy = FullySharded().build(item, HOSTS)
    setattr(strategy.node_config[1].AllReduceSynchronizer, field, value)
    with pytest.raises(StrategyError, match=message):
        estimate(strategy, item, HOSTS)


def wide(random, rows=6):
    """8 MiB of weights, and twice that of Adam's state."""
    model = keras.Sequential([keras.Input([512]), *(keras.layers.Dense(512, "tanh") for _ in range(8))])
    model.compile(keras.optimizers.Adam(epsilon=1e-3), "mse")
    x = random.randn(rows, 512).astype("float32")
    return model.fit(x, x, rows, epochs=2, shuffle=False, verbose=0).history, model


def with_free(mebibytes):
    return mock.patch.object(measuring, "_free_bytes", lambda hosts: [mebibytes * MIB] * len(hosts))


@pytest.mark.usefixtures("threads")
def test_a_model_that_fits_no_host_trains_with_no_builder_named():
    expected = outcome(wide)
    with with_free(15), block(Auto(), (1, 1, 1)) as run:
        assert_close(outcome(wide), expected)
    assert "sharded (" in run.explain()
    assert re.search("weights.*optimizer state.*gradients.*activations", run.explain())


@pytest.mark.long
@pytest.mark.usefixtures("threads")
def test_activations_are_read_off_the_graph():
    with with_free(15), block(Auto(), (1, 1, 1)), pytest.raises(StrategyError, match="a smaller batch") as refusal:
        wide(np.random.RandomState(0), rows=3 * 1024)
    # Each of 8 layers keeps 1,024 rows of 2 KiB for the backward pass.
    assert 16 <= int(re.search(r"Activations take (\d+) MiB", str(refusal.value))[1]) <= 32
