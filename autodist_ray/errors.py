"""The errors that this package raises. All of them survive pickling."""

from __future__ import annotations

__all__ = [
    "AutodistRayError",
    "CheckpointError",
    "ConfigError",
    "PlacementError",
    "StrategyError",
    "TrainingError",
    "UnsupportedError",
]


GRACE_S = 0.3
"""How long after one rank's error those of others are waited for."""


class AutodistRayError(Exception):
    """The base of every error here. `host` and `rank` say where it happened, if on a runner."""

    host: str | None = None
    rank: int | None = None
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


class TrainingError(AutodistRayError, RuntimeError):
    """A runner raised, died or froze."""


class MessageError(TrainingError):
    """A message between runners is malformed or too large."""


def located(error: BaseException, host: str, rank: int | None) -> AutodistRayError:
    """Turn any error into one of ours that names its host and rank, and can cross processes."""
    import traceback

    if isinstance(error, AutodistRayError) and error.host is not None:
        return error
    where = f"host {host}" if rank is None else f"host {host}, rank {rank}"
    if isinstance(error, AutodistRayError):
        result = type(error)(f"On {where}: {error}")
        vars(result).update(vars(error))
    else:
        trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        result = TrainingError(f"On {where}: {type(error).__name__}: {error}\n\n{trace}")
    result.host, result.rank = host, rank
    return result


def together(errors: list[AutodistRayError]) -> AutodistRayError:
    """The first error, which then names and holds the others."""
    first, *rest = errors
    if not rest:
        return first
    others = [each for error in rest for each in (error, *error.others)]
    lines = [f"Also: {str(error).splitlines()[0]}" for error in others]
    result = type(first)("\n".join([str(first), *lines]))
    vars(result).update(vars(first), others=(*first.others, *others))
    return result
