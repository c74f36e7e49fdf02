"""What a strategy builder knows about the model."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Iterable, Iterator, Sequence

import numpy as np

from autodist_ray.common import checks
from autodist_ray.errors import ConfigError


@dataclass(frozen=True)
class VariableSpec:
    """A variable of the model. It is `sparse` if its gradient comes as rows, as an embedding's does."""

    name: str
    shape: Sequence[int]
    dtype: Any
    sparse: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ConfigError(f"A variable's name must be a string such as 'W:0', not {self.name!r}.")
        if not isinstance(self.shape, Iterable):
            raise ConfigError(f"The shape of {self.name} must be a list of sizes, not {self.shape!r}.")
        shape = tuple(checks.whole_number(f"Each dimension of {self.name}", n, 0) for n in self.shape)
        name = getattr(self.dtype, "name", self.dtype)
        try:
            name = "bfloat16" if name == "bfloat16" else np.dtype(name).name
        except TypeError:
            raise ConfigError(f"{self.name} has the unknown dtype {self.dtype!r}.") from None
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", name)

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class GraphItem:
    """The model's trainable variables, in order. `frozen` are its other floats, which a strategy may shard."""

    def __init__(self, variables: Iterable[VariableSpec], frozen: Iterable[VariableSpec] = ()) -> None:
        self.variables, self.frozen = tuple(variables), tuple(frozen)
        for variable in (*self.variables, *self.frozen):
            if not isinstance(variable, VariableSpec):
                raise ConfigError(f"A GraphItem holds VariableSpecs, not {checks.brief(variable)}.")
        repeated = [name for name, n in Counter(v.name for v in (*self.variables, *self.frozen)).items() if n > 1]
        if repeated:
            raise ConfigError(f"Variable names must be unique, but these repeat: {', '.join(repeated)}.")

    def __iter__(self) -> Iterator[VariableSpec]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def __repr__(self) -> str:
        return f"GraphItem({list(self.variables)!r})"
