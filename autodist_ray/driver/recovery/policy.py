"""The retry policy: whether to try again after a failure, and on which hosts. Pure."""

from __future__ import annotations

import enum

from autodist_ray.cluster.config import FailureConfig, ScalingConfig
from autodist_ray.cluster.hosts import Request
from autodist_ray.errors import AutodistRayError, CheckpointError, TrainingError

_TRIES_FOR_LOSSES = 3


class Decision(enum.Enum):
    PASS_ON = enum.auto()
    """Raise it; the run is sound."""
    RETRY = enum.auto()
    """Replace the runners, and go back to the snapshot."""
    KEEP = enum.auto()
    """Keep the state of the last whole step if that can be done, free the hosts, and raise it."""
    END = enum.auto()
    """Free everything, and raise it."""


class Hosts(enum.Enum):
    SAME = enum.auto()
    """Wait for hosts like the last ones, and keep the strategy."""
    SAME_OR_FEWER = enum.auto()
    """The same if they are there at once; else shrink to what there is, with a new strategy."""
    SAME_THEN_FEWER = enum.auto()
    """As `SAME_OR_FEWER`, after a short wait for the same."""
    ANY = enum.auto()
    """Take what the request allows, with a new strategy."""


def tries(failure: FailureConfig, is_loss: bool) -> int:
    """How many failures a run may have behind it, and still try again after this one."""
    return _TRIES_FOR_LOSSES * is_loss if failure.max_failures is None else failure.max_failures


def failures_counted(failure: FailureConfig, failures: int, before_progress: int) -> int:
    """A long run on spot instances loses many hosts, so by default only the losses in a row count."""
    return failures - before_progress if failure.max_failures is None else failures


def decide(error: BaseException, failures: int, max_failures: int, is_at_hand: bool = False) -> Decision:
    """`failures` counts the earlier ones. Only a runner's failure may pass with another try.

    The state `is_at_hand` on the driver, or on runners that are all there.
    """
    if isinstance(error, CheckpointError):
        return Decision.PASS_ON
    if isinstance(error, TrainingError) and failures < max_failures:
        return Decision.RETRY
    if is_at_hand or isinstance(error, KeyboardInterrupt) or failed_step(error) is not None:
        return Decision.KEEP
    return Decision.END


def failed_step(error: BaseException) -> int | None:
    """The earliest in which a replica raised. None if a runner was lost, or no step was running."""
    if not isinstance(error, AutodistRayError) or error.step is None:
        return None
    return min(each.step for each in (error, *error.others) if each.step is not None)


def is_loss(error: BaseException) -> bool:
    return isinstance(error, TrainingError) and any(getattr(each, "is_loss", False) for each in (error, *error.others))


def hosts_after_failure(request: Request, has_builder: bool, has_one_batch: bool, is_sharded: bool) -> Hosts:
    """With `has_one_batch`, fewer hosts give the same answer. Otherwise each replica adds a batch of its own.

    Data that `is_sharded` by its creator may have no other way to be divided.
    """
    if not isinstance(request, ScalingConfig) or not has_builder:
        return Hosts.SAME
    if request.min_hosts is not None:
        return Hosts.SAME_OR_FEWER
    if request.num_hosts is not None or isinstance(request.replicas_per_host, tuple) or is_sharded:
        return Hosts.SAME
    return Hosts.SAME_OR_FEWER if has_one_batch else Hosts.SAME_THEN_FEWER


def why_ended(error: BaseException) -> str:
    """Completes "This trainer ..."."""
    if isinstance(error, TrainingError):
        return f"was shut down by an earlier failure ({str(error).splitlines()[0]})"
    return f"was shut down by an earlier {type(error).__name__}"
