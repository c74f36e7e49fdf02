"""Runs a whole AutoDist program on one host. The hosts meet through the chief's runner."""

from __future__ import annotations

import threading
from typing import Any, Sequence

import ray

from autodist_ray.autodist_engine import host, internals, script
from autodist_ray.autodist_engine.variables import Variables
from autodist_ray.errors import UnsupportedError
from autodist_ray.protocol.engine import ProgramEngine
from autodist_ray.protocol.job import Job
from autodist_ray.protocol.messages import HostInfo


def create(job: Job, host_info: HostInfo) -> ProgramEngine:
    return ProgramHost(job, host_info)


class ProgramHost(host.Host):
    def __init__(self, job: Job, host_info: HostInfo) -> None:
        super().__init__(host_info)
        self._job = job
        self._is_chief = host_info.name == host_info.resources.chief
        self._meetings: dict[int, dict[str, Any]] = {}
        self._met = 0
        self._arrival = threading.Condition()
        self._output: script.Output | None = None
        self._warnings: list[str] = []
        internals.install(self)

    def run_main(self, chief: Sequence[Any]) -> Any:
        """`chief` holds the chief's runner."""
        (self._chief,) = chief
        code = self._job.parcel.load("code")
        return code["main"](internals.RayAutoDist(None, code["strategy_builder"]))

    def run_script(self, chief: Sequence[Any]) -> None:
        (self._chief,) = chief
        self._output = script.Output()
        script.run(self._job.parcel.load("code")["script"])

    def news(self) -> tuple[list[str], list[str]]:
        """The lines that the script has printed since the last time, and new warnings."""
        warnings, self._warnings = self._warnings, []
        return self._output.new_lines() if self._output else [], warnings

    def strategy_for(self, instance: internals.RayAutoDist) -> bytes:
        strategy = None
        if self._is_chief:
            strategy = instance.new_strategy()
            self._warnings += filter(None, [host.review(instance, strategy)])
        return host.runnable(self._meet(strategy))

    def on_session(self, session: Any) -> None:
        """Each host has run the initializers, with its own random values. All take the chief's."""
        variables = Variables(session)
        self._meet(None)
        values = self._meet({name: variables.read(name) for name in variables.types} if self._is_chief else None)
        if set(values) != set(variables.types):
            different = ", ".join(sorted(set(values) ^ set(variables.types)))
            raise UnsupportedError(f"This host and the chief built different variables: {different}.")
        for name, whole in values.items():
            variables.write(name, whole)
        self._meet(None)

    def _meet(self, value: Any) -> Any:
        """Wait for all hosts, and return the chief's `value`. The driver's deadline ends the wait."""
        self._met += 1
        if self._is_chief:
            shared = self.arrive(self._met, self.name, [ray.put(value)])
        else:
            shared = ray.get(self._chief.call_aside.remote("arrive", self._met, self.name, None))
        return ray.get(shared[0])

    def arrive(self, number: int, name: str, value: Any) -> Any:
        with self._arrival:
            meeting = self._meetings.setdefault(number, {})
            meeting[name] = value
            self._meetings.pop(number - 1, None)
            self._arrival.notify_all()
            self._arrival.wait_for(lambda: len(meeting) == len(self.resources.nodes))
            return meeting[self.resources.chief]
