"""The file that lists a checkpoint's contents. docs/recovery.md describes the format."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple, Sequence

from autodist_ray.checkpoint.state import Entry, Span
from autodist_ray.common import checks
from autodist_ray.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "autodist_ray.checkpoint"
VERSION = 1
MAX_BYTES = 256 << 20
PART = re.compile(r"part-[0-9a-f]{8}-[0-9]{5,}\.safetensors")


# A part's tensors come with a header of their names and shapes.
_PART_HEADER_BYTES, _BLOCK_HEADER_BYTES = 1 << 16, 1 << 11


class Asset(NamedTuple):
    """State that steers the model and is not a variable, such as a vocabulary. Matched by its place in the list."""

    name: str
    """For people."""
    kind: str
    value: Any
    """As JSON values."""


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
    assets: Sequence[Asset] = ()
    epoch_steps: int = 0
    """Those of an epoch that is under way, if `fit` wrote it then."""
    tables: Sequence[str] = ()
    """The keys of the tensors of `ShardedEmbedding`s, and of their optimizer state."""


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
    if header.assets:
        content["assets"] = [asset._asdict() for asset in header.assets]
    if header.epoch_steps:
        content["epoch_steps"] = header.epoch_steps
    if header.tables:
        content["tables"] = list(header.tables)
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


def _count(value: object, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value < 2**63:
        raise ValueError(f"{what} is {checks.brief(value)}, not a whole number of at least 0")
    return value


def _checked(content: Mapping[str, Any]) -> Manifest:
    entries = [
        Entry(t["key"], tuple(_count(n, "a dimension") for n in t["shape"]), t["dtype"], t["name"])
        for t in content["tensors"]
    ]
    parts = [
        Part(p["name"], _count(p["size"], "a size"), p["sha256"], list(map(tuple, p["blocks"])))
        for p in content["parts"]
    ]
    _check_parts(parts, {entry.key: entry for entry in entries})
    for replica in content["replicas"]:
        _check_replica(replica)
    if not isinstance(content["history"], list) or not all(isinstance(row, dict) for row in content["history"]):
        raise ValueError("the history is not a list of epochs")
    assets = [Asset(**asset) for asset in content.get("assets", ())]
    step = _count(content["step"], "the step")
    epoch_steps = _count(content.get("epoch_steps", 0), "the step in the epoch")
    tables = list(map(str, content.get("tables", ())))
    header = Header(
        content["engine"], step, entries, content["replicas"], content["history"], assets, epoch_steps, tables
    )
    return Manifest(header, parts, _count(content["written_ns"], "the time"))


def _check_parts(parts: Sequence[Part], entries: Mapping[str, Entry]) -> None:
    reached: dict[str, int] = {}
    for part in parts:
        if not PART.fullmatch(part.name):
            raise ValueError(f"{part.name} is not the name of a part")
        room = _PART_HEADER_BYTES
        for key, start, stop in part.blocks:
            if _count(start, "a row") != reached.get(key, 0) or _count(stop, "a row") < start:
                raise ValueError(f"the rows of {key} are out of order")
            reached[key] = stop
            room += _BLOCK_HEADER_BYTES + Span(entries[key], start, stop).nbytes
        if part.size > room:
            raise ValueError(f"{part.name} is larger than its tensors")
    for entry in entries.values():
        if reached.get(entry.key) != (entry.shape[0] if entry.shape else 1):
            raise ValueError(f"rows of {entry.key} are missing")


def _check_replica(replica: Mapping[str, Any]) -> None:
    _count(replica["data_seed"], "the data's seed")
    position = replica["position"]
    # The AutoDist engine keeps one number.
    for number in (
        [position] if isinstance(position, int) else [n for passes, index in position for n in (passes, index)]
    ):
        _count(number, "a position in the data")
    if not isinstance(replica["has_trained"], bool) or not all(
        isinstance(x, (int, float)) for x in replica.get("sums", ())
    ):
        raise ValueError("a replica's running metrics are not numbers")
