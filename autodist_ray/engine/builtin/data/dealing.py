"""Deals one replica its batches, and knows its place in them."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import keras
import numpy as np
import tensorflow as tf

from autodist_ray import checks
from autodist_ray.engine.builtin.compat import tf_internals
from autodist_ray.engine.builtin.data.iterators import elements_of
from autodist_ray.errors import ConfigError

_END = object()
# Their inputs are opened more than once a pass, or late, which moves a shuffle's seeds.
_REOPENING = ("_RepeatDataset", "_ConcatenateDataset", "_DirectedInterleaveDataset")


class Batch(NamedTuple):
    inputs: tuple[Any, ...]
    flat: list[Any]
    rows: int


def is_stream(source: Any) -> bool:
    if isinstance(source, (tf.data.Dataset, keras.utils.PyDataset)) or _is_one_shot(source):
        return True
    is_whole = isinstance(source, (list, tuple, dict, str, bytes, range)) or tf.is_tensor(source)
    return isinstance(source, Iterable) and not is_whole and not hasattr(source, "__array__")


def _is_one_shot(source: Any) -> bool:
    return hasattr(source, "get_next") or hasattr(source, "__next__")


def as_tensors(value: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if leaf is None or (tf.is_tensor(leaf) and not isinstance(leaf, (tf.Variable, keras.Variable))):
            return leaf
        try:
            return tf.convert_to_tensor(leaf)
        except (TypeError, ValueError):
            raise ConfigError(
                f"data_creator gave {checks.brief(leaf)}, which is not a tf.data.Dataset, an object with "
                "get_next(), an array, or a tuple of those."
            ) from None

    if isinstance(value, list) and all(isinstance(x, (int, float, np.number)) for x in tf.nest.flatten(value)):
        return convert(value)
    return tf.nest.map_structure(convert, value) if tf.nest.is_nested(value) else convert(value)


class _Stream:
    """Takes every `stride`-th element of a source, going on across its end as if it were repeated."""

    def __init__(self, source: Any, remake: Callable[[int], Any], first: int, stride: int, tick: Any) -> None:
        if isinstance(source, tf.data.Dataset) and stride > 1:
            options = tf.data.Options()
            options.deterministic = True
            source = source.with_options(options)
        self.passes, self.index = 0, first
        self.is_touched = False
        self.cardinality = (
            int(source.cardinality()) if isinstance(source, tf.data.Dataset) else tf.data.UNKNOWN_CARDINALITY
        )
        self._source, self._remake, self._first, self._stride, self._tick = (source, remake, first, stride, tick)
        self._opened = 0
        self._length = 0
        self._elements: Iterator[Any] | None = None
        self._ahead: list[Any] = []

    def peek(self, depth: int = 0) -> Any:
        if self._elements is None:
            self._elements = self._open()
        while len(self._ahead) <= depth:
            self._ahead.append(next(self._elements, _END))
        return self._ahead[depth]

    def wrap_around(self) -> None:
        """Move into the next pass if this one has ended, unless the source is empty."""
        while self.peek() is _END and (self._length or self.index):
            self.move_to(self.passes + 1, self.index - self._length if self._length else 0)

    def take(self) -> Any:
        self.index += self._stride
        return self._ahead.pop(0)

    @property
    def next_whole_pass(self) -> int:
        return self.passes + (self.index != self._first or self.is_touched)

    def move_to(self, passes: int, index: int) -> None:
        if (passes, index) != (self.passes, self.index):
            self.passes, self.index, self._elements, self._ahead = passes, index, None, []
        self.is_touched = False

    def _open(self) -> Iterator[Any]:
        source = self._source
        if isinstance(source, tf.data.Dataset):
            self._catch_up(source)
            if self.cardinality != tf.data.UNKNOWN_CARDINALITY:
                self._length = self.cardinality
                source = source.skip(self.index) if self.index else source
                return elements_of(source.shard(self._stride, 0) if self._stride > 1 else source)
        elif _is_one_shot(source) and (self._opened or self.passes):
            source = self._remake(self.passes)
        self._opened = self.passes + 1
        return self._pick(source, self.index)

    def _catch_up(self, dataset: Any) -> None:
        """Open the passes that were skipped, because each moves a shuffle on to its next order."""
        if self._opened < self.passes and any("Shuffle" in name for name in tf_internals.dataset_chain(dataset)):
            reopens = any(name in _REOPENING for name in tf_internals.dataset_chain(dataset))
            whole = reopens and self.cardinality != tf.data.INFINITE_CARDINALITY
            for _ in range(self._opened, self.passes):
                for _ in itertools.islice(elements_of(dataset), None if whole else 1):
                    self._tick()
        self._opened = self.passes + 1

    def _pick(self, source: Any, wanted: int) -> Iterator[Any]:
        self._length = 0
        for index, element in enumerate(_iterate(source)):
            self._length += 1
            self._tick()
            if index == wanted:
                wanted += self._stride
                yield element if isinstance(source, tf.data.Dataset) else as_tensors(element)


def _iterate(source: Any) -> Iterator[Any]:
    if isinstance(source, keras.utils.PyDataset):
        yield from map(source.__getitem__, range(source.num_batches))
        source.on_epoch_end()
    elif hasattr(source, "get_next"):
        try:
            while True:
                yield source.get_next()
        except (StopIteration, tf.errors.OutOfRangeError):
            return
    else:
        yield from elements_of(source) if isinstance(source, tf.data.Dataset) else source


class Feed:
    """The step's inputs. With arrays alone, a pass is one step."""

    def __init__(
        self, sources: Sequence[Any], remake: Callable[[int], Sequence[Any]], first: int, stride: int, tick: Any
    ) -> None:
        def remaker(index: int) -> Callable[[int], Any]:
            return lambda passes: remake(passes)[index]

        self._first = first
        self._inputs = [None if is_stream(source) else as_tensors(source) for source in sources]
        self._streams = {
            index: _Stream(source, remaker(index), first, stride, tick)
            for index, source in enumerate(sources)
            if is_stream(source)
        }
        self._arrays_used = False
        counts = [stream.cardinality for stream in self._streams.values()]
        self.is_endless = bool(counts) and all(count == tf.data.INFINITE_CARDINALITY for count in counts)
        finite = [count for count in counts if count != tf.data.INFINITE_CARDINALITY]
        self.steps_per_pass = (
            None if self.is_endless or min(finite, default=0) < 0 else -(-min(finite, default=1) // stride)
        )

    def peek(self, depth: int = 0) -> Batch | None:
        """A coming batch of this pass, which stays to come."""
        elements = {index: stream.peek(depth) for index, stream in self._streams.items()}
        if any(element is _END for element in elements.values()):
            return None
        inputs = tuple(elements.get(index, constant) for index, constant in enumerate(self._inputs))
        flat = [leaf for leaf in tf.nest.flatten(inputs, expand_composites=True) if leaf is not None]
        first = next((x for x in tf.nest.flatten(list(elements.values()) or inputs) if _rows(x) is not None), None)
        return Batch(inputs, flat, 1 if first is None else _rows(first) or 0)

    def next(self, wrap_around: bool) -> Batch | None:
        if wrap_around:
            for stream in self._streams.values():
                stream.wrap_around()
        elif self._arrays_used:
            return None
        batch = self.peek()
        self._arrays_used = not self._streams
        for stream in self._streams.values():
            stream.is_touched = True
            if batch is not None:
                stream.take()
        return batch

    def next_whole_passes(self) -> list[int]:
        return [stream.next_whole_pass for stream in self._streams.values()]

    def begin(self, passes: Sequence[int]) -> None:
        self._arrays_used = False
        for stream, number in zip(self._streams.values(), passes):
            stream.move_to(int(number), self._first)

    @property
    def position(self) -> list[list[int]]:
        """For each stream, its pass and the index in it of this replica's next element."""
        return [[stream.passes, stream.index] for stream in self._streams.values()]

    def seek(self, position: Sequence[Sequence[int]]) -> None:
        """For a new feed only: a shuffle cannot go back."""
        for stream, (passes, index) in zip(self._streams.values(), position):
            stream.move_to(passes, index)


def _rows(leaf: Any) -> int | None:
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows())
    return leaf.shape[0] if leaf is not None and leaf.shape.rank else None


def types_of(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf), inputs)
