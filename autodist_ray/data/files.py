"""Finds the files that a pipeline reads, and fingerprints their contents."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from typing import Callable, Iterable, Sequence

import tensorflow as tf

READERS = re.compile("ReadFile|(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset")
# These read what no name in the graph stands for, or make names.
_HIDDEN = re.compile("LoadDataset|SqlDataset|IO>|MatchingFiles|Restore|TableFromTextFile")
_MAKES_NAMES = re.compile("StringJoin|StringFormat|AsString|RegexReplace|Substr|ReduceJoin")
_HASHED_BYTES, _SAMPLED_BYTES = 256 << 20, 4096
# Opening more files than this would take a large part of an epoch.
_MOST_OPENED = 10_000


def base_names_its_files(nodes: Sequence[tf.compat.v1.NodeDef]) -> bool:
    """Whether all that the base of a pipeline reads is named by its constants."""
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    caches = [constants.get(node.input[1].partition(":")[0]) for node in nodes if node.op.startswith("CacheDataset")]
    if any(_HIDDEN.search(node.op) for node in nodes) or any(not each or any(each.string_val) for each in caches):
        return False
    readers = {node.op for node in nodes if READERS.match(node.op)}
    adds_text = lambda node: node.op in ("Add", "AddV2") and node.attr["T"].type == tf.string.as_datatype_enum
    return not readers or (len(readers) == 1 and not any(_MAKES_NAMES.search(n.op) or adds_text(n) for n in nodes))


def map_names_its_files(nodes: Sequence[tf.compat.v1.NodeDef], is_first: bool) -> bool:
    """Whether a map reads only files that its rows name, as they come from the base."""
    arguments = {node.name for node in nodes if node.op == "Placeholder"}
    is_named = lambda node: is_first and node.input[0] in arguments
    return not any(_HIDDEN.search(node.op) or (READERS.match(node.op) and not is_named(node)) for node in nodes)


def facts_of(texts: Iterable[bytes], tick: Callable[[], None]) -> list[object]:
    """Of those that name a file here. A URI names the same everywhere.

    Too much to hash is known by each file's size, time and first bytes, as copies of one file have them. Of very
    many files, only a sample is opened.
    """
    found = {}
    for text in sorted(set(texts)):
        tick()
        path = text[len(b"file://") :] if text.startswith(b"file://") else text
        try:
            found[path] = os.stat(path)
        except (OSError, ValueError):
            continue
    found = {path: status for path, status in found.items() if stat.S_ISREG(status.st_mode)}
    is_small = sum(status.st_size for status in found.values()) <= _HASHED_BYTES
    facts: list[object] = []
    stride = 1 if is_small else 1 + len(found) // _MOST_OPENED
    for number, (path, status) in enumerate(found.items()):
        tick()
        digest = b""
        if not number % stride:
            with open(path, "rb") as file:
                digest = hashlib.sha256(file.read(-1 if is_small else _SAMPLED_BYTES)).digest()
        facts.append((path, status.st_size, 0 if is_small else int(status.st_mtime), digest))
    return facts
