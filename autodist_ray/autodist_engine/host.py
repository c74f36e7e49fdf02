"""One host's TensorFlow server, and the watch on its session calls."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Collection, Iterator, Mapping

import tensorflow as tf

from autodist_ray.autodist_engine import faults
from autodist_ray.autodist_engine.internals import RayAutoDist, share_step_ids
from autodist_ray.comm import tf_servers
from autodist_ray.comm.deadlocks import Stall
from autodist_ray.common import process
from autodist_ray.errors import UnseenGpuError, UnsupportedError
from autodist_ray.protocol.messages import HostInfo, Progress
from autodist_ray.strategy.graph_item import GraphItem, VariableSpec
from autodist_ray.strategy.message import Strategy
from autodist_ray.strategy.resource_spec import nodes_of


class Host:
    def __init__(self, host_info: HostInfo) -> None:
        self.name, self.resources, self._host_info = host_info.name, host_info.resources, host_info
        self.servers: Mapping[str, str] = {}
        self.target = ""
        self.first_rank: int | None = None
        self._node = next(node for node in nodes_of(host_info.resources) if node.address == host_info.name)
        self._ticks = self._depth = 0
        self._thread = threading.get_ident()
        if self._node.owner_only:
            raise UnsupportedError(
                "AutoDist needs a replica on every host. Use the built-in engine for hosts that only own."
            )
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
            tf.get_logger().setLevel("ERROR")
        seen = len(tf.config.experimental.list_physical_devices("GPU"))
        if seen < len(self._node.gpus):
            raise UnseenGpuError(
                f"Ray granted {len(self._node.gpus)} GPUs, but TensorFlow sees {seen}. "
                "Install CUDA 10.1 on this host, or pass use_gpu=False."
            )

    def reserve_port(self) -> str:
        return tf_servers.free_address(self._host_info.address)

    def join_servers(self, addresses: Mapping[str, str], sources: Collection[str]) -> None:
        """In this process: AutoDist's own starter kills other servers by name."""
        config = tf.compat.v1.ConfigProto(
            device_count={"CPU": max(self._node.cpus) + 1, "GPU": len(self._node.gpus)},
            intra_op_parallelism_threads=self._host_info.threads,
        )
        config.gpu_options.allow_growth = True
        config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
        config.experimental.collective_nccl = all(node.gpus for node in nodes_of(self.resources))
        cluster = tf.train.ClusterSpec({"worker": list(addresses.values())})
        self._server = tf.distribute.Server(cluster, "worker", list(addresses).index(self.name), config=config)
        tf_servers.admit_only(addresses[self.name], sources)
        self.servers, self.target = addresses, self._server.target

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._ticks += 1

    def progress(self) -> list[Progress]:
        waiting_for = "the other hosts, inside TensorFlow" if self._depth else None
        return [Progress(self.first_rank, self._ticks, 0, waiting_for, process.stack_of(self._thread))]

    def stalls(self, has_returned: bool) -> list[Stall]:
        """TensorFlow's servers do not tell what they wait for."""
        return []


def _sparse_gradients(instance: RayAutoDist) -> dict[str, Any]:
    return {
        each.variable.name: each.gradient
        for each in instance.gradients()
        if isinstance(each.gradient, tf.IndexedSlices)
    }


def graph_item_of(instance: RayAutoDist) -> GraphItem:
    sparse = _sparse_gradients(instance)
    variables = instance.original_graph().get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    return GraphItem(VariableSpec(v.name, v.shape.as_list(), v.dtype.base_dtype, v.name in sparse) for v in variables)


def review(instance: RayAutoDist, strategy: bytes) -> str | None:
    graph_item = graph_item_of(instance)
    names = [variable.name for variable in instance.original_graph().get_collection("variables")]
    scopes = tuple(name.rpartition("/")[0] + "/" for name in names if name.endswith("/moving_mean:0"))
    normalized = [variable.name for variable in graph_item if variable.name.startswith(scopes)]
    fixed = [name for name, rows in _sparse_gradients(instance).items() if rows.indices.shape.is_fully_defined()]
    traits = faults.Traits(normalized, fixed, _counted(instance))
    return faults.review(Strategy.from_bytes(strategy), graph_item, traits)


def _counted(instance: RayAutoDist) -> list[str]:
    """The variables whose update follows from an integer variable that the graph adds to."""
    additions = [op for op in instance.original_graph().get_operations() if op.type == "AssignAddVariableOp"]
    pending = [op.inputs[0].op for op in additions if op.inputs[1].dtype.is_integer]
    reached = set(pending)
    while pending:
        new = {user for output in pending.pop().outputs for user in output.consumers()} - reached
        reached |= new
        pending += new
    return [each.variable.name for each in instance.gradients() if each.update in reached]


def runnable(strategy: bytes) -> bytes:
    """The strategy to hand to AutoDist, which is set up to run it."""
    result = faults.runnable(Strategy.from_bytes(strategy))
    share_step_ids(faults.uses_ring(result))
    return result.to_bytes()
