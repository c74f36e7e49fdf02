"""The built-in engine, with the calls by which the driver measures the step and the hosts for `Auto`."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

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
from autodist_ray.strategy.cost_inputs import GpuCosts


def create(job: Job, host: HostInfo) -> FullEngine:
    return MeasuringEngine(job, host)


def _first_batches(program: Program, inputs: Inputs, analysis: StepAnalysis) -> list[Batch]:
    return program.first_batches(inputs, analysis.training)


class MeasuringEngine(BuiltinEngine):
    _sample: GradientsOnly | None = None
    _batches: Sequence[step_timing.Inputs] = ()
    """One of each replica that has data."""
    _probe: Endpoint | None = None
    _before: tuple[int, int] | None = None
    """The bytes that were resident when the timing began, and the most that had been."""

    def measure_rows(self) -> list[TableRows]:
        self._before = psutil.Process().memory_info().rss, process.peak_bytes()
        batches = self._threads.map(_first_batches, self._programs, self._inputs, self._analyses, on_device=False)
        for gpu in self._gpus()[:1]:
            tf.config.experimental.reset_memory_stats(gpu)

        def on_first(analysis: StepAnalysis) -> list[TableRows]:
            sample = self._sample = GradientsOnly(analysis)
            with sample.unchanged():
                found = [(own, sample.rows(own)) for own in map(sample.inputs_for, batches)]
            self._batches = [own[0] for own, rows in found if rows is not None]
            return [rows for _, rows in found if rows is not None]

        return [rows for own in self._threads.map(on_first, self._analyses[:1]) for rows in own]

    def measure_step(self) -> list[float]:
        return self._measured(GradientsOnly.seconds) or [0.0] * bool(self._sample)

    def measure_memory(self) -> HostMemory:
        resident, peak = psutil.Process().memory_info().rss, process.peak_bytes()
        resident_before, peak_before = self._before or (resident, peak)
        free = process.machine(), psutil.virtual_memory().available, process.free_bytes()
        grown, held = max(resident - resident_before, 0), list(map(step_timing.held_bytes, self._analyses))
        if gpus := self._gpus():
            use = tf.config.experimental.get_memory_info(gpus[0])
            step_bytes = use["peak"] - use["current"] if self._before else 0
            return HostMemory(*free, grown, step_bytes, hardware.gpu_bytes(gpus, held[0]))
        most = peak - resident_before if peak > peak_before else grown
        return HostMemory(*free, sum(held) + grown, most / max(len(held), 1))

    def measure_update(self, description: Description) -> float:
        with tf.device(self._devices.cpu):
            return hardware.update_s_per_byte(description.step)

    def compile_step(self) -> list[float]:
        return self._measured(GradientsOnly.compile, 1)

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
        return found._replace(gpus=self.measure_gpus(description))

    def measure_gpus(self, description: Description) -> GpuCosts | None:
        if not self._gpus():
            return None
        return hardware.devices(
            self._gpus(), self._devices.cpu, description.step, step_timing.held_bytes(self._analyses[0])
        )

    def listen(self, strategy: bytes, description: Description) -> Mapping[int, Contact]:
        self._sample, self._batches = None, ()
        return super().listen(strategy, description)

    def close(self) -> None:
        if self._probe:
            self._probe.close()
        super().close()

    def _gpus(self) -> list[str]:
        return [worker.device for worker in self._threads.workers if is_gpu(worker.device)]

    def _measured(
        self, measure: Callable[[GradientsOnly, step_timing.Inputs], float], most: int | None = None
    ) -> list[float]:
        """All at once, as replicas on CPUs crowd each other. Each GPU has its own processor, so there one will do."""
        sample, batches = self._sample, self._batches[: 1 if self._gpus() else most]
        if sample is None:
            return []

        def on_first_device(batch: step_timing.Inputs) -> float:
            # On any other, TensorFlow would optimize the function again.
            with tf.device(self._threads.workers[0].device):
                return measure(sample, batch)

        with sample.unchanged():
            return self._threads.map(on_first_device, batches)
