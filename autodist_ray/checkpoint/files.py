"""Writes and reads checkpoints: safetensors parts, then a manifest that makes them count."""

from __future__ import annotations

import hashlib
import re
import time
import uuid
from typing import Any, Collection, Iterable, Iterator

import numpy as np
import safetensors.numpy

from autodist_ray import checks
from autodist_ray.checkpoint import manifest, mapped
from autodist_ray.checkpoint.manifest import Header, Manifest, Part
from autodist_ray.checkpoint.state import Block, Span, numpy_dtype
from autodist_ray.checkpoint.storage import STORAGE_ERRORS, Folder
from autodist_ray.errors import CheckpointError, ConfigError

DEFAULT_PREFIX = "checkpoint"
# A multiple of the usual sizes of a page of memory.
_PAGE_BYTES = 16 << 10
_ABANDONED_NS = 24 * 3600 * 10**9
# safetensors' NumPy side lacks these, so their bits are stored under a type that it has.
_STORED_AS = {"bfloat16": "uint16", "complex64": "float32", "complex128": "float64"}


def checked_prefix(prefix: object) -> str:
    if not isinstance(prefix, str) or not re.fullmatch(r"[^/\\\0]{1,200}", prefix.rstrip("/")):
        raise ConfigError(
            f"checkpoint_prefix must be a name such as 'model', with no folder, not {checks.brief(prefix)}."
        )
    return prefix.rstrip("/")


def write(folder: Folder, header: Header, stream: Iterable[list[Block]]) -> None:
    """A checkpoint that was in `folder` stays whole until the new one is. Of two writers at once, the last wins."""
    token, parts = uuid.uuid4().hex[:8], []
    names: list[str] = []
    try:
        folder.create()
        for blocks in stream:
            data = _encoded(blocks, header.tables)
            names.append(f"part-{token}-{len(names):05}.safetensors")
            folder.write(names[-1], data)
            rows = [(b.key, b.start, b.start + (len(b.values) if b.values.ndim else 1)) for b in blocks]
            parts.append(Part(names[-1], len(data), hashlib.sha256(data).hexdigest(), rows))
        replaced = _listed_parts(folder)
        folder.replace(manifest.NAME, manifest.encode(Manifest(header, parts, time.time_ns())))
    except BaseException as error:
        # An interrupt can come just after the manifest is in place.
        if _listed_parts(folder).isdisjoint(names):
            for name in names:
                folder.discard(name)
            folder.discard_if_empty()
        if isinstance(error, STORAGE_ERRORS):
            raise CheckpointError(f"The checkpoint {folder.shown} cannot be written: {error}") from None
        raise
    # Parts that no manifest has listed may be those of a writer that is still at work.
    for name in [*replaced, *_abandoned_parts(folder)]:
        folder.discard(name)


def remove(folder: Folder) -> None:
    folder.discard(manifest.NAME)
    for name in filter(manifest.PART.fullmatch, folder.names()):
        folder.discard(name)
    folder.discard_if_empty()


def _listed_parts(folder: Folder) -> set[str]:
    try:
        return {part.name for part in _manifest_of(folder).parts}
    except (CheckpointError, *STORAGE_ERRORS):
        return set()


def _abandoned_parts(folder: Folder) -> list[str]:
    listed = _listed_parts(folder)
    others = [name for name in filter(manifest.PART.fullmatch, folder.names()) if listed and name not in listed]
    return [name for name in others if time.time_ns() - (folder.info(name).mtime_ns or time.time_ns()) > _ABANDONED_NS]


def _encoded(blocks: list[Block], tables: Collection[str]) -> bytes:
    data = safetensors.numpy.save({f"{block.key}@{block.start}": _stored(block.values) for block in blocks})
    if len(blocks) != 1 or blocks[0].key not in tables:
        return data
    # Spaces after the header put the rows at the same place in a page as in the whole table, so they can be mapped.
    ((_, start, values),), end = blocks, 8 + int.from_bytes(data[:8], "little")
    spaces = (start * values[:1].nbytes - end) % _PAGE_BYTES
    return b"".join([(end - 8 + spaces).to_bytes(8, "little"), data[8:end], b" " * spaces, memoryview(data)[end:]])


def _stored(values: np.ndarray) -> np.ndarray:
    values = np.require(values, requirements="C")
    return values.reshape(-1).view(_STORED_AS[values.dtype.name]) if values.dtype.name in _STORED_AS else values


def _manifest_of(folder: Folder) -> Manifest:
    if (folder.info(manifest.NAME).size or 0) > manifest.MAX_BYTES:
        raise CheckpointError(f"its {manifest.NAME} is larger than the limit of {manifest.MAX_BYTES >> 20} MiB.")
    return manifest.decode(folder.read(manifest.NAME))


class Reader:
    """A checkpoint, or the newest in a folder of them."""

    def __init__(self, place: Any, prefix: str | None = None) -> None:
        self.folder = Folder.at(place)
        try:
            self.folder = _newest(self.folder, prefix)
            self._manifest = _manifest_of(self.folder)
        except (CheckpointError, *STORAGE_ERRORS) as error:
            raise self.refusal(error) from None
        self.header = self._manifest.header

    def refusal(self, cause: object) -> CheckpointError:
        return CheckpointError(f"Cannot restore from {self.folder.shown}: {cause}")

    def verify(self) -> None:
        for _ in self.stream({entry.key for entry in self.header.entries}):
            pass

    def stream(self, keys: Collection[str]) -> Iterator[list[Block]]:
        entries = {entry.key: entry for entry in self.header.entries}
        for part in self._manifest.parts:
            spans = [Span(entries[key], start, stop) for key, start, stop in part.blocks if key in keys]
            if spans:
                yield self._blocks(part, spans)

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

    def _blocks(self, part: Part, spans: list[Span]) -> list[Block]:
        data = self._read(part)
        try:
            stored = safetensors.numpy.load(data)
            return [Block(s.entry.key, s.start, _restored(stored[f"{s.entry.key}@{s.start}"], s)) for s in spans]
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise self.refusal(
                f"{part.name} is not the safetensors file that the manifest describes: {error}"
            ) from None

    def _read(self, part: Part) -> bytes:
        try:
            size = self.folder.info(part.name).size or 0
            if size > part.size:
                raise self.refusal(f"{part.name} is damaged: it has {size} bytes, and should have {part.size}.")
            data = self.folder.read(part.name)
        except STORAGE_ERRORS as error:
            raise self.refusal(f"{part.name} is missing or cannot be read: {error}") from None
        if len(data) < part.size:
            raise self.refusal(f"{part.name} is truncated: it has {len(data)} of {part.size} bytes.")
        if hashlib.sha256(data).hexdigest() != part.sha256:
            raise self.refusal(f"{part.name} is damaged: the checksum does not match.")
        return data


def _restored(stored: np.ndarray, span: Span) -> np.ndarray:
    if stored.dtype.name != _STORED_AS.get(span.entry.dtype, span.entry.dtype):
        raise ValueError(f"{span.entry.key} is stored as {stored.dtype.name}")
    return stored.reshape(-1).view(numpy_dtype(span.entry.dtype)).reshape(span.shape)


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
