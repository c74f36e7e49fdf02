"""Runs a keras-hub task's attached preprocessor on its data, as the task's own `fit` and `predict` do."""

import sys
from typing import Any, Iterable, Iterator, Mapping

import keras
import tensorflow as tf

from autodist_ray.compiler.ir import Nest
from autodist_ray.data.batch import as_tensors, is_one_shot, is_stream
from autodist_ray.data.iterators import iterate
from autodist_ray.protocol.job import Data


def with_preprocessor(model: keras.Model, created: Data) -> Nest:
    """`created` is a source of batches, or one batch."""
    if not _has_preprocessor(model):
        return created
    if isinstance(created, tf.data.Dataset):
        mapped = lambda *batch: preprocess(model, batch)
        return created.map(mapped, tf.data.AUTOTUNE) if not _is_ready(model, created.element_spec) else created
    if not is_stream(created):
        return preprocess(model, created)
    return iter(_Mapped(model, created)) if is_one_shot(created) else _Mapped(model, created)


def preprocess(model: keras.Model, batch: Nest) -> Any:
    """`batch` is `x`, or a tuple as Keras takes it."""
    if not _has_preprocessor(model) or _is_ready(model, batch):
        return batch
    return model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(batch))


def _has_preprocessor(model: keras.Model) -> bool:
    hub = sys.modules.get("keras_hub")
    return hub is not None and isinstance(model, hub.models.Task) and model.preprocessor is not None


def _is_ready(model: keras.Model, batch: Nest) -> bool:
    """Whether it has the model's own inputs already."""
    x = batch[0] if isinstance(batch, tuple) else batch
    return isinstance(x, Mapping) and isinstance(model.input, Mapping) and set(model.input) <= set(x)


class _Mapped:
    def __init__(self, model: keras.Model, source: Iterable[Nest]) -> None:
        self._model, self._source = model, source

    def __iter__(self) -> Iterator[Nest]:
        return (preprocess(self._model, as_tensors(batch)) for batch in iterate(self._source))
