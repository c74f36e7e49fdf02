"""The file that lists a checkpoint's contents. docs/recovery.md describes the format."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple, Sequence

from autodist_ray.checkpoint.state import Entry, numpy_dtype
from autodist_ray.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "autodist_ray.checkpoint"
VERSION = 1
MAX_BYTES = 256 << 20
PART = re.compile(r"part-[0-9a-f]{8}-[0-9]{5,}\.safetensors")


@dataclass(frozen=True)
class Header:
    """All of a state but its tensors' values."""

    engine: str
    step: int
    entries: Sequence[Entry]
    replicas: Sequence[Mapping[str, Any]]
    """What is not a tensor, by rank."""
    history: Sequence[Mapping[str, Any]] = field(default_factory=list)
    """The epochs so far, if `fit` wrote it."""


class Part(NamedTuple):
    name: str
    size: int
    sha256: str
    blocks: Sequence[tuple[str, int, int]]
    """Each tensor's key, with the first and the end row held here."""


class Manifest(NamedTuple):
    header: Header
    parts: Sequence[Part]
    written_ns: int


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def encode(manifest: Manifest) -> bytes:
    header = manifest.header
    content = {
        "engine": header.engine,
        "step": header.step,
        "written_ns": manifest.written_ns,
        "tensors": [entry._asdict() for entry in header.entries],
        "replicas": list(header.replicas),
        "history": list(header.history),
        "parts": [part._asdict() for part in manifest.parts],
    }
    document = {"format": FORMAT, "version": VERSION, "sha256": _digest(content), "content": content}
    return json.dumps(document, indent=1).encode()


def decode(data: bytes) -> Manifest:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"its {NAME} is truncated or is not JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise CheckpointError(f"its {NAME} was not written by autodist_ray.")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(f"it has format version {version}, newer than {VERSION}. Upgrade autodist_ray.")
    if version != VERSION or document.get("sha256") != _digest(document.get("content")):
        raise CheckpointError(f"its {NAME} is damaged: the checksum does not match.")
    try:
        return _checked(document["content"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"its {NAME} is malformed: {error!r}.") from None


def _checked(content: Mapping[str, Any]) -> Manifest:
    entries = [Entry(t["key"], tuple(map(int, t["shape"])), t["dtype"], t["name"]) for t in content["tensors"]]
    parts = [Part(p["name"], int(p["size"]), p["sha256"], list(map(tuple, p["blocks"]))) for p in content["parts"]]
    reached: dict[str, int] = {}
    for part in parts:
        if not PART.fullmatch(part.name):
            raise ValueError(f"{part.name} is not the name of a part")
        for key, start, stop in part.blocks:
            if start != reached.get(key, 0):
                raise ValueError(f"the rows of {key} are out of order")
            reached[key] = stop
    for entry in entries:
        numpy_dtype(entry.dtype)
        if reached.get(entry.key) != (entry.shape[0] if entry.shape else 1):
            raise ValueError(f"rows of {entry.key} are missing")
    header = Header(content["engine"], int(content["step"]), entries, content["replicas"], content["history"])
    return Manifest(header, parts, int(content["written_ns"]))
