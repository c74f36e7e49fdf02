"""One safetensors file of a checkpoint. The driver or a host may write or read it."""

from __future__ import annotations

import hashlib
from typing import Collection, Sequence

import numpy as np
import safetensors.numpy

from autodist_ray.checkpoint.manifest import Part
from autodist_ray.checkpoint.state import Block, Span, numpy_dtype
from autodist_ray.checkpoint.storage import STORAGE_ERRORS, Folder
from autodist_ray.errors import CheckpointError

# A multiple of the usual sizes of a page of memory.
_PAGE_BYTES = 16 << 10
# safetensors' NumPy side lacks these, so their bits are stored under a type that it has.
_STORED_AS = {"bfloat16": "uint16", "complex64": "float32", "complex128": "float64"}


def write(folder: Folder, name: str, tables: Collection[str], blocks: Sequence[Block]) -> Part:
    data = _encoded(blocks, tables)
    try:
        folder.write(name, data)
    except STORAGE_ERRORS as error:
        raise unwritable(folder, error) from None
    return Part(name, len(data), hashlib.sha256(data).hexdigest(), [(b.key, b.start, b.stop) for b in blocks])


def read(folder: Folder, part: Part, spans: Sequence[Span]) -> list[Block]:
    data = _checked_bytes(folder, part)
    try:
        stored = safetensors.numpy.load(data)
        return [Block(s.entry.key, s.start, _restored(stored[f"{s.entry.key}@{s.start}"], s)) for s in spans]
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise refusal(folder, f"{part.name} is not the safetensors file that the manifest describes: {error}") from None


def unwritable(folder: Folder, cause: object) -> CheckpointError:
    return CheckpointError(f"The checkpoint {folder.shown} cannot be written: {cause}")


def refusal(folder: Folder, cause: object) -> CheckpointError:
    return CheckpointError(f"Cannot restore from {folder.shown}: {cause}")


def _encoded(blocks: Sequence[Block], tables: Collection[str]) -> bytes:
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


def _checked_bytes(folder: Folder, part: Part) -> bytes:
    try:
        size = folder.info(part.name).size or 0
        if size > part.size:
            raise refusal(folder, f"{part.name} is damaged: it has {size} bytes, and should have {part.size}.")
        data = folder.read(part.name)
    except STORAGE_ERRORS as error:
        raise refusal(folder, f"{part.name} is missing or cannot be read: {error}") from None
    if len(data) < part.size:
        raise refusal(folder, f"{part.name} is truncated: it has {len(data)} of {part.size} bytes.")
    if hashlib.sha256(data).hexdigest() != part.sha256:
        raise refusal(folder, f"{part.name} is damaged: the checksum does not match.")
    return data


def _restored(stored: np.ndarray, span: Span) -> np.ndarray:
    if stored.dtype.name != _STORED_AS.get(span.entry.dtype, span.entry.dtype):
        raise ValueError(f"{span.entry.key} is stored as {stored.dtype.name}")
    return stored.reshape(-1).view(numpy_dtype(span.entry.dtype)).reshape(span.shape)
