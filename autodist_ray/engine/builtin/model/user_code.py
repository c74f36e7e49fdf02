"""The user's code as one replica holds it: models, steps and data."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping, Sequence

import keras

from autodist_ray.engine.builtin.data.dealing import Feed, is_stream
from autodist_ray.engine.builtin.model import randomness
from autodist_ray.errors import ConfigError
from autodist_ray.job import Context, as_arguments, call_creator, takes_context

_DEFAULT_BATCH_SIZE = 32


class UserCode:
    """`code` holds the trainer's arguments by name."""

    def __init__(self, code: Mapping[str, Any], rank: int, size: int, seed: int | None) -> None:
        self._code, self._rank, self._size = code, rank, size
        with randomness.CREATOR_LOCK:
            if seed is not None:
                keras.utils.set_random_seed(seed)
            self.created = call_creator(code["model_creator"], code["config"], Context(rank, size))
        if self.created is None:
            raise ConfigError("model_creator returned None. Return the model.")
        self.models = as_arguments(self.created)
        self.is_compiled = code["train_step"] is None
        compiled = next((m for m in self.models if isinstance(m, keras.Model) and m.compiled), None)
        if self.is_compiled and (compiled is None or compiled.optimizer is None):
            raise ConfigError(
                "With train_step=None, model_creator must return a compiled Keras model. "
                "Call model.compile(optimizer, loss) in it, or pass a train_step."
            )
        self.train_step = self._step(code["train_step"], compiled and compiled.train_step)
        self.validation_step = self._step(code["validation_step"], compiled and compiled.test_step)

    def _step(self, given: Any, of_model: Any) -> Any:
        if given is not None:
            return functools.partial(given, *self.models)
        return of_model and functools.partial(_on_one_batch, of_model)

    @property
    def shards_itself(self) -> bool:
        creator = self._code["data_creator"]
        return creator is None or takes_context(creator)

    def open_feeds(self, seed: int, datasets: Mapping[str, Any], tick: Callable[[], None]) -> list[Feed | None]:
        """The training data, and the validation data if there is any."""
        context = Context(self._rank, self._size, datasets)

        def call(name: str, passes: int) -> Any:
            with randomness.agreed(seed + passes):
                created = call_creator(self._code[name], self._code["config"], context)
            if created is None:
                raise ConfigError(f"{name} returned None. Return the data.")
            return created

        def both(passes: int) -> Sequence[Any]:
            if self._code["data_creator"] is None:
                size = (self._code["config"] or {}).get("batch_size", _DEFAULT_BATCH_SIZE)
                return [
                    _Batches(datasets[name], size) if name in datasets else None for name in ("train", "validation")
                ]
            created = call("data_creator", passes)
            return created if self.is_compiled and _is_pair_of_sets(created) else (created, None)

        def feed(created: Any, remake: Callable[[int], Any], shards_itself: bool) -> Feed:
            first, stride = (0, 1) if shards_itself else (self._rank, self._size)
            return Feed(as_arguments(created), lambda passes: as_arguments(remake(passes)), first, stride, tick)

        training, validation = both(0)
        feeds: list[Feed | None] = [feed(training, lambda passes: both(passes)[0], self.shards_itself), None]
        creator = self._code["validation_data_creator"]
        if creator is not None:
            remake = functools.partial(call, "validation_data_creator")
            feeds[1] = feed(remake(0), remake, takes_context(creator))
        elif validation is not None:
            feeds[1] = feed(validation, lambda passes: both(passes)[1], self.shards_itself)
        if feeds[1] is not None and self.validation_step is None:
            raise ConfigError("There is validation data, but no validation_step to run on it.")
        return feeds


def _on_one_batch(step: Callable[[Any], Any], *inputs: Any) -> Any:
    return step(inputs[0] if len(inputs) == 1 else inputs)


def _is_pair_of_sets(created: Any) -> bool:
    """Tells `(train, validation)` from `(x, y)`."""
    if not isinstance(created, (tuple, list)) or len(created) != 2:
        return False
    is_set = [is_stream(item) or isinstance(item, tuple) for item in created]
    return is_set[0] and (is_set[1] or created[1] is None)


class _Batches:
    """A shard of a Ray dataset as dicts of columns."""

    def __init__(self, shard: Any, size: int) -> None:
        self._shard, self._size = shard, size

    def __iter__(self) -> Iterator[Any]:
        return iter(self._shard.iter_batches(batch_size=self._size))


def adopt_keras_settings(settings: tuple[str, str] | None) -> None:
    """Use the driver's float type and dtype policy on this thread."""
    if settings is not None:
        keras.config.set_floatx(settings[0])
        keras.config.set_dtype_policy(settings[1])
