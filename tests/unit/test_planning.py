"""Plans, host choice and Auto's search, none of which needs a cluster."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray import ScalingConfig, strategy
from autodist_ray.cluster.hosts import Node, choose_hosts
from autodist_ray.errors import PlacementError, StrategyError
from autodist_ray.strategy import (
    Auto,
    ClusterCosts,
    GraphItem,
    ResourceSpec,
    StepCosts,
    VariableSpec,
    builders,
    estimate,
)
from autodist_ray.strategy.plan import Reduce, Serve, compile_plan
from tests.support.layouts import BUILDERS


def hosts(count):
    return ResourceSpec.from_dict({"nodes": [{"address": f"10.0.0.{i}", "chief": i == 1} for i in range(1, count + 1)]})


@given(st.lists(st.integers(0, 2), min_size=2, max_size=12), st.integers(0, 20))
def test_shards_cover_a_variable_as_array_split_does(owners, extra):
    variable = VariableSpec("w:0", [len(owners) + extra, 2], "float32")
    message = builders.new_strategy(hosts(3))
    for node, owner in zip(builders.add_parts(message, variable, len(owners)), owners):
        builders.serve(node, f"10.0.0.{owner + 1}:CPU:0")
    rows = np.arange(variable.shape[0])
    expected = np.concatenate([[owner] * len(part) for owner, part in zip(owners, np.array_split(rows, len(owners)))])
    for shard in compile_plan(message, GraphItem([variable]), hosts(3)).all_shards:
        held, own = shard.locate(rows)
        assert rows[held].tolist() == rows[expected == int(shard.rule.owner[-1]) - 1].tolist()
        assert own.tolist() == list(range(shard.shape[0]))
        assert shard.variable_rows(own).tolist() == rows[held].tolist()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: setattr(s.node_config[0], "var_name", "v:0"), "unknown variable 'v:0'. Did you mean 'w:0'"),
        (lambda s: s.node_config.pop(), "misses these trainable variables: w:0"),
        (lambda s: s.graph_config.replicas.append("10.0.0.9:GPU:0"), "'10.0.0.9:GPU:0' is an unknown device"),
        (
            lambda s: setattr(s.node_config[0].PSSynchronizer, "reduction_destination", "x:CPU:0"),
            "owner 'x:CPU:0' is an unknown",
        ),
        (lambda s: setattr(s.node_config[0], "partitioner", "2,2"), "only one axis"),
        (lambda s: setattr(s.node_config[0], "partitioner", "5,1"), "more parts than the axis"),
    ],
)
def test_a_strategy_that_does_not_fit_says_how(edit, message):
    item = GraphItem([VariableSpec("w:0", [4, 4], "float32")])
    built = strategy.PS().build(item, hosts(2))
    edit(built)
    with pytest.raises(StrategyError, match=message):
        compile_plan(built, item, hosts(2))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_hosts_are_found_whenever_they_exist(cpus, counts):
    nodes = [Node(str(index), f"10.0.0.{index // 2}", count) for index, count in enumerate(cpus)]
    possible = len(counts) <= len(cpus) and all(
        have >= want for have, want in zip(sorted(cpus)[::-1], sorted(counts)[::-1])
    )
    if not possible:
        with pytest.raises(PlacementError, match="Available"):
            choose_hosts(ScalingConfig(replicas_per_host=counts), nodes)
        return
    chosen = choose_hosts(ScalingConfig(replicas_per_host=counts), nodes)
    assert [host.replicas for host in chosen] == counts
    assert len({host.node.id for host in chosen}) == len({host.name for host in chosen}) == len(counts)
    assert all(host.cpus <= host.node.cpus for host in chosen)


variables = st.lists(
    st.tuples(st.sampled_from([4, 600, 30_000, 600_000]), st.sampled_from([8, 256]), st.booleans()),
    min_size=1,
    max_size=6,
)


@given(variables, st.integers(1, 6), st.sampled_from([2.5e7, 1.2e9]))
def test_auto_is_exact_and_predicted_to_keep_up_with_every_fixed_builder(drawn, count, bandwidth):
    item = GraphItem(VariableSpec(f"v{i}:0", shape, "float32", sparse) for i, (*shape, sparse) in enumerate(drawn))
    rows = {v.name: (min(300, v.shape[0]), min(250 * count, v.shape[0])) for v in item if v.sparse}
    costs = ClusterCosts(bandwidth=bandwidth), StepCosts(compute_s=0.005, rows=rows)
    chosen = Auto(False, *costs).build(item, hosts(count))
    for shard in compile_plan(chosen, item, hosts(count)).all_shards:
        assert shard.rule == Reduce() or shard.rule.exact
    fixed = [getattr(strategy, name)().build(item, hosts(count)) for name in BUILDERS]
    best = min(estimate(each, item, hosts(count), *costs).step_s for each in fixed)
    assert estimate(chosen, item, hosts(count), *costs).step_s <= best / 0.9


def test_auto_minds_memory_optimizers_and_permission_to_lose():
    table, kernel = (
        VariableSpec("table:0", [4_000_000, 64], "float32", True),
        VariableSpec("kernel:0", [999, 999], "float32"),
    )
    item, slow = GraphItem([table, kernel]), {"bandwidth": 2.5e7}

    def rules(auto, count=4):
        return {
            name: [s.rule for s in shards]
            for name, shards in compile_plan(auto.build(item, hosts(count)), item, hosts(count)).shards.items()
        }

    assert rules(Auto(cluster=ClusterCosts(memory=4e8)))["table:0"] == [Serve(host) for host in hosts(4).nodes]
    assert len(rules(Auto(step=StepCosts(unsplittable=["table:0"])), 64)["table:0"]) == 1
    assert rules(Auto(step=StepCosts(unservable=["table:0"])), 64)["table:0"] == [Reduce()]
    assert rules(Auto(True, ClusterCosts(**slow)))["kernel:0"] == [Reduce(compressor="PowerSGDCompressor")]
    with pytest.raises(StrategyError, match="no strategy that fits in memory"):
        rules(Auto(cluster=ClusterCosts(memory=1e8)))


@pytest.mark.parametrize(("rows", "factors"), [(64, True), (4096, False)])
def test_auto_sends_factors_only_where_they_are_smaller(rows, factors):
    item = GraphItem([VariableSpec("w:0", [1024, 1024], "float32")])
    built = Auto(False, ClusterCosts(bandwidth=1e8), StepCosts(factor_rows={"w:0": rows})).build(item, hosts(2))
    assert built.node_config[0].AllReduceSynchronizer.factors == factors


@pytest.mark.parametrize(("compiled_s", "xla"), [(0.08, True), (0.099, False), (float("inf"), False)])
def test_auto_takes_xla_only_where_it_was_clearly_faster(compiled_s, xla):
    item = GraphItem([VariableSpec("w:0", [4, 4], "float32")])
    assert Auto(step=StepCosts(0.1, compiled_s=compiled_s)).build(item, hosts(2)).graph_config.xla == xla


def test_auto_spreads_the_busy_rows_of_sharded_tables_over_the_hosts():
    """Nine in ten lookups are of each table's first rows."""
    tables = GraphItem(VariableSpec(f"table_{n}:0", [4_000_000, 16], "float32", sparse=True) for n in range(8))
    names = [table.name for table in tables]
    hosts = ResourceSpec.from_dict({"nodes": [{"address": f"node{n}", "chief": not n} for n in range(4)]})
    skewed = dict.fromkeys(names, (270, 10, 10, 10))
    step = StepCosts(rows=dict.fromkeys(names, (1000, 3000)), sharded=names, lookups=skewed)
    chosen = Auto(step=step).build(tables, hosts)
    firsts = [node.part_config[0].PSSynchronizer.reduction_destination for node in chosen.node_config]
    assert sorted(firsts) == [f"node{n // 2}:CPU:0" for n in range(8)]
    found = estimate(chosen, tables, hosts, step=step)
    assert max(found.bytes_sent.values()) == pytest.approx(min(found.bytes_sent.values()))
    assert set(found.memory.values()) == {512_000_000}


def test_auto_sends_factors_on_a_link_that_is_as_fast_as_the_processor():
    """Measured for an MLP with Adam, where factors were a third faster than a split update."""
    item = GraphItem([VariableSpec("w:0", [1024, 1024], "float32")])
    cluster = ClusterCosts(1.7e-4, 9.9e8, add_s_per_byte=5e-11, crowding=1.3, send_s_per_byte=8e-10, multiply_s=3.6e-11)
    step = StepCosts(0.012, update_s_per_byte=4e-10, factor_rows={"w:0": 64})
    assert Auto(False, cluster, step).build(item, hosts(2)).node_config[0].AllReduceSynchronizer.factors


@pytest.mark.parametrize("builder", [strategy.AllReduce, strategy.PartitionedAR])
def test_the_same_bytes_cost_more_in_gradients_that_each_travel_alone(builder):
    def step_s(count):
        item = GraphItem(VariableSpec(f"w{i}:0", [4096 // count, 512], "float32") for i in range(count))
        return estimate(builder().build(item, hosts(4)), item, hosts(4)).step_s

    assert step_s(1) + 1e-3 < step_s(4) < step_s(16) - 1e-3
    assert step_s(64) == pytest.approx(step_s(128))  # These are small enough to be fused.
