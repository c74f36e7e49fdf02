"""Predicts with the weights of a checkpoint."""

from __future__ import annotations

import threading
from typing import Any, Mapping, Sequence

import numpy as np

from autodist_ray.checkpoint import files
from autodist_ray.checkpoint.storage import Place
from autodist_ray.common import checks
from autodist_ray.driver import arguments
from autodist_ray.errors import ConfigError
from autodist_ray.protocol.job import Config, Context, ModelCreator, as_arguments, call_creator
from autodist_ray.protocol.messages import Returned as Arrays
from autodist_ray.shipping.settings import Settings

_BUILD_LOCK = threading.Lock()


class Predictor:
    """A trained model for `Dataset.map_batches`, Ray Serve, or local calls.

    The checkpoint is read here, so the predictor can be sent to hosts that cannot see it. A large `ShardedEmbedding` is
    the exception: each process maps its rows from the checkpoint.

    Args:
        checkpoint: A path, a storage URI or a Ray `Checkpoint`.
        model_creator: As given to the trainer: a creator or a model. Of a tuple, the first item predicts.
        config: For `model_creator`.
        input_columns: For dict batches: the column that the model takes, a list of them, or a dict of them by input.
            Default: those that the model's inputs are named after; else the only column; else the whole dict.
        output_column: For dict batches: where the predictions go.
    """

    def __init__(
        self,
        checkpoint: Place,
        model_creator: ModelCreator,
        config: Config = None,
        input_columns: str | Sequence[str] | Mapping[str, str] | None = None,
        output_column: str = "predictions",
    ) -> None:
        creator = arguments.as_creator(arguments.BUILTIN, model_creator)
        checks.function("model_creator", creator)
        reader = files.Reader(checkpoint)
        if reader.header.engine != "builtin":
            raise reader.refusal("a Predictor needs a checkpoint of the built-in engine.")
        self._weights = reader.tensors({entry.key for entry in reader.header.entries if entry.key.startswith("model/")})
        self._mapped = {key for key, values in self._weights.items() if isinstance(values, np.memmap)}
        self._reader = reader if self._mapped else None
        self._assets, self._settings = reader.header.assets, Settings.of_this_process()
        self._model_creator, self._config = creator, config
        self._input_columns, self._output_column = input_columns, output_column
        self._models: tuple[Any, ...] = ()
        self._forward: Any = None

    def predict(self, inputs: Arrays) -> Arrays:
        """The model's output, as NumPy, for a batch of its inputs."""
        import tensorflow as tf

        from autodist_ray.data.batch import as_tensors
        from autodist_ray.data.preprocessing import preprocess

        model = self._model()
        tensors = preprocess(model, as_tensors(inputs))
        with _BUILD_LOCK:
            self._forward = self._forward or self._build(tensors)
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), self._forward(tensors))

    def __call__(self, batch: Arrays) -> Arrays:
        """For a dict of columns, the same columns and the predictions; for anything else, `predict`."""
        if not isinstance(batch, Mapping):
            return self.predict(batch)
        outputs, name = self.predict(self._inputs_of(batch)), self._output_column
        if isinstance(outputs, np.ndarray):
            return {**batch, name: outputs}
        named = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs or ())
        return {**batch, **{f"{name}_{key}": values for key, values in named}}

    def __getstate__(self) -> dict[str, Any]:
        weights = {key: values for key, values in self._weights.items() if key not in self._mapped}
        return {**vars(self), "_weights": weights, "_models": (), "_forward": None}

    def _inputs_of(self, batch: Mapping[str, Arrays]) -> Arrays:
        wanted, model = self._input_columns, self._model()
        named = getattr(model, "input", None)
        names = set(named) if isinstance(named, Mapping) else None
        if wanted is None and names and (len(batch) > 1 or names == set(batch)):
            wanted = {name: name for name in names}
        elif wanted is None:
            return dict(batch) if len(batch) > 1 else next(iter(batch.values()))
        elif not isinstance(wanted, (str, Mapping)) and set(wanted) == names:
            wanted = {name: name for name in wanted}

        def column(name: str) -> Arrays:
            if name not in batch:
                raise ConfigError(f"The batch has no column {name!r}. {checks.suggestion(name, batch)}")
            return batch[name]

        if isinstance(wanted, Mapping):
            return {key: column(name) for key, name in wanted.items()}
        return column(wanted) if isinstance(wanted, str) else [column(name) for name in wanted]

    def _model(self) -> Any:
        from autodist_ray.model import assets, tables

        with _BUILD_LOCK:
            if not self._models:
                with self._settings.borrowed(), tables.left_unallocated(tables.Purpose.CREATING):
                    models = as_arguments(call_creator(self._model_creator, self._config, Context(0, 1)))
                if not callable(models[0]):
                    raise ConfigError(
                        f"A Predictor calls the model on its inputs, but {checks.brief(models[0])} is not callable."
                    )
                assets.adopt(models, self._assets)
                self._models = models
        return self._models[0]

    def _build(self, example: Any) -> Any:
        import tensorflow as tf

        from autodist_ray.model import tables
        from autodist_ray.model.variables import ModelVariables
        from autodist_ray.runtime.export import load_weights

        models = self._models
        if self._reader and self._mapped.isdisjoint(self._weights):
            self._weights.update(self._reader.tensors(self._mapped))
        if len(ModelVariables(models).members) < len(self._weights):
            with self._settings.borrowed(), tables.left_unallocated(tables.Purpose.CREATING):
                models[0](example)
        load_weights(ModelVariables(models), self._weights)

        def forward(inputs: object) -> object:
            with self._settings.borrowed():
                return models[0](inputs)

        return tf.function(forward, reduce_retracing=True)
