"""What the driver asks of an engine, and the plain values that pass between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Protocol, Sequence

from autodist_ray.checkpoint.state import Block, Entry, Piece, Span
from autodist_ray.strategy.graph_item import GraphItem
from autodist_ray.strategy.resource_spec import DeviceSpec, ResourceSpec

STAGES = ("model", "optimizer")
ACTIVITIES = ("input", "compute", "communication", "waiting")


@dataclass(frozen=True)
class HostInfo:
    """A runner's place in the job."""

    name: str
    address: str
    cpus: float
    resources: ResourceSpec


class Progress(NamedTuple):
    rank: int | None
    ticks: int
    """Rises with every batch."""
    rows: int = 0
    waiting_for: str | None = None
    stack: str = ""
    """Empty while the replica has no work."""
    steps: int = 0
    """Since the last fresh stretch."""


@dataclass(frozen=True)
class Description:
    """What tracing the step revealed. The driver reads it without importing TensorFlow."""

    graph_item: GraphItem
    signature: Mapping[str, Any]
    """Equal on every replica, or they are not training the same thing."""
    batch_types: bytes = b""
    """Pickled."""
    step_info: Any = None
    """The built-in engine's account of the step."""
    is_compiled: bool = False
    has_validation: bool = False
    is_endless: bool = False
    steps_per_epoch: int | None = None


class Needs(NamedTuple):
    """What a strategy asks of the hosts."""

    replicas: Sequence[DeviceSpec]
    servers: bool = False
    """TensorFlow's own servers, joined into a cluster."""
    rebuild: bool = False
    """The models must be made again once the servers are joined."""
    warning: str | None = None


class Steps(NamedTuple):
    """A stretch of training."""

    length: int
    fresh: bool = True
    """Whether it starts a call of `train` or an epoch, which resets the metrics."""
    to_end: bool = False
    """Stop when the data ends, instead of starting it again."""
    measured: bool = False
    profiled: bool = False


class Outcome(NamedTuple):
    """What one host did in a stretch of training."""

    steps: int
    value: Any = None
    ended: bool = False
    rows: int = 0
    metrics: Mapping[str, Any] = {}
    """Over all replicas, since the last fresh stretch."""
    spans: Mapping[int, Sequence[tuple[str, float, float]]] = {}
    """When profiled: each of the `ACTIVITIES` with its start and end, by rank."""


class Engine(Protocol):
    """The methods come in the order of a start-up. Each is called on all hosts at once, unless it says."""

    def create_models(self, replicas: Sequence[DeviceSpec]) -> int | None:
        """Call `model_creator`, and return a number from NumPy's generator, to seed the data with."""

    def open_data(self, seed: int, streams: Mapping[int, Mapping[str, Any]]) -> list[list[bytes | None]]:
        """Call `data_creator`. For each replica, the types of its first training and validation batch."""

    def describe(self, batch_types: list[bytes | None], has_empty: bool) -> list[Description]:
        """Trace the step on each replica, without running it."""

    def build_strategy(self, description: Description, measurements: Any) -> tuple[bytes, list[str]]:
        """On the chief: the serialized strategy, and the builder's reasons if it gives any."""

    def needs(self, strategy: bytes, description: Description) -> Needs:
        """On the chief: check the strategy against the step."""

    def reserve_port(self) -> str:
        """The address for this host's TensorFlow server, if servers are needed."""

    def join_servers(self, addresses: Mapping[str, str]) -> None: ...

    def listen(self, strategy: bytes, description: Description) -> Mapping[Any, Any]:
        """Take on the strategy, and return how to reach this host's replicas and owner."""

    def connect(self, contacts: Mapping[Any, Any]) -> None: ...

    def initial_entries(self, stage: str) -> list[Entry]:
        """On the host of rank 0: the values that all must start from. They are read, then written to all."""

    def read_initial(self, spans: Sequence[Span]) -> list[Piece]: ...

    def finish_stage(self, stage: str) -> None: ...

    def train(self, steps: Steps) -> Outcome | None: ...

    def entries(self) -> list[Entry]:
        """The tensors of the state that this host is a source of."""

    def read(self, spans: Sequence[Span]) -> list[Piece]: ...

    def write(self, blocks: Sequence[Block]) -> None: ...

    def bookmarks(self) -> dict[int, Any]:
        """By rank, the state that is not a tensor, as JSON values."""

    def return_to(self, marks: Sequence[Mapping[str, Any]]) -> None:
        """Begin a restore."""

    def progress(self) -> Sequence[Progress]:
        """Called from another thread."""
