"""One replica's training and validation data, as the user's creators give it."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Callable, Iterator, Mapping, Sequence

from autodist_ray.compiler.ir import Nest
from autodist_ray.data.batch import is_stream, types_of
from autodist_ray.data.preprocessing import with_preprocessor
from autodist_ray.errors import ConfigError
from autodist_ray.model import randomness
from autodist_ray.model.user_code import UserCode
from autodist_ray.protocol.job import Context, Data, DatasetShard, as_arguments, call_creator, takes_context
from autodist_ray.runtime.data.feed import Feed

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Inputs:
    seed: int
    datasets: Mapping[str, DatasetShard]
    training: Feed
    validation: Feed | None

    def first_types(self) -> list[bytes | None]:
        """Of the first training and validation batch, pickled."""
        batches = [feed.peek() if feed else None for feed in (self.training, self.validation)]
        return [pickle.dumps(types_of(batch.inputs)) if batch else None for batch in batches]


def open_inputs(code: UserCode, seed: int, datasets: Mapping[str, DatasetShard], tick: Callable[[], None]) -> Inputs:
    """Call the data creators. `tick` is called for every element that is read."""
    given, context = code.given, Context(code.rank, code.size, datasets)

    def call(name: str, passes: int) -> Nest:
        with randomness.agreed(seed + passes):
            created = call_creator(given[name], given["config"], context)
        if created is None:
            raise ConfigError(f"{name} returned None. Return the data.")
        return created

    def both(passes: int) -> Sequence[Nest]:
        if given["data_creator"] is None:
            size = (given["config"] or {}).get("batch_size", _DEFAULT_BATCH_SIZE)
            return [_Batches(datasets[name], size) if name in datasets else None for name in ("train", "validation")]
        created = call("data_creator", passes)
        is_pair = code.is_compiled and isinstance(created, (tuple, list)) and _is_pair_of_sets(created)
        return created if is_pair and isinstance(created, Sequence) else (created, None)

    def feed(created: Data, remake: Callable[[int], Data], shards_itself: bool) -> Feed:
        first, stride = (0, 1) if shards_itself else (code.rank, code.size)
        sources = lambda made: as_arguments(with_preprocessor(code.compiled if code.is_compiled else None, made))
        return Feed(sources(created), lambda passes: sources(remake(passes)), first, stride, tick)

    def begin_pass(passes: int) -> None:
        for shard in datasets.values():
            shard.begin_pass(passes)

    def note_rows(count: int) -> None:
        for shard in datasets.values():
            shard.rows_used = count

    begin_pass(-1)
    first, second = both(0)
    training, validation = feed(first, lambda passes: both(passes)[0], code.shards_itself), None
    training.tell_of_passes(begin_pass)
    training.on_rows = note_rows if datasets else None
    creator = given["validation_data_creator"]
    if creator is not None:
        remake = lambda passes: call("validation_data_creator", passes)
        validation = feed(remake(0), remake, takes_context(creator))
    elif second is not None:
        validation = feed(second, lambda passes: both(passes)[1], code.shards_itself)
    if validation is not None and code.validation_step is None:
        raise ConfigError("There is validation data, but no validation_step to run on it.")
    return Inputs(seed, datasets, training, validation)


def _is_pair_of_sets(created: Sequence[Nest]) -> bool:
    """Tells `(train, validation)` from `(x, y)`."""
    is_set = [is_stream(item) or isinstance(item, tuple) for item in created]
    return len(created) == 2 and is_set[0] and (is_set[1] or created[1] is None)


class _Batches:
    """A shard of a Ray dataset as dicts of columns."""

    def __init__(self, shard: DatasetShard, size: int) -> None:
        self._shard, self._size = shard, size

    def __iter__(self) -> Iterator[Nest]:
        return iter(self._shard.iter_batches(batch_size=self._size))
