"""The strategy, and the interface of whatever builds one."""

from __future__ import annotations

import abc
import datetime
import os
import tempfile
import uuid
from typing import Any, Iterable, Iterator, Mapping

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from autodist_ray.common import checks
from autodist_ray.errors import StrategyError
from autodist_ray.strategy import strategy_file
from autodist_ray.strategy import strategy_pb2 as pb
from autodist_ray.strategy.graph_item import GraphItem
from autodist_ray.strategy.resource_spec import DeviceSpec, ResourceSpec


class Strategy:
    """Lists the replicas and says how each variable is kept in step. Wraps the protobuf message."""

    def __init__(self, strategy: pb.Strategy | None = None) -> None:
        if strategy is None:
            now = datetime.datetime.now(datetime.timezone.utc)
            strategy = pb.Strategy(id=now.strftime("%Y%m%dT%H%M%SM%f"))
        self._proto = strategy

    @property
    def id(self) -> str:
        return self._proto.id

    @property
    def path(self) -> str:
        return self._proto.path

    @property
    def node_config(self) -> RepeatedCompositeFieldContainer[pb.Node]:
        """One message for each variable. Add one with `node_config.add(var_name=...)`."""
        return self._proto.node_config

    @node_config.setter
    def node_config(self, nodes: Iterable[pb.Node]) -> None:
        copies = [pb.Node.FromString(node.SerializeToString()) for node in nodes]
        del self._proto.node_config[:]
        self._proto.node_config.extend(copies)

    @property
    def graph_config(self) -> pb.GraphConfig:
        return self._proto.graph_config

    def copy(self) -> Strategy:
        return _unpickle(self.to_bytes())

    def to_bytes(self) -> bytes:
        return self._proto.SerializeToString()

    @classmethod
    def from_bytes(cls, data: bytes) -> Strategy:
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise StrategyError(f"from_bytes takes bytes, not {checks.brief(data)}.")
        return cls._decode(bytes(data), "The bytes given")

    def serialize(self, path: str | os.PathLike[str] | None = None) -> str:
        """Write the binary form, by default where AutoDist does, and return the path."""
        target = os.path.expanduser(os.fspath(path)) if path is not None else _default_path(self.id)
        self._proto.path = target
        scratch = f"{target}.{uuid.uuid4().hex}.tmp"
        try:
            os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
            with open(scratch, "wb") as file:
                file.write(self.to_bytes())
            os.replace(scratch, target)
        except OSError as error:
            if os.path.exists(scratch):
                os.remove(scratch)
            raise StrategyError(f"{target}: cannot be written: {error.strerror}.") from None
        return target

    @classmethod
    def deserialize(cls, strategy_id: str | None = None, path: str | os.PathLike[str] | None = None) -> Strategy:
        """Read a file in the binary form, or in the text form that `str(strategy)` gives."""
        if path is None:
            if strategy_id is None:
                raise StrategyError("deserialize needs a path or a strategy_id.")
            path = strategy_id if os.path.isfile(strategy_id) else _default_path(strategy_id)
        return cls._decode(checks.read_file(path, strategy_file.MAX_BYTES, StrategyError), str(path))

    @classmethod
    def _decode(cls, data: bytes, source: str) -> Strategy:
        try:
            return cls(strategy_file.decode(data))
        except StrategyError as error:
            raise StrategyError(f"{source}: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.to_bytes(),)

    def __eq__(self, other: object) -> bool:
        """Equal strategies train alike; `id` and `path` do not count."""
        return (
            isinstance(other, Strategy)
            and self.graph_config == other.graph_config
            and list(self.node_config) == list(other.node_config)
        )

    def __str__(self) -> str:
        return str(self._proto)


class StrategyBuilder(abc.ABC):
    """Chooses a strategy for a model and a cluster. It runs on the chief."""

    @abc.abstractmethod
    def build(self, graph_item: GraphItem, resource_spec: ResourceSpec) -> Strategy:
        """Return a strategy with one node for each variable of `graph_item`."""

    def __repr__(self) -> str:
        return type(self).__name__


def _unpickle(data: bytes) -> Strategy:
    return Strategy(pb.Strategy.FromString(data))


def _default_path(strategy_id: str) -> str:
    return os.path.join(tempfile.gettempdir(), "autodist", "strategies", strategy_id)


def owner_settings(strategy: Strategy) -> Iterator[pb.PSSynchronizer]:
    """Every PSSynchronizer that names an owner."""
    for node in strategy.node_config:
        for part in node.part_config or [node]:
            if part.PSSynchronizer.reduction_destination:
                yield part.PSSynchronizer


def additions(strategy: Strategy) -> list[str]:
    """What it uses that AutoDist does not have."""
    every = [part.AllReduceSynchronizer for node in strategy.node_config for part in (node, *node.part_config)]
    used = {
        "PowerSGDCompressor": any(each.compressor == each.PowerSGDCompressor for each in every),
        "factors": any(each.factors for each in every),
        "sharding": any(each.sharding for each in every),
        "xla": strategy.graph_config.xla,
    }
    return [name for name, is_used in used.items() if is_used]


def rename_hosts(strategy: Strategy, names: Mapping[str, str]) -> Strategy:
    """A copy that runs on other hosts."""

    def moved(name: str) -> str:
        device = DeviceSpec.from_string(name)
        host = names.get(device.host_address, device.host_address)
        return DeviceSpec(host, device.device_type, device.device_index).name_string()

    result = strategy.copy()
    result.graph_config.replicas[:] = [moved(name) for name in strategy.graph_config.replicas]
    for settings in owner_settings(result):
        settings.reduction_destination = moved(settings.reduction_destination)
    return result
