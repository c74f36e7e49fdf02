"""The calls by which the built-in engine's hosts move state among themselves, and to and from storage."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple, Protocol, Sequence, TypeVar

from autodist_ray.checkpoint.manifest import Part
from autodist_ray.checkpoint.state import Block, Piece, Span
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.protocol.engine import HostEngine

T = TypeVar("T")


class Holding(NamedTuple):
    """What a host holds of a tensor lies within rows [start, stop)."""

    start: int
    stop: int
    is_source: bool


class Transfers(HostEngine, Protocol):
    """Each is called on one host, unless it says. `others` are what other hosts' `read` gave for the spans."""

    def holdings(self) -> dict[str, set[Holding]]:
        """On all: by key."""

    def blocks(self, spans: Sequence[Span], *others: Sequence[Piece]) -> list[Block]:
        """The values of the spans."""

    def copy(self, value: T) -> T:
        """So that this host's object store has one of its own."""

    def write_as(self, keys: Mapping[str, str], blocks: Sequence[Block]) -> None:
        """`write` the blocks to the tensors that `keys` gives for their own."""

    def take_changes(self) -> dict[str, int | None]:
        """On all: for each tensor whose changes the owner here follows, how many rows did since the last call.

        None if it cannot tell.
        """

    def changed_rows(self, spans: Sequence[Span]) -> list[Piece]:
        """The spans count among those rows."""

    def write_rows(self, pieces: Sequence[Piece]) -> None:
        """Set every copy that this host holds of what `changed_rows` gave."""

    def can_use(self, pickled_folder: bytes, name: str, digest: str, writes: bool) -> bool:
        """On all: whether it finds that file as the driver does, and if it `writes`, can write beside it."""

    def write_part(
        self, folder: Folder, name: str, tables: Collection[str], spans: Sequence[Span], *others: Sequence[Piece]
    ) -> Part:
        """Write `blocks` to a part of a checkpoint."""

    def load_part(self, folder: Folder, part: Part, spans: Sequence[Span], only_checks: bool) -> None:
        """`write` the spans from it."""
