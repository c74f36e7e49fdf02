"""Sets up TensorFlow's devices and threads for one host, and gives each replica a thread."""

from __future__ import annotations

import threading
from concurrent import futures
from typing import Callable, Mapping, Sequence, TypeVar

import tensorflow as tf

from autodist_ray.common import process
from autodist_ray.compat import tf_internals
from autodist_ray.errors import GRACE_S, AutodistRayError, TrainingError, UnseenGpuError, located, together
from autodist_ray.protocol.messages import HostInfo, Progress
from autodist_ray.strategy.resource_spec import DeviceSpec, DeviceType, ResourceSpec, nodes_of

T = TypeVar("T")


def is_gpu(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type == "GPU"


def leader_of(resources: ResourceSpec) -> str:
    """The host that forms groups for TensorFlow's collectives. One with no GPU would give NCCL no key."""
    return min(nodes_of(resources), key=lambda node: (not node.gpus, node.owner_only)).address


class Devices:
    def __init__(self, host_info: HostInfo) -> None:
        self._node = node = next(node for node in nodes_of(host_info.resources) if node.address == host_info.name)
        self._prefix, self._leader = "", leader_of(host_info.resources)
        gpus = tf.config.list_physical_devices("GPU")
        if len(gpus) < len(node.gpus):
            raise UnseenGpuError(
                f"Ray granted {len(node.gpus)} GPUs, but TensorFlow sees {len(gpus)}. Install the extra `gpu` and "
                "NVIDIA's driver on this host, or pass use_gpu=False."
            )
        tf.config.set_visible_devices(gpus[: len(node.gpus)], "GPU")
        for gpu in gpus[: len(node.gpus)]:
            tf.config.experimental.set_memory_growth(gpu, True)
        logical = [tf.config.LogicalDeviceConfiguration() for _ in node.cpus]
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
        # Where the replicas alone keep every core busy, handing parts of an op to other threads only makes it wait.
        is_busy = not node.gpus and len(node.cpus) >= host_info.threads
        tf.config.threading.set_intra_op_parallelism_threads(1 if is_busy else host_info.threads)
        # An op that waits for a peer holds a thread, and the owner needs one to answer it.
        tf.config.threading.set_inter_op_parallelism_threads(2 * len(node.gpus or node.cpus) + 1)
        tf.config.list_logical_devices()

    @property
    def cpu(self) -> str:
        return f"{self._prefix}/device:CPU:0"

    @property
    def has_servers(self) -> bool:
        return bool(self._prefix)

    def name_of(self, device: DeviceSpec) -> str:
        """Ray chooses which GPUs a runner gets, so an index counts only for its order."""
        indices = self._node.gpus if device.device_type is DeviceType.GPU else self._node.cpus
        return f"{self._prefix}/device:{device.device_type.name}:{indices.index(device.device_index)}"

    def join_collectives(self, addresses: Mapping[str, str]) -> None:
        """`addresses` are by host. Afterwards, every earlier tensor and variable is unusable."""
        task, leader = map(list(addresses).index, (self._node.address, self._leader))
        counts = {"CPU": len(self._node.cpus), "GPU": len(self._node.gpus)}
        tf_internals.join_collectives(list(addresses.values()), task, leader, counts)
        self._prefix = f"/job:worker/replica:0/task:{task}"


class Status:
    """What the driver's watch reads of a replica."""

    def __init__(self) -> None:
        self.ticks = self.rows = self.steps = 0
        self.input_s = 0.0
        self.step_number: int | None = None
        """While a batch is read or run."""
        self.waiting_for: Callable[[], str | None] = lambda: None

    def begin_step(self, steps_before: int) -> None:
        self.ticks += 1
        self.step_number = steps_before + 1

    def tick(self) -> None:
        self.ticks += 1


class Worker:
    """A replica's thread. Keras keeps its naming and its scopes for each thread."""

    def __init__(self, rank: int, device: str, cpu: str, host: str) -> None:
        self.rank, self.device, self.status, self._cpu, self._host = rank, device, Status(), cpu, host
        self._pool = futures.ThreadPoolExecutor(1, f"autodist-replica-{rank}")
        self._busy_thread: int | None = None

    def submit(self, function: Callable[..., T], *args: object, on_device: bool) -> futures.Future[T]:
        return self._pool.submit(self.run, function, *args, on_device=on_device)

    def run(self, function: Callable[..., T], *args: object, on_device: bool) -> T:
        """On the calling thread."""
        self._busy_thread, self.status.step_number = threading.get_ident(), None
        try:
            # With no scope, every replica's data would land on the first GPU.
            with tf.device(self.device if on_device else self._cpu):
                return function(*args)
        except BaseException as error:
            raise located(error, self._host, self.rank, self.status.step_number) from None
        finally:
            self._busy_thread = None

    @property
    def is_busy(self) -> bool:
        return self._busy_thread is not None

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def progress(self) -> Progress:
        status, thread = self.status, self._busy_thread
        waiting_for, stack = (status.waiting_for(), process.stack_of(thread)) if thread else (None, "")
        return Progress(self.rank, status.ticks, status.rows, waiting_for, stack, status.steps)


class Threads:
    """The threads of a host's replicas, and of its owner."""

    def __init__(self, host: str, workers: Sequence[Worker]) -> None:
        self.workers, self._host, self._is_halted = workers, host, False
        self._failure: futures.Future[None] = futures.Future()
        """The owner's, or one on another host."""
        self._owner: threading.Thread | None = None

    def map(self, function: Callable[..., T], *lists: Sequence[object], on_device: bool = True) -> list[T]:
        """Call `function` on every replica's thread at once, with that replica's item of each list."""
        return self._wait([w.submit(function, *args, on_device=on_device) for w, *args in zip(self.workers, *lists)])

    def in_turn(self, function: Callable[[Worker], T]) -> list[T]:
        return [self._wait([worker.submit(function, worker, on_device=True)])[0] for worker in self.workers]

    def serve(self, function: Callable[[], None], device: str) -> None:
        """Start the owner's thread. If it fails, so does every later call."""

        def run() -> None:
            try:
                with tf.device(device):
                    function()
            except BaseException as error:
                self._failure.set_exception(located(error, self._host, None))

        self._owner = threading.Thread(target=run, name="autodist-owner", daemon=True)
        self._owner.start()

    def join_owner(self, timeout_s: float) -> None:
        """Once its network is closed. Until its thread ends, its shards take memory."""
        if self._owner:
            self._owner.join(timeout_s)

    def halt(self) -> None:
        """Stop waiting for the replicas, which may never return from one of TensorFlow's collectives."""
        self._is_halted = True
        if not self._failure.done():
            self._failure.set_exception(TrainingError("Another replica has failed."))

    def progress(self) -> list[Progress]:
        if self._failure.done() and not self._is_halted:
            self._failure.result()
        return [worker.progress() for worker in self.workers]

    def _wait(self, submitted: Sequence[futures.Future[T]]) -> list[T]:
        """An error ends the wait, since the others may be waiting for the replica that failed."""
        pending: set[futures.Future] = set(submitted)
        while pending:
            done, _ = futures.wait({*pending, self._failure}, return_when=futures.FIRST_COMPLETED)
            if any(future.exception() for future in done):
                futures.wait(submitted, timeout=GRACE_S)
                watched: list[futures.Future] = [*submitted, self._failure]
                ended = [future.exception() for future in watched if future.done()]
                raise together([error for error in ended if isinstance(error, AutodistRayError)])
            pending -= done
        return [future.result() for future in submitted]
