"""The private parts of Keras's `fit`, `evaluate` and `predict`, whose loops `distribute()` leaves in charge."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence, Tuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

from autodist_ray.compat.registry import private

ArrayDataAdapter = private("keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter")
array_slicing = private("keras.src.trainers.data_adapters.array_slicing")
adapter_for = private("keras.src.trainers.data_adapters:get_data_adapter")
weights_of_classes = private("keras.src.trainers.data_adapters.data_adapter_utils:class_weight_to_sample_weights")
DataAdapter: Any = private("keras.src.trainers.data_adapters.data_adapter:DataAdapter")
_EpochIterator: Any = private("keras.src.trainers.epoch_iterator:EpochIterator")
_concatenated = private("keras.src.backend.tensorflow.trainer:potentially_ragged_concat")
Execution = Tuple[int, int, Iterator[Any]]
"""Its first and last step, and where to take its batches."""
T = TypeVar("T")
_TELLS_ENDS = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 11)


class Unsized(DataAdapter):
    """For data that Keras does not know."""

    num_batches = None


class Epochs(_EpochIterator):
    """Keras's own count of steps and passes, over batches that `open_pass` makes."""

    def __init__(
        self, adapter: DataAdapter, open_pass: Callable[[], Iterator[Any]], steps: int | None, per_execution: int
    ) -> None:
        super().__init__(adapter, steps_per_epoch=steps, steps_per_execution=per_execution)
        self._get_iterator = open_pass

    def executions(self) -> Iterator[Execution]:
        """Those of one epoch."""
        for begin, *_, batches in self._enumerate_iterator():
            yield begin, begin + self.steps_per_execution - 1, batches

    def for_loop(self, begin: int, end: int, given: T) -> tuple[int | T, ...]:
        """As Keras's loops unpack it. Before 3.11, they tell callbacks only the step at which an execution begins."""
        return (begin, end, given) if _TELLS_ENDS else (max(end + 1 - self.steps_per_execution, 0), given)


def take_one_batch(epochs: Epochs) -> None:
    """It opens a pass, which moves the seeds of a shuffle. `epochs` may be Keras's own."""
    for *_, batches in epochs._enumerate_iterator():
        next(batches, None)
        break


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
    return keras.tree.map_structure(lambda *parts: _concatenated(parts), *outputs)


def has_own_strategy(model: keras.Model) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def is_of_a_strategy(variable: tf.Variable) -> bool:
    return variable._distribute_strategy is not None


def take_initial_epoch(model: Any) -> int:
    """Where `BackupAndRestore` wants a fit to go on."""
    return vars(model).pop("_initial_epoch", None) or 0


def profiles(callback: keras.callbacks.TensorBoard) -> bool:
    return callback._should_trace
