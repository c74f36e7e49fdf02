"""What to do about a failure, and on which hosts to go on. Pure: the supervisor acts on the answers."""

from __future__ import annotations

import enum

from autodist_ray.errors import AutodistRayError, CheckpointError, PlacementError, TrainingError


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
    ANY = enum.auto()
    """Take what the request allows, with a new strategy."""


def decide(error: BaseException, failures: int, max_failures: int, is_parked: bool = False) -> Decision:
    """`failures` counts the earlier ones. Only a runner's failure may pass with another try."""
    if isinstance(error, CheckpointError):
        return Decision.PASS_ON
    if isinstance(error, TrainingError) and failures < max_failures:
        return Decision.RETRY
    if isinstance(error, KeyboardInterrupt) or failed_step(error) is not None:
        return Decision.KEEP
    # A state that is on the driver is not lost with a start that fails.
    return Decision.KEEP if is_parked and isinstance(error, (PlacementError, TrainingError)) else Decision.END


def failed_step(error: BaseException) -> int | None:
    """The earliest in which a replica raised. None if a runner was lost, or no step was running."""
    if not isinstance(error, AutodistRayError) or error.step is None:
        return None
    return min(each.step for each in (error, *error.others) if each.step is not None)


def hosts_after_failure(is_elastic: bool) -> Hosts:
    return Hosts.SAME_OR_FEWER if is_elastic else Hosts.SAME


def why_ended(error: BaseException) -> str:
    """Completes "This trainer ..."."""
    if isinstance(error, TrainingError):
        return f"was shut down by an earlier failure ({str(error).splitlines()[0]})"
    return f"was shut down by an earlier {type(error).__name__}"
