"""What the driver hands to every runner, and how the user's creators are called."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

from autodist_ray.errors import ConfigError
from autodist_ray.parcel import Parcel
from autodist_ray.settings import Settings

Code = Mapping[str, Any]
"""The trainer's steps, creators and config, by the names of its arguments."""
Creator = Callable[..., object]


@dataclass(frozen=True)
class Job:
    engine: str
    """'builtin' or 'autodist'."""
    parcel: Parcel
    secret: bytes = field(repr=False)
    timeout_s: float
    seed: int | None = None
    settings: Settings = field(default_factory=Settings)
    entry: str = "engine"
    """The engine's module that the runner loads."""
    batch_statistics: str = "global"
    names_nccl: bool = False
    """Whether the user asked for it by name."""


@dataclass(frozen=True)
class Context:
    """What a creator with a parameter `context` gets."""

    rank: int
    num_replicas: int
    datasets: Mapping[str, Any] = field(default_factory=dict)
    """This replica's shard of each Ray dataset, as a `ray.data.DataIterator`."""


def creator_parameters(name: str, creator: Callable[..., object]) -> list[inspect.Parameter]:
    """The parameters that we fill: `context`, and one for the config."""
    try:
        parameters = list(inspect.signature(creator).parameters.values())
    except (TypeError, ValueError):
        return []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    filled = [p for p in named if p.name in ("context", "config") or p.default is p.empty]
    for_config = [p.name for p in filled if p.name != "context"]
    if len(for_config) > 1:
        raise ConfigError(
            f"{name} needs the arguments {', '.join(for_config)}, but gets only `config` and `context`. "
            "Give the others defaults, or put them in config."
        )
    return filled


def takes_context(creator: Callable[..., object]) -> bool:
    return any(parameter.name == "context" for parameter in creator_parameters("A creator", creator))


def shards_itself(code: Code) -> bool:
    return code["data_creator"] is None or takes_context(code["data_creator"])


def call_creator(creator: Callable[..., object], config: object, context: Context) -> Any:
    positional, keywords = [], {}
    for parameter in creator_parameters("A creator", creator):
        value = context if parameter.name == "context" else config
        if value is None:
            if parameter.default is not parameter.empty:
                continue
            value = {}
        if parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(value)
        else:
            keywords[parameter.name] = value
    return creator(*positional, **keywords)


def as_arguments(created: object) -> tuple[Any, ...]:
    """A creator's result as arguments of the step."""
    return tuple(created) if isinstance(created, tuple) else (created,)
