"""The private parts of Keras's `fit`, `evaluate` and `predict`, whose loops `distribute()` leaves in charge."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import types
from typing import Any, Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils import traceback_utils

TRAINER = next(kind for kind in keras.Model.__mro__[1:] if "fit" in vars(kind))
"""The class that has the three loops."""
LOOPS = sys.modules[TRAINER.__module__]
EPOCH_ITERATOR = "TFEpochIterator"
"""The name in `LOOPS` by which they make their data."""
adapter_for = data_adapters.get_data_adapter
weights_of_classes = data_adapter_utils.class_weight_to_sample_weights
_TELLS_ENDS = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 11)


class Unsized(DataAdapter):
    """For data that Keras does not know."""

    num_batches = None


class Epochs(EpochIterator):
    """Keras's own count of steps and passes, over batches that `open_pass` makes."""

    def __init__(
        self, adapter: DataAdapter, open_pass: Callable[[], Iterator[Any]], steps: int | None, per_execution: int
    ) -> None:
        super().__init__(adapter, steps_per_epoch=steps, steps_per_execution=per_execution)
        self._get_iterator = open_pass

    def executions(self) -> Iterator[tuple[int, int, Iterator[Any]]]:
        """For one epoch: the first and last step of each, and where to take its batches."""
        for begin, *_, batches in self._enumerate_iterator():
            yield begin, begin + self.steps_per_execution - 1, batches

    def for_loop(self, begin: int, end: int, given: object) -> tuple[object, ...]:
        """As Keras's loops unpack it. Before 3.11, they tell callbacks only the step at which an execution begins."""
        return (begin, end, given) if _TELLS_ENDS else (max(end + 1 - self.steps_per_execution, 0), given)


@contextlib.contextmanager
def loop_replaced(name: str, make: Callable[[Callable[..., object]], Callable[..., object]]) -> Iterator[None]:
    """Put what `make` makes of one of the three loops in its place, for those too who took the method earlier.

    MLflow's autologging does that. Keras wraps each loop to filter tracebacks, so the swap is inside that wrapper.
    """
    cell = _cell_of(name)
    original = cell.cell_contents
    cell.cell_contents = make(original)
    try:
        yield
    finally:
        cell.cell_contents = original


@functools.lru_cache(maxsize=None)
def _cell_of(name: str) -> types.CellType:
    """Where Keras's wrapper holds the loop. The class may by now have anybody's wrapper under that name."""

    def is_keras_own(each: object) -> bool:
        is_filter = inspect.isfunction(each) and each.__globals__ is vars(traceback_utils)
        return is_filter and getattr(each, "__qualname__", "") == f"{TRAINER.__name__}.{name}"

    method = vars(TRAINER)[name]
    wrapper = method if is_keras_own(method) else next(filter(is_keras_own, gc.get_referrers(vars(traceback_utils))))
    (cell,) = wrapper.__closure__
    return cell


def take_arrays(adapter: DataAdapter) -> object | None:
    """If it has only dense numbers, return them as Keras would feed them, and have it give row numbers instead."""
    if not isinstance(adapter, ArrayDataAdapter):
        return None
    arrays = keras.tree.lists_to_tuples(array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"))
    leaves = [leaf for leaf in tf.nest.flatten(arrays) if leaf is not None]
    is_dense = all(isinstance(leaf, (np.ndarray, tf.Tensor)) for leaf in leaves) and not _has_sparse(adapter._inputs)
    if not is_dense or any(np.asarray(leaf).dtype.kind not in "fiubc" for leaf in leaves):
        return None
    adapter._inputs = np.arange(adapter._num_samples)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else np.ascontiguousarray(leaf), arrays)


def _has_sparse(inputs: object) -> bool:
    return any(isinstance(leaf, tf.SparseTensor) or hasattr(leaf, "tocsr") for leaf in tf.nest.flatten(inputs))


def join_outputs(outputs: Sequence[object]) -> object:
    return keras.tree.map_structure(lambda *parts: LOOPS.potentially_ragged_concat(parts), *outputs)


def has_own_strategy(model: keras.Model) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def take_initial_epoch(model: Any) -> int:
    """Where `BackupAndRestore` wants a fit to go on."""
    return vars(model).pop("_initial_epoch", None) or 0


def profiles(callback: keras.callbacks.TensorBoard) -> bool:
    return callback._should_trace
