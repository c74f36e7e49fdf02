"""The hosts of one `distribute()` block, and a cache of the models that are loaded on them."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import defaultdict
from typing import Callable, Sequence

import keras
import ray

from autodist_ray.cluster import devices
from autodist_ray.cluster.config import Failure, FailureConfig, Scaling, Statistics, as_config
from autodist_ray.cluster.connection import Connection
from autodist_ray.cluster.hosts import layout_of, shapes_wanted
from autodist_ray.cluster.pool import Pool
from autodist_ray.common.log import announce, logger
from autodist_ray.compat import watching
from autodist_ray.compat.keras_compile import jit_compile_of_model
from autodist_ray.compiler.trace.whole import TraceSettings, WholeStep
from autodist_ray.driver import arguments, layout, startup
from autodist_ray.driver.arguments import Builder
from autodist_ray.driver.distribute.epoch_iterator import Pace
from autodist_ray.driver.distribute.program import Demands, Program
from autodist_ray.driver.distribute.remote_step import RemoteStep
from autodist_ray.driver.distribute.tracing import Tracing
from autodist_ray.driver.measuring import Remembered
from autodist_ray.driver.report.explain import Explanation
from autodist_ray.driver.training import Sharing, Training
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.job import Code
from autodist_ray.protocol.messages import Phase
from autodist_ray.runtime.data.sent import SentBatch
from autodist_ray.strategy import AllReduce
from autodist_ray.strategy.resource_spec import DeviceType

# So many stay loaded whatever their size, and more while all together are small.
_LEAST_KEPT, _MOST_KEPT, _SMALL_BYTES = 3, 12, 256 << 20


class Programs:
    """The programs of one block. The arguments are checked at once, and the first call takes the hosts."""

    def __init__(self, builder: Builder, scaling: Scaling, failure: Failure, batch_statistics: Statistics) -> None:
        engine, chosen, ready = arguments.choose_engine(builder)
        if engine != arguments.BUILTIN:
            raise UnsupportedError("distribute() needs Keras 3, and a builder from autodist_ray.strategy.")
        as_config("failure_config", failure, FailureConfig)
        self._builder, self._request, self._failure = builder, arguments.as_request(scaling, ready), failure
        self._is_local = arguments.checked_statistics(batch_statistics) == "local"
        self._on_gpus = False
        """A guess, until a run has started."""
        self._explained: Callable[[], Explanation] | None = None
        self.in_use = threading.Lock()
        """Held for the length of a call."""
        # With local statistics, the number of replicas would change the answer.
        self._pool = Pool(can_narrow=layout.is_open(self._request, chosen) and not self._is_local)
        self._remembered, self._announced = Remembered(), ""
        self._has_preloaded = False
        self._connection: Connection | None = None
        self._programs: list[Program] = []
        """The one that was used last comes first."""
        self._paces: weakref.WeakKeyDictionary[keras.Model, dict[Phase, Pace]] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def connect(self) -> None:
        """Before each call."""
        if self._connection is None:
            shapes = shapes_wanted(self._request)
            self._connection = Connection(self._request)
            is_free_to = getattr(self._request, "use_gpu", False) is None and "GPU" in ray.cluster_resources()
            self._on_gpus = is_free_to or any(gpus for _, gpus in shapes)
        self._pool.drop_if_broken()

    def pace(self, model: keras.Model, phase: Phase) -> Pace:
        return self._paces.setdefault(model, defaultdict(Pace))[phase]

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning(text)

    def traced(self, tracing: Tracing, batch: SentBatch) -> WholeStep:
        if not self._has_preloaded:
            self._has_preloaded = True
            startup.preload(self._pool, devices.settled(self._request, quietly=True))
        return tracing.for_batch(batch, self.settings(tracing.model))

    def settings(self, model: keras.Model) -> TraceSettings:
        is_compiled = bool(jit_compile_of_model(model, self._on_gpus))
        return TraceSettings(self._on_gpus, self._is_local, is_compiled, watching.summary_writer() is not None)

    def step_for(
        self, tracing: Tracing, whole: WholeStep, batch: SentBatch, before_starting: Callable[[], None]
    ) -> tuple[Program, RemoteStep] | None:
        """A step goes where its variables already are, if it can. None if it must be traced again for other devices."""
        alive, model = [program for program in self._programs if program.is_alive], tracing.model
        for program in alive:
            if step := program.step_with(whole):
                return self._used(program), step
        jit_compile = jit_compile_of_model(model, self._on_gpus)
        for program in alive:
            if step := program.offer(tracing, whole, bool(jit_compile)):
                return self._used(program), step
        before_starting()
        is_replaced = lambda old: old.model is model and (tracing.phase is Phase.TRAIN or not old.trains)
        self._keep(_leaving_room([program for program in alive if not is_replaced(program)]))
        program = self._used(Program(tracing, whole, batch, jit_compile, self._start))
        on_gpus = all(device.device_type is DeviceType.GPU for device in program.supervisor.run.replicas)
        if on_gpus != self._on_gpus:
            self._on_gpus = on_gpus
            return None
        step = program.step_with(whole) or program.offer(tracing, whole, bool(jit_compile))
        if step is None:
            raise UnsupportedError(f"The {tracing.phase.value}_step of {model.name} cannot run on the hosts.")
        return program, step

    def free_if_unused(self) -> None:
        """For a model that stays on the driver, whose data may need the CPUs."""
        if not self._pool.in_use:
            self._pool.close()

    def explain(self) -> Explanation:
        """Of the model that trained last."""
        return self._explained() if self._explained else Explanation("No model has trained on the cluster yet.")

    def close(self) -> None:
        """Frees the hosts. A later call takes them again."""
        connection, self._connection = self._connection, None
        try:
            self._keep([])
        finally:
            self._pool.close()
            self._pool.threads.forget()
            self._remembered, self._has_preloaded = Remembered(), False
            if connection:
                connection.close()

    def _used(self, program: Program) -> Program:
        self._explained = program.explain if program.trains else self._explained
        self._programs = [program, *(other for other in self._programs if other is not program)]
        return program

    def _keep(self, kept: list[Program]) -> None:
        before, self._programs = self._programs, kept
        for program in before:
            if program not in kept:
                program.close()

    def _start(self, code: Code, demands: Demands) -> Training:
        sharing = Sharing(self._pool, self._remembered, demands.is_sharded or not demands.trains, demands.input_s)
        builder = self._builder if demands.trains else AllReduce()
        training = Training(builder, code, self._request, self._failure, sharing=sharing)
        run = training.supervisor.run
        if layout_of(run.team.hosts) != self._announced:
            self._announced = layout_of(run.team.hosts)
            announce(run.layout)
        return training


def _leaving_room(programs: Sequence[Program]) -> list[Program]:
    """Those that stay beside a new one."""
    totals = itertools.accumulate(program.nbytes for program in programs)
    small = sum(total <= _SMALL_BYTES for total in totals)
    return list(programs[: min(max(small, _LEAST_KEPT - 1), _MOST_KEPT - 1)])
