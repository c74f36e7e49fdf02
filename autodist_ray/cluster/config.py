"""How many hosts and devices a run takes, and what it does when one fails."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Literal, Mapping, Sequence, TypeVar, Union

from autodist_ray.common import checks
from autodist_ray.errors import ConfigError
from autodist_ray.strategy.resource_spec import ResourceSpec

T = TypeVar("T")


@dataclass(frozen=True)
class ScalingConfig:
    """The hosts and devices to train on.

    Attributes:
        num_hosts: Default: every host with free CPUs, or with free GPUs if they are used. Of those,
            `distribute()` keeps as many as make a model faster.
        replicas_per_host: One number, or one for each host. A host with 0 only owns variables.
            Default: one for each GPU, else one.
        use_gpu: Default: whether the cluster has enough GPUs, and TensorFlow sees them.
        cpus_per_replica: CPUs reserved, and compute threads started, for each replica. Default: one is reserved,
            and the replicas' threads share the node's free CPUs.
        min_hosts: Lets the run start or go on with fewer hosts than it asked for.
    """

    num_hosts: int | None = None
    replicas_per_host: int | Sequence[int] | None = None
    use_gpu: bool | None = None
    cpus_per_replica: float | None = None
    min_hosts: int | None = None

    def __post_init__(self) -> None:
        for name in ("num_hosts", "min_hosts"):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), 1, 10_000)
        if self.use_gpu is not None:
            checks.flag("use_gpu", self.use_gpu)
        if self.cpus_per_replica is not None:
            checks.positive_number("cpus_per_replica", self.cpus_per_replica)
        counts = self.replicas_per_host
        if isinstance(counts, (list, tuple)):
            counts = tuple(checks.whole_number("Each of replicas_per_host", n, 0, 1024) for n in counts)
            object.__setattr__(self, "replicas_per_host", counts)
            if not any(counts):
                raise ConfigError(f"replicas_per_host={list(counts)} leaves no replica to train.")
            if self.num_hosts not in (None, len(counts)):
                raise ConfigError(f"replicas_per_host lists {len(counts)} hosts, but num_hosts is {self.num_hosts}.")
        elif counts is not None:
            checks.whole_number("replicas_per_host", counts, 1, 1024)
        wanted = len(counts) if isinstance(counts, tuple) else self.num_hosts
        if self.min_hosts and wanted and self.min_hosts > wanted:
            raise ConfigError(f"min_hosts={self.min_hosts} is more than the {wanted} hosts asked for.")


@dataclass(frozen=True)
class FailureConfig:
    """What a run does when a runner raises, dies or freezes.

    Attributes:
        max_failures: How many times in all to start again from the last snapshot. Default: 3 times in a row, with no
            new step between them, for lost processes, nodes and links, and never for an exception in the user's code.
        snapshot_every: Steps between snapshots. Default: by the clock. None are taken when `max_failures` is 0.
        timeout_s: The longest wait for a step to end, or for hosts to appear.
    """

    max_failures: int | None = None
    snapshot_every: int | None = None
    timeout_s: float = 300

    def __post_init__(self) -> None:
        for name, least in (("max_failures", 0), ("snapshot_every", 1)):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), least)
        checks.positive_number("timeout_s", self.timeout_s)


Scaling = Union[ScalingConfig, ResourceSpec, Mapping[str, Any], str, "os.PathLike[str]", None]
"""A `ScalingConfig` or a dict of its fields; or the hosts themselves, as a `ResourceSpec`, its dict, or its file."""
Failure = Union[FailureConfig, Mapping[str, float], None]
Statistics = Literal["global", "local"]


def as_scaling(value: Scaling) -> ScalingConfig | ResourceSpec:
    """Read any of the forms that `scaling_config` takes."""
    if isinstance(value, ResourceSpec):
        return value
    if isinstance(value, (str, os.PathLike)):
        return ResourceSpec(value)
    if isinstance(value, Mapping) and "nodes" in value:
        return ResourceSpec.from_dict(value)
    return as_config("scaling_config", value, ScalingConfig)


def as_config(name: str, value: Scaling | Failure, kind: type[T]) -> T:
    if value is None:
        return kind()
    if isinstance(value, kind):
        return value
    if isinstance(value, Mapping):
        checks.known_keys(name, value, [field.name for field in dataclasses.fields(kind)])  # type: ignore[arg-type]
        return kind(**value)
    given = f"{type(value).__module__}.{type(value).__name__}"
    raise ConfigError(f"{name} must be an autodist_ray.{kind.__name__} or a dict of its fields, not a {given}.")
