"""What the driver asks of an engine, and the plain values that pass between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple, Protocol, Sequence

from autodist_ray.checkpoint.state import Block, Entry, Piece, Span
from autodist_ray.strategy.graph_item import GraphItem
from autodist_ray.strategy.resource_spec import DeviceSpec, ResourceSpec


@dataclass(frozen=True)
class Station:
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


@dataclass(frozen=True)
class Description:
    """What tracing the step revealed. The driver reads it without importing TensorFlow."""

    graph_item: GraphItem
    signature: tuple[Any, ...]
    """Equal on every replica, or they are not training the same thing."""
    details: bytes = b""
    """For the engine's own use on other hosts."""
    has_validation: bool = False
    is_endless: bool = False
    steps_per_epoch: int | None = None
    slots: Mapping[str, int] = field(default_factory=dict)
    """How many variable-sized tensors of optimizer state each variable has."""
    tables_with_copies: frozenset[str] = frozenset()
    """Sparse variables that the step also reads whole, so that each replica keeps a copy."""


class Steps(NamedTuple):
    """A stretch of training."""

    count: int
    fresh: bool = True
    """Whether it starts a call of `train` or an epoch, which resets the metrics."""
    to_end: bool = False
    """Stop when the data ends, instead of starting it again."""
    measured: bool = False


class Outcome(NamedTuple):
    """What one host did in a stretch of training."""

    steps: int
    value: Any = None
    ended: bool = False
    rows: int = 0
    metrics: Mapping[str, Any] = {}
    """Over all replicas, since the last fresh stretch."""


class Engine(Protocol):
    """The methods come in the order of a start-up. Each is called on all hosts at once, unless it says."""

    def create_models(self, replicas: Sequence[DeviceSpec]) -> int | None:
        """Call `model_creator`, and return a number from NumPy's generator, to seed the data with."""

    def open_data(self, seed: int, streams: Mapping[int, Mapping[str, Any]]) -> list[bytes | None]:
        """Call `data_creator`, and return the types of each replica's first batch; None if it has none."""

    def describe(self, batch_types: bytes, has_empty: bool) -> list[Description]:
        """Trace the step on each replica, without running it."""

    def build_strategy(self, description: Description, measurements: Any) -> tuple[bytes, list[str]]:
        """On the chief: the serialized strategy, and the builder's reasons if it gives any."""

    def wanted_replicas(self, strategy: bytes, description: Description) -> Any:
        """On the chief: check the strategy, and say whether the models must be made again for it."""

    def listen(self, strategy: bytes, description: Description) -> Mapping[Any, Any]:
        """Open this host's ports, and return how to reach them."""

    def connect(self, contacts: Mapping[Any, Any]) -> None: ...

    def initial_entries(self, stage: str) -> list[Entry]:
        """On the host of rank 0: the values that all must start from."""

    def finish_stage(self, stage: str) -> None: ...

    def train(self, steps: Steps) -> Outcome | None: ...

    def entries(self) -> list[Entry]:
        """The tensors of the state that this host is a source of."""

    def read(self, spans: Sequence[Span]) -> list[Piece]: ...

    def write(self, blocks: Sequence[Block]) -> None: ...

    def progress(self) -> Sequence[Progress]:
        """Called from another thread."""
