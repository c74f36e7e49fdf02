"""Scatters batches from rank 0, which alone reads a source whose copies may differ."""

from typing import NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from autodist_ray.comm.collectives import Collectives
from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import MessageType, Tag
from autodist_ray.compiler.ir import Nest
from autodist_ray.data.batch import first_rows
from autodist_ray.runtime.data.streams import END, Stream

_STREAMS_A_FEED = 1 << 20


class ScatterLink(NamedTuple):
    """A feed's way to the other replicas."""

    endpoint: Endpoint
    collectives: Collectives
    feed_number: int

    def tag(self, stream: int) -> Tag:
        """Take it just after a collective, and again after each rewind: earlier messages may never be received."""
        return Tag(MessageType.BATCH, self.collectives.sequence, self.feed_number * _STREAMS_A_FEED + stream)


class ScatterSender:
    """Rank 0's side. Each of its steps reads a batch for every replica."""

    def __init__(self, stream: Stream, link: ScatterLink, number: int, skips_empty: bool) -> None:
        self._stream, self._link, self._number, self._skips_empty = stream, link, number, skips_empty
        self._tag = link.tag(number)

    passes = property(lambda self: self._stream.passes)
    index = property(lambda self: self._stream.index)
    next_whole_pass = property(lambda self: self._stream.next_whole_pass)

    def next(self, wrap_around: bool) -> Nest:
        own, *others = [self._read(wrap_around) for _ in range(self._link.collectives.size)]
        self._send(others)
        return own

    def abandon(self) -> None:
        """Tell those who may be waiting that nothing more comes."""
        self._send([END] * (self._link.collectives.size - 1))

    def move_to(self, passes: int, index: int) -> None:
        self._stream.move_to(passes, index)
        self._tag = self._link.tag(self._number)

    def _read(self, wrap_around: bool) -> Nest:
        element = self._stream.next(wrap_around)
        while self._skips_empty and element is not END and first_rows(element) == 0:
            element = self._stream.next(wrap_around)
        return element

    def _send(self, elements: Sequence[Nest]) -> None:
        for rank, element in enumerate(elements, 1):
            flat = (
                [] if element is END else [x for x in tf.nest.flatten(element, expand_composites=True) if x is not None]
            )
            head = [element is not END, self.passes, self.index + rank, *(x.dtype.as_datatype_enum for x in flat)]
            tensors = [np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8) for tensor in flat]
            self._link.endpoint.send([rank], self._tag, [np.array(head, np.int64), *tensors])


class ScatterReceiver:
    """The other ranks' side. `types` are those of the stream's first element."""

    next_whole_pass = 0

    def __init__(self, types: Nest, link: ScatterLink, number: int) -> None:
        self.passes, self.index = 0, link.collectives.rank
        self._link, self._number, self._tag = link, number, link.tag(number)
        self._types = tf.nest.map_structure(_with_open_shape, types)

    def next(self, wrap_around: bool) -> Nest:
        head, *arrays = self._link.endpoint.receive(0, self._tag).arrays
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
        self.passes, self.index, self._tag = passes, index, self._link.tag(self._number)


def _with_open_shape(spec: tf.TypeSpec) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec([None] * spec.shape.rank, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return tf.SparseTensorSpec([None] * spec.shape.rank, spec.dtype) if isinstance(spec, tf.SparseTensorSpec) else spec
