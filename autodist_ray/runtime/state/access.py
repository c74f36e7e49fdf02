"""The calls that read and write a host's state, and move it to other hosts or to storage."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import uuid
from typing import Collection, Mapping, Sequence, TypeVar

from autodist_ray.checkpoint import mapped, parts
from autodist_ray.checkpoint.manifest import Part
from autodist_ray.checkpoint.state import Block, Entry, Holding, Piece, Span, assemble
from autodist_ray.checkpoint.storage import Folder
from autodist_ray.common import process
from autodist_ray.runtime.state.bindings import Bindings
from autodist_ray.runtime.state.changes import Changes

T = TypeVar("T")


class StateAccess:
    """Implements `StateEngine`, which describes each method."""

    _bindings: Bindings
    _changes: Changes

    def entries(self) -> list[Entry]:
        return self._bindings.entries()

    def read(self, spans: Sequence[Span]) -> list[Piece]:
        # Those that this host's last answer went to.
        mapped.drop_pages(sum(span.nbytes for span in spans))
        return self._bindings.read(spans)

    def write(self, blocks: Sequence[Block]) -> None:
        self._changes.lose_track_of(block.key for block in blocks)
        self._bindings.write(blocks)
        mapped.drop_pages(sum(block.values.nbytes for block in blocks))

    def holdings(self) -> dict[str, set[Holding]]:
        return self._bindings.holdings()

    def blocks(self, spans: Sequence[Span], *others: Sequence[Piece]) -> list[Block]:
        return assemble(spans, itertools.chain(self.read(spans), *others))

    def copy(self, value: T) -> T:
        process.drop_store_pages()
        return value

    def write_as(self, keys: Mapping[str, str], blocks: Sequence[Block]) -> None:
        self.write([block._replace(key=keys[block.key]) for block in blocks if block.key in keys])

    def take_changes(self) -> dict[str, int | None]:
        return self._changes.take()

    def changed_rows(self, spans: Sequence[Span]) -> list[Piece]:
        mapped.drop_pages(sum(span.nbytes for span in spans))
        return list(map(self._changes.read, spans))

    def write_rows(self, pieces: Sequence[Piece]) -> None:
        self._changes.lose_track_of(piece.key for piece in pieces)
        self._bindings.write_rows(pieces)
        mapped.drop_pages(sum(piece.values.nbytes for piece in pieces))

    def can_use(self, pickled_folder: bytes, name: str, digest: str, writes: bool) -> bool:
        try:
            folder: Folder = pickle.loads(pickled_folder)
            if hashlib.sha256(folder.read(name)).hexdigest() != digest:
                return False
            if writes:
                own = f"{name}.{uuid.uuid4().hex[:8]}"
                folder.write(own, b"")
                folder.discard(own)
        except Exception:  # A file system of the user's own can fail in any way.
            return False
        return True

    def write_part(
        self, folder: Folder, name: str, tables: Collection[str], spans: Sequence[Span], *others: Sequence[Piece]
    ) -> Part:
        return parts.write(folder, name, tables, self.blocks(spans, *others))

    def load_part(self, folder: Folder, part: Part, spans: Sequence[Span], only_checks: bool) -> None:
        blocks = parts.read(folder, part, spans)
        if not only_checks:
            self.write(blocks)
