"""The bytes of a message between runners: a header, then raw buffers. Never a pickle."""

from __future__ import annotations

import enum
import math
import struct
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from autodist_ray.errors import MessageError

MAX_FRAME_BYTES = 8 << 30
MAX_DIMENSIONS = 32
# Smaller arrays are copied into the header's frame, which is cheaper than a frame of their own.
INLINE_BYTES = 32 << 10

_HEADER = struct.Struct("<2sHiqqqI")  # magic, kind, sender, sequence, piece, label, array count
_ARRAY = struct.Struct("<BB")  # dtype, dimensions
_COUNT, _STOP = struct.Struct("<H"), struct.Struct("<iQ")  # how many receivers; each, and its serial number
_MAGIC = b"A1"
_NAMES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int32",
    "int64",
    "complex64",
    "complex128",
    "uint8",
    "uint32",
    "uint64",
]


def _dtypes() -> list[np.dtype]:
    import ml_dtypes

    return [np.dtype(getattr(ml_dtypes, name, name)) for name in _NAMES]


DTYPES = _dtypes()
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class MessageType(enum.IntEnum):
    """Every kind of message."""

    # Between replicas: `collectives.py`.
    GATHER = 1
    SCATTER = 2
    SHARE = 3
    PAIRS = 5
    # Between a host's leader and its other replicas: `by_host.py`, and with no sequence, `sync/ps/client.py`.
    WITHIN_HOST = 4
    # Between a replica and an owner: `runtime/sync/ps/protocol.py`.
    PULL = 10
    PUSH = 11
    STATISTICS = 12
    TOTALS = 13
    REPLY = 14
    LEAVE = 15
    # Between hosts, to time a link.
    PROBE = 20
    # Empty, to show that nothing was lost.
    BEAT = 21
    # From the replica that reads a source: `runtime/data/scatter.py`.
    BATCH = 22
    # To a replica on another host, which keeps them in case the sender dies.
    ROW_HASHES = 23


class Tag(NamedTuple):
    """Tells a sender's messages apart, so that the receiver can take them in any order."""

    kind: int
    sequence: int = 0
    piece: int = 0


class Message(NamedTuple):
    sender: int
    tag: Tag
    arrays: Sequence[np.ndarray]
    label: int = 0
    """What the sender was doing; it differs from the receiver's if their steps took different paths."""


def encode(message: Message) -> list[Any]:
    """The frames of a message. Large arrays are not copied, so they must not change until sent."""
    kind, sequence, piece = message.tag
    head: list[Any] = [_HEADER.pack(_MAGIC, kind, message.sender, sequence, piece, message.label, len(message.arrays))]
    frames = []
    for array in message.arrays:
        if array.nbytes > MAX_FRAME_BYTES:
            raise MessageError(
                f"A tensor of {array.nbytes >> 20} MiB is over the limit of {MAX_FRAME_BYTES >> 20} MiB "
                "for one message. Partition its variable over more owners."
            )
        head.append(struct.pack(f"<BB{array.ndim}q", _CODES[array.dtype], array.ndim, *array.shape))
        if array.nbytes <= INLINE_BYTES:
            head.append(array.tobytes())
        else:
            frames.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return [b"".join(head), *frames]


def encode_route(serials: Mapping[int, int]) -> bytes:
    """It goes before the first frame: the receivers, and which of the sender's messages this is to each."""
    return b"".join([_COUNT.pack(len(serials)), *(_STOP.pack(*each) for each in serials.items())])


def decode_route(head: memoryview) -> tuple[dict[int, int], memoryview]:
    """Also returns the rest of the frame."""
    try:
        end = _COUNT.size + _STOP.size * _COUNT.unpack_from(head)[0]
        return dict(_STOP.iter_unpack(head[_COUNT.size : end])), head[end:]
    except struct.error as error:
        raise MessageError(f"A peer sent a malformed message: {error}.") from None


def decode(frames: Sequence[Any]) -> Message:
    """Read frames without copying them."""
    try:
        return _decode(frames)
    except (struct.error, ValueError, IndexError, OverflowError) as error:
        raise MessageError(f"A peer sent a malformed message: {error}.") from None


def _decode(frames: Sequence[Any]) -> Message:
    head = frames[0]
    magic, kind, sender, sequence, piece, label, count = _HEADER.unpack_from(head)
    if magic != _MAGIC:
        raise ValueError("it is not from this version of autodist_ray")
    offset, used, arrays = _HEADER.size, 1, []
    for _ in range(count):
        code, dimensions = _ARRAY.unpack_from(head, offset)
        shape = struct.unpack_from(f"<{dimensions}q", head, offset + _ARRAY.size)
        if dimensions > MAX_DIMENSIONS or min(shape, default=0) < 0:
            raise ValueError("an array has an impossible shape")
        offset += _ARRAY.size + 8 * dimensions
        dtype, size = DTYPES[code], math.prod(shape)
        if size * dtype.itemsize <= INLINE_BYTES:
            flat = np.frombuffer(head, dtype, size, offset)
            offset += flat.nbytes
        else:
            flat = np.frombuffer(frames[used], dtype)
            used += 1
        arrays.append(flat.reshape(shape))
    if offset != len(head) or used != len(frames):
        raise ValueError("it has bytes left over")
    return Message(sender, Tag(kind, sequence, piece), arrays, label)
