"""The Ray actor that runs on each host."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Sequence

from autodist_ray.cluster import kernels, versions
from autodist_ray.cluster.cores import Cores, cores_here
from autodist_ray.comm import tf_servers
from autodist_ray.comm.deadlocks import Stall
from autodist_ray.common import process
from autodist_ray.common.chief import WORKER_VARIABLE
from autodist_ray.errors import located
from autodist_ray.protocol.engine import HostEngine
from autodist_ray.protocol.job import Job
from autodist_ray.protocol.messages import HostInfo, Progress
from autodist_ray.shipping import parcel
from autodist_ray.shipping.settings import Settings

if TYPE_CHECKING:
    import tensorflow as tf

_ENGINES = {"builtin": "autotune.engine", "autodist": "autodist_engine.engine"}


class TFRunner:
    """Drives every device of one host through an engine. `TFTrainer` starts and stops these."""

    def __init__(self) -> None:
        # One thread for the engine, because TensorFlow keeps graphs and scopes per thread.
        self._thread = ThreadPoolExecutor(1, "autodist-engine")
        self._engine: HostEngine | None = None
        self._engines: dict[int, Any] = {}
        self._host = ""
        self._has_chosen_kernels = False

    def ping(self) -> bool:
        return True

    def versions(self) -> dict[str, str]:
        """Of Python and the libraries on this host."""
        return versions.installed()

    def cores(self) -> Cores:
        return cores_here()

    def sources_towards(self, hosts: Sequence[str]) -> set[str]:
        """The addresses by which those hosts see this one."""
        return tf_servers.sources_towards(hosts)

    def preload(self, settings: Settings) -> None:
        """Load TensorFlow ahead of `start`, which reports any failure."""
        if "tensorflow" not in sys.modules:
            self._thread.submit(self._load, _ENGINES["builtin"], settings)

    def has_chosen_kernels(self) -> bool:
        """Whether it has turned oneDNN on, which holds for the life of the process."""
        return self._run(lambda: self._has_chosen_kernels)

    def start(self, job: Job, host_info: HostInfo, slot: int = 0) -> None:
        """Take the user's code, and load an engine. Those in other slots wait to be selected."""
        self._host = host_info.name
        self._run(self._start, job, host_info)
        self._engines[slot] = self._engine

    def select(self, slot: int) -> None:
        self._engine = self._engines[slot]

    def forget(self, slot: int) -> None:
        """Free the selected engine's memory."""
        self._engine = None
        del self._engines[slot]
        gc.collect()

    def call(self, method: str, *args: Any) -> Any:
        """Run a method of the engine."""
        return self._run(getattr(self._engine, method), *args)

    def call_and_keep(self, method: str, *args: Any) -> tuple[None, Any]:
        """As `call`, with two results, so that the driver can wait for one and leave the other here."""
        return None, self.call(method, *args)

    def reset(self) -> bool:
        """After a failure elsewhere: drop every engine. Returns whether the runner can `start` again."""
        if not all(engine.abandon() for engine in self._engines.values()):
            return False
        self._engine = None
        while self._engines:
            self._run(self._engines.popitem()[1].close)
        parcel.uninstall_all()
        gc.collect()
        return True

    def call_aside(self, method: str, *args: Any) -> Any:
        """Run a method of the engine at once, even while a call is running."""
        return getattr(self._engine, method)(*args)

    def progress(self) -> Sequence[Progress]:
        """How far each replica is. Answers while a call is running."""
        return self._engine.progress() if self._engine else ()

    def stalls(self, has_returned: bool) -> Sequence[Stall]:
        """Which replicas and owners wait for a message. Answers while a call is running."""
        return self._engine.stalls(has_returned) if self._engine else ()

    def stacks(self) -> str:
        """Where each thread is, for an error about a stall."""
        return process.all_stacks()

    def start_profile(self, options: tf.profiler.experimental.ProfilerOptions | None) -> None:
        """Start TensorFlow's profiler."""
        from autodist_ray.runtime import op_profile

        op_profile.start(options)

    def stop_profile(self) -> bytes | None:
        from autodist_ray.runtime import op_profile

        return op_profile.stop()

    def _start(self, job: Job, host_info: HostInfo) -> None:
        os.environ[WORKER_VARIABLE] = "" if host_info.name == host_info.resources.chief else host_info.name
        module = self._load("autodist_engine.program" if job.is_program else _ENGINES[job.engine], job.settings)
        with process.quiet_tensorflow():
            engine = module.create(job, host_info)
        job.parcel.install()
        self._engine = engine

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        future = self._thread.submit(function, *args)
        error = future.exception()
        if error is not None:
            raise located(error, self._host, None)
        return future.result()

    def _load(self, module: str, settings: Settings) -> ModuleType:
        settings.adopt_environment()
        process.keep_freed_memory()
        with contextlib.ExitStack() as stack:
            if "tensorflow" not in sys.modules:
                stack.enter_context(process.quiet_tensorflow())
                stack.enter_context(process.loading_for_good())
                wants_onednn = kernels.wants_onednn(kernels.processor_flags(), os.environ, settings.is_deterministic)
                if wants_onednn and module == _ENGINES["builtin"]:
                    os.environ[kernels.SWITCH], self._has_chosen_kernels = "1", True
            return importlib.import_module(f"autodist_ray.{module}")
