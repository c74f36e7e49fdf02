"""Stands in for a step's result until it is read, where the script only prints it or turns it into a number."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf


class Later:
    """`fetch` waits for the step, and gives all that it returned."""

    def __init__(self, fetch: Callable[[], Sequence[tf.Tensor]], place: int) -> None:
        self._fetch, self._place = fetch, place

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._fetch()[self._place], dtype)

    def numpy(self) -> np.ndarray:
        return self.__tf_tensor__().numpy()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.__tf_tensor__())

    def __int__(self) -> int:
        return int(self.__tf_tensor__())

    def __format__(self, specification: str) -> str:
        return format(self.__tf_tensor__(), specification)

    def __str__(self) -> str:
        return str(self.__tf_tensor__())

    def __repr__(self) -> str:
        return repr(self.__tf_tensor__())
