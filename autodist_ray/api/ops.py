"""Operations across replicas, for steps, layers and losses."""

from typing import TypeVar

from autodist_ray.common import checks
from autodist_ray.compat import hooks
from autodist_ray.errors import ConfigError

T = TypeVar("T")


@hooks.unconverted
def all_reduce(tensor: T, op: str = "mean") -> T:
    """The mean or the sum of a tensor over the replicas that have data in this step. Differentiable.

    It is for a step of your own. Anywhere else it returns its input: a compiled model's step has the whole batch.
    """
    if op not in ("mean", "sum"):
        raise ConfigError(f"op must be 'mean' or 'sum', not {checks.brief(op)}.")
    return hooks.offer("all_reduce", tensor, op)


@hooks.unconverted
def all_gather(tensor: T, axis: int = 0) -> T:
    """Every replica's tensor, joined along `axis` in rank order. Their lengths there may differ. Differentiable.

    As `all_reduce`, it returns its input anywhere but in a step of your own.
    """
    return hooks.offer("all_gather", tensor, checks.whole_number("axis", axis, -32, 32))
