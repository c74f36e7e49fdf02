"""Writes and reads checkpoints: parts, then a manifest that makes them count."""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from typing import Collection, Iterable, Iterator

import numpy as np

from autodist_ray.checkpoint import manifest, mapped, parts
from autodist_ray.checkpoint.manifest import Header, Manifest, Part
from autodist_ray.checkpoint.state import Block, Span
from autodist_ray.checkpoint.storage import STORAGE_ERRORS, Folder, Place
from autodist_ray.common import checks
from autodist_ray.errors import CheckpointError, ConfigError

DEFAULT_PREFIX = "checkpoint"
_ABANDONED_NS = 24 * 3600 * 10**9


def checked_prefix(prefix: object) -> str:
    if not isinstance(prefix, str) or not re.fullmatch(r"[^/\\\0]{1,200}", prefix.rstrip("/")):
        raise ConfigError(
            f"checkpoint_prefix must be a name such as 'model', with no folder, not {checks.brief(prefix)}."
        )
    return prefix.rstrip("/")


class Writer:
    """Each tensor's `parts` must be listed in the order of its rows."""

    def __init__(self, folder: Folder, header: Header) -> None:
        self.folder, self.header = folder, header
        self.parts: list[Part] = []
        self.names: list[str] = []
        self._token = uuid.uuid4().hex[:8]

    def new_name(self) -> str:
        self.names.append(f"part-{self._token}-{len(self.names):05}.safetensors")
        return self.names[-1]

    def add(self, stream: Iterable[list[Block]]) -> None:
        self.parts += [parts.write(self.folder, self.new_name(), self.header.tables, blocks) for blocks in stream]


@contextlib.contextmanager
def writing(folder: Folder, header: Header) -> Iterator[Writer]:
    """A checkpoint that was in `folder` stays whole until the new one is. Of two writers at once, the last wins."""
    writer, may_be_listed = Writer(folder, header), False
    try:
        folder.create()
        yield writer
        replaced, may_be_listed = _listed_parts(folder) or set(), True
        folder.replace(manifest.NAME, manifest.encode(Manifest(header, writer.parts, time.time_ns())))
    except BaseException as error:
        # A failure can come just after the manifest is in place, so the parts go only if it is known not to be.
        listed = _listed_parts(folder) if may_be_listed else set()
        if listed is not None and listed.isdisjoint(writer.names):
            for name in writer.names:
                folder.discard(name)
            folder.discard_if_empty()
        if isinstance(error, STORAGE_ERRORS):
            raise parts.unwritable(folder, error) from None
        raise
    for name in replaced:
        folder.discard(name)
    # Parts that no manifest has listed may be those of a writer that is still at work.
    with contextlib.suppress(*STORAGE_ERRORS):
        for name in _abandoned_parts(folder):
            folder.discard(name)


def write(folder: Folder, header: Header, stream: Iterable[list[Block]]) -> None:
    with writing(folder, header) as writer:
        writer.add(stream)


def remove(folder: Folder) -> None:
    """If storage fails, what is left is the whole checkpoint, or none."""
    folder.discard(manifest.NAME)
    with contextlib.suppress(*STORAGE_ERRORS):
        if not folder.has(manifest.NAME):
            for name in filter(manifest.PART.fullmatch, folder.names()):
                folder.discard(name)
            folder.discard_if_empty()


def _listed_parts(folder: Folder) -> set[str] | None:
    """None if storage does not tell."""
    try:
        return {part.name for part in _manifest_of(folder).parts} if folder.has(manifest.NAME) else set()
    except CheckpointError:
        return set()
    except STORAGE_ERRORS:
        return None


def _abandoned_parts(folder: Folder) -> list[str]:
    listed = _listed_parts(folder)
    others = [name for name in filter(manifest.PART.fullmatch, folder.names()) if listed and name not in listed]
    return [name for name in others if time.time_ns() - (folder.info(name).mtime_ns or time.time_ns()) > _ABANDONED_NS]


def _manifest_of(folder: Folder) -> Manifest:
    if (folder.info(manifest.NAME).size or 0) > manifest.MAX_BYTES:
        raise CheckpointError(f"its {manifest.NAME} is larger than the limit of {manifest.MAX_BYTES >> 20} MiB.")
    return manifest.decode(folder.read(manifest.NAME))


class Reader:
    """A checkpoint, or the newest in a folder of them."""

    def __init__(self, place: Place, prefix: str | None = None) -> None:
        self.folder = Folder.at(place)
        try:
            self.folder = _newest(self.folder, prefix)
            self._manifest = _manifest_of(self.folder)
        except (CheckpointError, *STORAGE_ERRORS) as error:
            raise self.refusal(error) from None
        self.header = self._manifest.header

    def refusal(self, cause: object) -> CheckpointError:
        return parts.refusal(self.folder, cause)

    def verify(self) -> None:
        for _ in self.stream({entry.key for entry in self.header.entries}):
            pass

    def parts_with(self, keys: Collection[str]) -> list[tuple[Part, list[Span]]]:
        entries = {entry.key: entry for entry in self.header.entries if entry.key in keys}
        spans_in = lambda part: [Span(entries[key], start, stop) for key, start, stop in part.blocks if key in entries]
        return [(part, spans) for part in self._manifest.parts if (spans := spans_in(part))]

    def stream(self, keys: Collection[str]) -> Iterator[list[Block]]:
        return (parts.read(self.folder, part, spans) for part, spans in self.parts_with(keys))

    def tensors(self, keys: Collection[str]) -> dict[str, np.ndarray]:
        """Whole ones. Large tables are mapped, from the parts themselves if those are on this machine."""
        entries = {entry.key: entry for entry in self.header.entries if entry.key in keys}
        alone = {part.blocks[0][:2]: part for part in self._manifest.parts if len(part.blocks) == 1}

        def find(block: Block) -> mapped.Stored | None:
            part = alone.get((block.key, block.start))
            return part and mapped.Stored(self.folder.child(part.name).path, part.size - block.values.nbytes)

        return mapped.whole_tensors(
            self.stream(entries), entries, self.header.tables, find if self.folder.is_local else None
        )


def has_any(folder: Folder) -> bool:
    """Whether a checkpoint has been finished in it."""
    try:
        children = map(folder.child, folder.names()) if folder.has() else ()
        return any(not child.info().is_file and child.has(manifest.NAME) for child in children)
    except STORAGE_ERRORS as error:
        raise CheckpointError(f"{folder.shown} cannot be read: {error}") from None


def _newest(folder: Folder, prefix: str | None) -> Folder:
    if not folder.has():
        raise CheckpointError("it does not exist.")
    if folder.info().is_file:
        raise CheckpointError(f"it is a file, but a checkpoint of autodist_ray is a folder with a {manifest.NAME}.")
    if folder.has(manifest.NAME):
        return folder
    pattern = re.escape(prefix) + r"-\d+" if prefix else ".*"
    children = [folder.child(name) for name in folder.names() if re.fullmatch(pattern, name)]
    # A folder without a manifest is a save that never finished.
    found = [child for child in children if not child.info().is_file and child.has(manifest.NAME)]
    if not found:
        named = f" named {prefix}-<step>" if prefix else ""
        raise CheckpointError(f"it has no {manifest.NAME}, and holds no checkpoint of autodist_ray{named}.")
    return max(found, key=_written_ns)


def _written_ns(folder: Folder) -> int:
    try:
        return _manifest_of(folder).written_ns
    except CheckpointError:
        # If a damaged one is the newest, that is reported; falling back would lose steps in silence.
        return folder.info(manifest.NAME).mtime_ns or 0
