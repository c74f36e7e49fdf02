"""Reads AutoDist's resource YAML, forgiving in form and strict in meaning."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any, Mapping

import yaml

from autodist_ray.common import checks
from autodist_ray.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 200_000
_NODE_KEYS = ("address", "chief", "cpus", "gpus", "owner_only", "ssh_config", "network_bandwidth")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class NodeSpec:
    address: str
    chief: bool = False
    cpus: tuple[int, ...] = (0,)
    gpus: tuple[int, ...] = ()
    owner_only: bool = False


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, which plain YAML drops silently, and leaves every scalar as text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1}: the key {key.value!r} is repeated.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_nodes(path: str | os.PathLike[str]) -> list[NodeSpec]:
    data = checks.read_file(path, MAX_BYTES, ConfigError)
    try:
        return parse_nodes(load_yaml(data))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def load_yaml(data: bytes) -> Any:
    text = checks.decode_text(data)
    if text is None:
        raise ConfigError("not text. Save it as UTF-8.")
    text = re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE) if "\t" in text and len(text) < 1 << 16 else text
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except ConfigError:
        raise
    except Exception as error:  # Explicit tags such as !!int raise whatever their constructor does.
        raise ConfigError(f"not valid YAML: {error}") from None


def _check_limits(text: str) -> None:
    """Count values as aliases would expand them, without building anything."""
    open_collections: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchored[anchor] = count - before
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise ConfigError(f"nested deeper than the limit of {MAX_DEPTH} levels.")
        if count > MAX_VALUES:
            raise ConfigError(f"holds more than the limit of {MAX_VALUES} values.")


def parse_nodes(document: Any) -> list[NodeSpec]:
    entries = _fields("the top level", document, ("nodes", "ssh")).get("nodes")
    if not isinstance(entries, (list, tuple)) or not entries:
        raise ConfigError("'nodes' must list at least one host, such as '- address: 10.0.0.1'.")
    nodes = [_node(f"nodes[{i}]", entry, alone=len(entries) == 1) for i, entry in enumerate(entries)]
    seen = set()
    for i, node in enumerate(nodes):
        if node.address in seen:
            raise ConfigError(f"nodes[{i}].address: {node.address} is listed twice.")
        seen.add(node.address)
    chiefs = sum(node.chief for node in nodes)
    if chiefs != 1:
        raise ConfigError(f"exactly one node must have 'chief: true', but {chiefs} do.")
    if all(node.owner_only for node in nodes):
        raise ConfigError("every node has 'owner_only: true', which leaves no replica to train.")
    return nodes


def _node(where: str, entry: Any, alone: bool) -> NodeSpec:
    fields = _fields(where, entry, _NODE_KEYS)
    address = fields.get("address")
    if not isinstance(address, str) or not re.fullmatch(r"[\w.:#%-]{1,255}", address.strip()):
        raise ConfigError(f"{where}.address must be an IP address or a host name, not {checks.brief(address)}.")
    gpus = _indices(f"{where}.gpus", fields.get("gpus"))
    cpus = () if gpus else _indices(f"{where}.cpus", fields.get("cpus"))
    return NodeSpec(
        address=address.strip().lower(),
        chief=_flag(f"{where}.chief", fields.get("chief")) or alone,
        cpus=(0, *(index for index in cpus if index)),
        gpus=gpus,
        owner_only=_flag(f"{where}.owner_only", fields.get("owner_only")),
    )


def _fields(where: str, value: Any, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where} must hold keys such as '{known[0]}:', not {checks.brief(value)}.")
    fields = {str(key).strip().lower(): item for key, item in value.items()}
    if len(fields) < len(value):
        raise ConfigError(f"{where}: a key is repeated in another letter case.")
    checks.known_keys(where, fields, known)
    return fields


def _flag(where: str, value: Any) -> bool:
    if value is None:
        return False
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise ConfigError(f"{where} must be true or false, not {checks.brief(value)}.")
    return _FLAGS[word]


def _indices(where: str, value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    if not isinstance(value, (list, tuple, range)):
        raise ConfigError(f"{where} must list device indices, such as [0, 1], not {checks.brief(value)}.")
    for item in value:
        if not re.fullmatch(r"[0-9]{1,4}", str(item).strip()):
            raise ConfigError(f"{where}: {checks.brief(item)} is not a device index from 0 to 9999.")
    indices = tuple(int(item) for item in value)
    if len(set(indices)) < len(indices):
        raise ConfigError(f"{where} lists a device twice.")
    return indices
