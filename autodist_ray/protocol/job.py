"""The job that every runner gets, and how the user's creators are called."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, Optional, Protocol, Union

import numpy as np

from autodist_ray.errors import ConfigError
from autodist_ray.shipping.parcel import Parcel
from autodist_ray.shipping.settings import Settings

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

Code = Mapping[str, Any]
"""The trainer's steps, creators and config, by the names of its arguments."""
Models = Union["keras.Model", "tf.Module", "tuple[keras.Model | tf.Module | keras.Optimizer, ...]"]
"""What a `model_creator` returns. Any other object that holds variables will do too."""
Data = Union["tf.data.Dataset", "keras.utils.PyDataset", Iterable[np.ndarray], "tuple[Data, ...]"]
ModelCreator = Union[Callable[..., Models], Models]
DataCreator = Callable[..., Data]
StepFunction = Callable[..., Union["tf.Tensor", Mapping[str, "tf.Tensor"], "tuple[tf.Tensor, ...]", None]]
Config = Optional[Mapping[str, Any]]
Creator = Callable[..., Union[Models, Data]]


@dataclass(frozen=True)
class Job:
    engine: str
    """'builtin' or 'autodist'."""
    parcel: Parcel
    secret: bytes = field(repr=False)
    timeout_s: float
    seed: int | None = None
    settings: Settings = field(default_factory=Settings)
    is_program: bool = False
    """Whether it is a whole AutoDist program, and not a trainer's code."""
    batch_statistics: str = "global"
    names_nccl: bool = False
    """Whether the user asked for it by name."""
    is_shipped: bool = False
    """Whether the driver sends a model's variables, its traced steps and its batches, in place of creators."""


class DatasetShard(Protocol):
    """One replica's blocks of a Ray dataset, as a `ray.data.DataIterator` that follows the replica's passes."""

    rows_used: int
    has_stand_ins: bool
    iter_batches: Callable[..., Iterable[Mapping[str, np.ndarray]]]

    def begin_pass(self, passes: int) -> None: ...


@dataclass(frozen=True)
class Context:
    """What a creator with a parameter `context` gets."""

    rank: int
    num_replicas: int
    datasets: Mapping[str, DatasetShard] = field(default_factory=dict)
    """This replica's shard of each Ray dataset, as a `ray.data.DataIterator`."""


def creator_parameters(name: str, creator: Creator) -> list[inspect.Parameter]:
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


def takes_context(creator: Creator) -> bool:
    return any(parameter.name == "context" for parameter in creator_parameters("A creator", creator))


def shards_itself(code: Code) -> bool:
    return code["data_creator"] is None or takes_context(code["data_creator"])


def call_creator(creator: Creator, config: Config, context: Context) -> Any:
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


def as_arguments(created: Models | Data) -> tuple[Any, ...]:
    """A creator's result as arguments of the step."""
    return tuple(created) if isinstance(created, tuple) else (created,)
