"""Sets up TensorFlow's devices and threads for one host, and gives each replica a thread."""

from __future__ import annotations

import concurrent.futures
import math
import threading
from typing import Any, Callable, Sequence

import tensorflow as tf

from autodist_ray.engine import process
from autodist_ray.engine.builtin.compat import tf_internals
from autodist_ray.engine.builtin.replica import Replica
from autodist_ray.engine.protocol import HostInfo, Progress
from autodist_ray.errors import PlacementError, located
from autodist_ray.strategy.resource_spec import DeviceSpec, DeviceType, nodes_of


class Devices:
    def __init__(self, host_info: HostInfo) -> None:
        self._node = node = next(node for node in nodes_of(host_info.resources) if node.address == host_info.name)
        self._prefix = ""
        gpus = tf.config.list_physical_devices("GPU")
        if len(gpus) < len(node.gpus):
            raise PlacementError(
                f"Ray granted {len(node.gpus)} GPUs, but TensorFlow sees {len(gpus)}. Install tensorflow[and-cuda] "
                "and a driver on this host, or pass use_gpu=False."
            )
        tf.config.set_visible_devices(gpus[: len(node.gpus)], "GPU")
        for gpu in gpus[: len(node.gpus)]:
            tf.config.experimental.set_memory_growth(gpu, True)
        logical = [tf.config.LogicalDeviceConfiguration() for _ in node.cpus]
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
        tf.config.threading.set_intra_op_parallelism_threads(max(math.ceil(host_info.cpus), 1))
        # An op that waits for a peer holds a thread, and the owner needs one to answer it.
        tf.config.threading.set_inter_op_parallelism_threads(2 * len(node.gpus or node.cpus) + 1)
        tf.config.list_logical_devices()

    @property
    def cpu(self) -> str:
        return f"{self._prefix}/device:CPU:0"

    def name_of(self, device: DeviceSpec) -> str:
        """Ray chooses which GPUs a runner gets, so an index counts only for its order."""
        indices = self._node.gpus if device.device_type is DeviceType.GPU else self._node.cpus
        return f"{self._prefix}/device:{device.device_type.name}:{indices.index(device.device_index)}"

    def join_collectives(self, addresses: Sequence[str], task: int) -> None:
        """Afterwards, every earlier tensor and variable is unusable."""
        tf_internals.join_collectives(addresses, task, {"CPU": len(self._node.cpus), "GPU": len(self._node.gpus)})
        self._prefix = f"/job:worker/replica:0/task:{task}"


class Worker:
    """A replica and its thread. Keras keeps its naming and its scopes for each thread."""

    def __init__(self, replica: Replica, host: str) -> None:
        self.replica, self._host = replica, host
        self._pool = concurrent.futures.ThreadPoolExecutor(1, f"autodist-replica-{replica.rank}")
        self._busy_thread: int | None = None

    def submit(self, function: Callable[..., Any], *args: Any, on_device: bool) -> concurrent.futures.Future[Any]:
        def run() -> Any:
            self._busy_thread = threading.get_ident()
            try:
                with tf.device(self.replica.device if on_device else None):
                    return function(self.replica, *args)
            except BaseException as error:
                raise located(error, self._host, self.replica.rank) from None
            finally:
                self._busy_thread = None

        return self._pool.submit(run)

    def progress(self) -> Progress:
        replica, thread = self.replica, self._busy_thread
        waiting_for = replica.endpoint and replica.endpoint.waiting_for
        collectives = getattr(getattr(replica, "reducer", None), "collectives", None)
        if thread and collectives and collectives.is_waiting:
            waiting_for = "a TensorFlow collective"
        stack = process.stack_of(thread) if thread else ""
        return Progress(replica.rank, replica.ticks, replica.rows, waiting_for or None, stack, replica.steps_taken)
