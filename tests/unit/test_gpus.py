"""What GPUs need, as far as pure functions and traced graphs show it."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from autodist_ray import ScalingConfig
from autodist_ray.cluster.hosts import Node, choose_hosts, layout_of, shapes_wanted, with_devices
from autodist_ray.errors import PlacementError, StrategyError
from autodist_ray.runtime.data.feed import Feed
from autodist_ray.runtime.data.prefetch import Prefetch
from autodist_ray.runtime.devices import leader_of
from autodist_ray.runtime.sync.buckets import Bucket, Way
from autodist_ray.runtime.sync.plan import SyncPlan
from autodist_ray.runtime.sync.tf_collectives import TensorFlowCarrier
from autodist_ray.runtime.sync.weights import StepWeights
from autodist_ray.strategy import (
    PS,
    AllReduce,
    Auto,
    ClusterCosts,
    GpuCosts,
    GraphItem,
    Parallax,
    PartitionedAR,
    ResourceSpec,
    StepCosts,
    VariableSpec,
    estimate,
)
from autodist_ray.strategy.builders import names_nccl
from tests.support.cluster import run_python
from tests.unit.test_decisions import plan_for

HEAD, WORKERS = Node("0", "head", 8), [Node("1", "a", 8, gpus=4), Node("2", "b", 8, gpus=4)]
KERNEL = GraphItem([VariableSpec("kernel:0", [4096, 4096], "float32")])


def hosts(*shapes):
    nodes = [{"address": f"h{i}", "chief": i == 0, **shape} for i, shape in enumerate(shapes)]
    return ResourceSpec.from_dict({"nodes": nodes})


@pytest.mark.parametrize(
    ("way", "dtype", "sent"),
    [
        (Way.NCCL, tf.bfloat16, tf.float32),
        (Way.NCCL, tf.float16, tf.float16),
        (Way.NCCL, tf.float64, tf.float64),
        (Way.RING, tf.bfloat16, tf.bfloat16),
    ],
)
def test_a_collective_has_no_timeout_and_only_types_that_its_library_knows(way, dtype, sent):
    carrier = TensorFlowCarrier(2, StepWeights(0, 2), 1, way)
    step = tf.function(lambda flat: carrier.start(Bucket((), way, 1), flat, False).outputs)
    graph = step.get_concrete_function(tf.TensorSpec([8], dtype)).graph
    (op,) = [op for op in graph.get_operations() if op.type == "CollectiveReduceV2"]
    assert (op.get_attr("T"), op.get_attr("timeout_seconds")) == (sent, 0)


def test_the_leader_of_the_collectives_has_a_gpu():
    assert leader_of(hosts({"cpus": [0]}, {"owner_only": True}, {"gpus": [0]}, {"gpus": [0]})) == "h2"


@pytest.mark.parametrize("builder", [AllReduce(), Parallax(), PartitionedAR(), Auto()])
def test_between_gpu_hosts_no_server_is_needed_unless_it_is_named(builder):
    assert not plan_for(builder, hosts=hosts({"gpus": [0, 1]}, {"gpus": [0]})).uses_tf_collectives
    assert not names_nccl(builder)
    assert names_nccl(AllReduce(all_reduce_spec="NCCL"))


@pytest.mark.parametrize(("layout", "named"), [([{"gpus": [0, 1]}], []), ([{"gpus": [0]}] * 2, [Way.NCCL])])
def test_on_gpus_rows_go_by_nccl_too(layout, named):
    unnamed = plan_for(AllReduce(), hosts=hosts(*layout))
    (call,) = SyncPlan(unnamed.strategy, unnamed.step, named).calls
    assert [(bucket.way, bucket.parts[0].is_rows) for bucket in call.tables] == [(Way.NCCL, True)]
    assert not plan_for(AllReduce()).calls[0].tables


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ({}, "4 GPU replicas on each of a, b"),
        ({"num_hosts": 1}, "4 GPU replicas on a"),
        ({"replicas_per_host": [0, 2, 1]}, "no replica on head; 2 GPU replicas on a; 1 GPU replica on b"),
        ({"use_gpu": False}, "1 CPU replica on each of head, a, b"),
        ({"num_hosts": 1, "replicas_per_host": 5}, "5 CPU replicas on head"),
    ],
)
def test_a_cpu_head_beside_gpu_workers(config, layout):
    assert layout_of(choose_hosts(ScalingConfig(**config), [HEAD, *WORKERS])) == layout


def test_busy_gpus_are_waited_for_and_an_autoscaler_is_asked_for_more():
    with pytest.raises(PlacementError, match="1 GPU"):
        choose_hosts(ScalingConfig(), [HEAD, dataclasses.replace(WORKERS[0], busy=True)])
    assert shapes_wanted(with_devices(ScalingConfig(5, 2), [HEAD, *WORKERS])) == [(2, 2)] * 5


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.none() | st.integers(1, 3), st.data())
def test_replicas_are_all_on_gpus_or_all_on_cpus(gpus, replicas, data):
    nodes = [Node(str(number), f"h{number}", 4, count) for number, count in enumerate(gpus)]
    config = ScalingConfig(data.draw(st.none() | st.integers(1, len(nodes))), replicas)
    is_enough = sum(count >= (replicas or 1) for count in gpus) >= (config.num_hosts or 1)
    assert {bool(host.gpus) for host in choose_hosts(config, nodes)} == {is_enough}


def test_the_next_batch_is_copied_early_and_an_error_waits_for_its_step():
    def rows():
        yield from ({"x": np.float32([number]), "name": "text"} for number in range(2))
        raise OSError("unreadable")

    feed = Feed([rows()], None, 0, 1, lambda: None)
    feed.settle(None, (), False)
    prefetch, copied = Prefetch("CPU:0"), []
    prefetch._copy = lambda tensor: copied.append(tensor.numpy()[0]) or tensor + 10
    first = prefetch.next(feed, False)
    prefetch._thread.submit(int).result()
    assert (first.flat[1].numpy(), copied, feed.position) == ([10], [0, 1], [[0, 1]])
    assert (prefetch.next(feed, False).flat[1].numpy(), copied, feed.position) == ([11], [0, 1], [[0, 2]])
    with pytest.raises(OSError, match="unreadable"):
        prefetch.next(feed, False)


@pytest.mark.parametrize(("before", "after"), [("", "true"), ("os.environ[name] = 'false'", "false")])
def test_a_process_that_imports_us_takes_gpu_memory_as_it_needs_it(before, after):
    lines = [
        "import os",
        "name = 'TF_FORCE_GPU_ALLOW_GROWTH'",
        "os.environ.pop(name, 0)",
        before,
        "import autodist_ray",
    ]
    assert run_python("-c", "\n".join([*lines, "print(os.environ[name])"])) == f"{after}\n"


def test_a_gpu_updates_at_its_own_speed_and_pays_for_each_copy_to_its_host():
    layout, nbytes = hosts({"gpus": [0, 1]}), 4 << 24

    def seconds(builder, **gpus):
        return estimate(builder.build(KERNEL, layout), KERNEL, layout, ClusterCosts(gpus=GpuCosts(**gpus))).step_s

    slower = lambda builder, name, fast, slow: seconds(builder, **{name: slow}) - seconds(builder, **{name: fast})
    assert slower(AllReduce(), "update_s_per_byte", 1e-11, 2e-11) == pytest.approx(nbytes * 1e-11)
    assert slower(AllReduce(), "peer_bandwidth", np.inf, 1e9) == pytest.approx(nbytes / 1e9)
    assert slower(AllReduce(), "host_bandwidth", np.inf, 1e9) == 0
    assert slower(PS(), "host_bandwidth", np.inf, 1e9) == pytest.approx(2 * nbytes / 1e9)


def test_what_does_not_fit_on_a_gpu_goes_to_the_host_or_is_refused():
    layout, step = hosts({"gpus": [0, 1]}), StepCosts(slots={"kernel:0": 2})

    def way(mebibytes, host=np.inf):
        auto = Auto(cluster=ClusterCosts(memory=host, gpus=GpuCosts(memory=mebibytes << 20)), step=step)
        return auto.build(KERNEL, layout).node_config[0].WhichOneof("synchronizer")

    assert (way(200, host=1), way(100)) == ("AllReduceSynchronizer", "PSSynchronizer")
    with pytest.raises(StrategyError, match="each GPU of h0 would hold 64 MiB, and has 50 MiB free"):
        way(50)
