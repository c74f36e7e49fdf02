"""The errors that this package raises. All of them survive pickling."""

from __future__ import annotations

from autodist_ray.common import tracebacks

__all__ = [
    "AutodistRayError",
    "CheckpointError",
    "ConfigError",
    "PlacementError",
    "StrategyError",
    "TrainingError",
    "UnsupportedError",
]


_MAX_OTHERS_SHOWN = 4
GRACE_S = 0.3
"""How long after one rank's error those of others are waited for."""


class AutodistRayError(Exception):
    """The base of every error here. `host`, `rank` and `step` say where it happened, if on a runner."""

    host: str | None = None
    rank: int | None = None
    step: int | None = None
    """From 1, if a replica raised it while it read or ran a batch."""
    others: tuple[AutodistRayError, ...] = ()
    """The errors of the other ranks that failed at the same time."""


class ConfigError(AutodistRayError, ValueError):
    """An argument or a resource file is wrong."""


class StrategyError(AutodistRayError, ValueError):
    """A strategy is malformed, or does not fit the model or the hosts."""


class UnsupportedError(AutodistRayError, ValueError):
    """The model, step or optimizer cannot be trained correctly under this strategy or engine."""


class CheckpointError(AutodistRayError, ValueError):
    """A checkpoint cannot be written, or cannot be trusted."""


class PlacementError(AutodistRayError, RuntimeError):
    """The cluster cannot give the hosts or devices that were asked for."""


class UnseenGpuError(PlacementError):
    """Ray granted GPUs that TensorFlow cannot see."""


class TrainingError(AutodistRayError, RuntimeError):
    """A runner raised, died or froze."""

    origin: tuple[int, int] | None = None
    """The trace and the op that failed, if only the driver knows the user's frames for them."""
    is_loss = False
    """Whether a process, a node or a link is gone. If not, the user's code or data may be at fault."""


class MessageError(TrainingError):
    """A message between runners is malformed or too large."""


def lost(text: str) -> TrainingError:
    error = TrainingError(text)
    error.is_loss = True
    return error


def located(error: BaseException, host: str, rank: int | None, step: int | None = None) -> AutodistRayError:
    """Turn any error into one of ours that names where it happened, and can cross processes."""
    if isinstance(error, AutodistRayError) and error.host is not None:
        return error
    where = f"host {host}" if rank is None else f"host {host}, rank {rank}"
    where += "" if step is None else f", in step {step}"
    if isinstance(error, AutodistRayError):
        result = type(error)(f"On {where}: {error}")
        vars(result).update(vars(error))
    else:
        # That is how TensorFlow's collectives report a peer or a link that is gone.
        kind = lost if type(error).__name__ == "UnavailableError" else TrainingError
        result = kind(f"On {where}: {tracebacks.summary(error)}")
    result.host, result.rank, result.step = host, rank, step
    return result


def together(errors: list[AutodistRayError]) -> AutodistRayError:
    """The first error, which then names and holds the others. Those that blame no host come last."""
    first, *rest = sorted(errors, key=lambda error: error.host is None)
    if not rest:
        return first
    others = [each for error in rest for each in (error, *error.others)]
    lines = [f"Also: {str(error).splitlines()[0][:200]}" for error in others[:_MAX_OTHERS_SHOWN]]
    if len(others) > _MAX_OTHERS_SHOWN:
        lines.append(f"And {len(others) - _MAX_OTHERS_SHOWN} more, in this error's `others`.")
    result = type(first)("\n".join([str(first), *lines]))
    vars(result).update(vars(first), others=(*first.others, *others))
    return result
