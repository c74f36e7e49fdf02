"""Where copies of a source cannot be trusted to agree, rank 0 alone reads it, and hands the batches out."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import Kind, Tag
from autodist_ray.engine.builtin.data.sources import first_rows
from autodist_ray.engine.builtin.data.streams import END, Stream

_STREAMS_A_FEED = 1 << 20


class Handout(NamedTuple):
    """A feed's way to the other replicas."""

    endpoint: Endpoint
    collectives: Collectives
    feed_number: int

    def tag(self, stream: int) -> Tag:
        """Take it just after a collective, and again after each rewind: earlier messages may never be received."""
        return Tag(Kind.BATCH, self.collectives.sequence, self.feed_number * _STREAMS_A_FEED + stream)


class Giver:
    """Rank 0's side. Each of its steps reads a batch for every replica."""

    def __init__(self, stream: Stream, handout: Handout, number: int, skips_empty: bool) -> None:
        self._stream, self._handout, self._number, self._skips_empty = stream, handout, number, skips_empty
        self._tag = handout.tag(number)

    @property
    def passes(self) -> int:
        return self._stream.passes

    @property
    def index(self) -> int:
        return self._stream.index

    @property
    def next_whole_pass(self) -> int:
        return self._stream.next_whole_pass

    def next(self, wrap_around: bool) -> object:
        own, *others = [self._read(wrap_around) for _ in range(self._handout.collectives.size)]
        self._send(others)
        return own

    def abandon(self) -> None:
        """Tell those who may be waiting that nothing more comes."""
        self._send([END] * (self._handout.collectives.size - 1))

    def move_to(self, passes: int, index: int) -> None:
        self._stream.move_to(passes, index)
        self._tag = self._handout.tag(self._number)

    def _read(self, wrap_around: bool) -> object:
        element = self._stream.next(wrap_around)
        while self._skips_empty and element is not END and first_rows(element) == 0:
            element = self._stream.next(wrap_around)
        return element

    def _send(self, elements: Sequence[object]) -> None:
        for rank, element in enumerate(elements, 1):
            flat = (
                [] if element is END else [x for x in tf.nest.flatten(element, expand_composites=True) if x is not None]
            )
            head = [element is not END, self.passes, self.index + rank, *(x.dtype.as_datatype_enum for x in flat)]
            tensors = [np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8) for tensor in flat]
            self._handout.endpoint.send([rank], self._tag, [np.array(head, np.int64), *tensors])


class Taker:
    """The other ranks' side. `types` are those of the stream's first element."""

    next_whole_pass = 0

    def __init__(self, types: object, handout: Handout, number: int) -> None:
        self.passes, self.index = 0, handout.collectives.rank
        self._handout, self._number, self._tag = handout, number, handout.tag(number)
        self._types = tf.nest.map_structure(_with_open_shape, types)

    def next(self, wrap_around: bool) -> object:
        head, *arrays = self._handout.endpoint.receive(0, self._tag).arrays
        has_element, self.passes, self.index, *dtypes = head.tolist()
        if not has_element:
            return END
        tensors = iter(
            [tf.io.parse_tensor(array.tobytes(), tf.as_dtype(dtype)) for array, dtype in zip(arrays, dtypes)]
        )
        return tf.nest.map_structure(
            lambda spec: None if spec is None else next(tensors), self._types, expand_composites=True
        )

    def move_to(self, passes: int, index: int) -> None:
        self.passes, self.index, self._tag = passes, index, self._handout.tag(self._number)


def _with_open_shape(spec: tf.TypeSpec) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec([None] * spec.shape.rank, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return tf.SparseTensorSpec([None] * spec.shape.rank, spec.dtype) if isinstance(spec, tf.SparseTensorSpec) else spec
