"""What a strategy builder knows about the hosts."""

from __future__ import annotations

import enum
import os
import re
from dataclasses import dataclass
from typing import Any, ItemsView, Iterable, Mapping

from autodist_ray.common import checks
from autodist_ray.errors import StrategyError
from autodist_ray.strategy.resource_file import NodeSpec, parse_nodes, read_nodes


class DeviceType(enum.Enum):
    CPU = 0
    GPU = 1


@dataclass(frozen=True)
class DeviceSpec:
    host_address: str
    device_type: DeviceType = DeviceType.CPU
    device_index: int = 0

    def name_string(self) -> str:
        return f"{self.host_address}:{self.device_type.name}:{self.device_index}"

    @classmethod
    def from_string(cls, name: str) -> DeviceSpec:
        match = re.fullmatch(r"(.+):(cpu|gpu):([0-9]{1,4})", name.strip().lower())
        if not match:
            raise StrategyError(f"{checks.brief(name)} is not a device such as '10.0.0.1:CPU:0'.")
        return cls(match[1], DeviceType[match[2].upper()], int(match[3]))


class ResourceSpec:
    """Hosts and their devices, read from an AutoDist resource file or from a dict of the same form."""

    def __init__(self, resource_file: str | os.PathLike[str]) -> None:
        self._nodes = read_nodes(resource_file)

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> ResourceSpec:
        return from_nodes(parse_nodes(description))

    def to_dict(self) -> dict[str, Any]:
        entries = []
        for node in self._nodes:
            devices = {"gpus": list(node.gpus)} if node.gpus else {"cpus": list(node.cpus)}
            extra = {"owner_only": True} if node.owner_only else {}
            entries.append({"address": node.address, "chief": node.chief, **devices, **extra})
        return {"nodes": entries}

    @property
    def chief(self) -> str:
        return next(node.address for node in self._nodes if node.chief)

    @property
    def nodes(self) -> list[str]:
        return [node.address for node in self._nodes]

    @property
    def devices(self) -> ItemsView[str, DeviceSpec]:
        return self._devices(DeviceType.CPU, DeviceType.GPU)

    @property
    def cpu_devices(self) -> ItemsView[str, DeviceSpec]:
        return self._devices(DeviceType.CPU)

    @property
    def gpu_devices(self) -> ItemsView[str, DeviceSpec]:
        return self._devices(DeviceType.GPU)

    @property
    def num_cpus(self) -> int:
        return len(self.cpu_devices)

    @property
    def num_gpus(self) -> int:
        return len(self.gpu_devices)

    @property
    def node_cpu_devices(self) -> dict[str, list[str]]:
        return _by_host(self.cpu_devices)

    @property
    def node_gpu_devices(self) -> dict[str, list[str]]:
        return _by_host(self.gpu_devices)

    @property
    def replicas(self) -> list[str]:
        """The devices that train: all GPUs, then the CPUs of hosts that have none."""
        nodes = [node for node in self._nodes if not node.owner_only]
        gpus = [f"{node.address}:GPU:{i}" for node in nodes for i in node.gpus]
        return gpus + [f"{node.address}:CPU:{i}" for node in nodes if not node.gpus for i in node.cpus]

    def _devices(self, *kinds: DeviceType) -> ItemsView[str, DeviceSpec]:
        devices = (
            DeviceSpec(node.address, kind, index)
            for node in self._nodes
            for kind in kinds
            for index in (node.gpus if kind is DeviceType.GPU else node.cpus)
        )
        return {device.name_string(): device for device in devices}.items()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ResourceSpec) and self._nodes == other._nodes

    def __repr__(self) -> str:
        return f"ResourceSpec.from_dict({self.to_dict()!r})"


def from_nodes(nodes: Iterable[NodeSpec]) -> ResourceSpec:
    spec = ResourceSpec.__new__(ResourceSpec)
    spec._nodes = list(nodes)
    return spec


def nodes_of(spec: ResourceSpec) -> list[NodeSpec]:
    return list(spec._nodes)


def _by_host(devices: ItemsView[str, DeviceSpec]) -> dict[str, list[str]]:
    hosts: dict[str, list[str]] = {}
    for name, device in devices:
        hosts.setdefault(device.host_address, []).append(name)
    return hosts
