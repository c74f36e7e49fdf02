"""The built-in engine, with the calls by which the driver measures the step and the hosts for `Auto`."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence, TypeVar

import psutil
import tensorflow as tf

from autodist_ray.autotune import hardware, step_timing
from autodist_ray.autotune.step_timing import GradientsOnly
from autodist_ray.comm.tcp import Contact, Endpoint
from autodist_ray.common import process
from autodist_ray.data.batch import Batch
from autodist_ray.protocol.engine import FullEngine
from autodist_ray.protocol.job import Job
from autodist_ray.protocol.messages import Description, HostCosts, HostInfo, HostMemory, TableRows
from autodist_ray.runtime.analysis.step import StepAnalysis
from autodist_ray.runtime.data.inputs import Inputs
from autodist_ray.runtime.devices import is_gpu
from autodist_ray.runtime.engine import BuiltinEngine
from autodist_ray.runtime.programs import Program

T = TypeVar("T")


def create(job: Job, host: HostInfo) -> FullEngine:
    return MeasuringEngine(job, host)


def _first_batches(program: Program, inputs: Inputs, analysis: StepAnalysis) -> list[Batch]:
    return program.first_batches(inputs, analysis.training)


class MeasuringEngine(BuiltinEngine):
    _samples: Sequence[GradientsOnly] = ()
    _probe: Endpoint | None = None
    _resident_before = 0

    def measure_rows(self) -> list[TableRows]:
        self._resident_before = psutil.Process().memory_info().rss
        batches = self._threads.map(_first_batches, self._programs, self._inputs, self._analyses, on_device=False)
        self._samples = self._threads.map(GradientsOnly, batches, self._analyses)
        return self._measured(GradientsOnly.rows)

    def measure_step(self) -> list[float]:
        return self._measured(GradientsOnly.seconds)

    def measure_memory(self) -> HostMemory:
        held = 0 if self._gpus() else sum(map(step_timing.held_bytes, self._analyses))
        return HostMemory(process.free_bytes() + held, max(process.peak_bytes() - self._resident_before, 0))

    def measure_update(self, description: Description) -> float:
        with tf.device(self._devices.cpu):
            return hardware.update_s_per_byte(description.step)

    def compile_step(self) -> list[float]:
        return self._measured(GradientsOnly.compile)

    def measure_compiled_step(self) -> list[float]:
        return self._measured(GradientsOnly.compiled_fraction)

    def open_probe(self, number: int) -> Contact:
        self._probe = Endpoint(self._network, number, f"host {self._host.name}")
        return self._probe.contact

    def measure_host(self, contacts: Mapping[int, Contact], description: Description) -> HostCosts:
        assert self._probe is not None
        self._probe.contacts = contacts
        with tf.device(self._devices.cpu):
            found = hardware.host(self._probe, description.step)
        if not self._gpus():
            return found
        held = step_timing.held_bytes(self._analyses[0])
        return found._replace(gpus=hardware.devices(self._gpus(), self._devices.cpu, description.step, held))

    def listen(self, strategy: bytes, description: Description) -> Mapping[int, Contact]:
        self._samples = []
        return super().listen(strategy, description)

    def close(self) -> None:
        if self._probe:
            self._probe.close()
        super().close()

    def _gpus(self) -> list[str]:
        return [worker.device for worker in self._threads.workers if is_gpu(worker.device)]

    def _measured(self, measure: Callable[[GradientsOnly], T | None]) -> list[T]:
        return [found for found in self._threads.map(measure, self._samples) if found is not None]
