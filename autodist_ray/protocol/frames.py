"""Turns a chunk's call and its result into the frames that travel on a direct line, and back."""

from __future__ import annotations

import io
import pickle
import threading
from typing import TYPE_CHECKING, Callable, Mapping, Tuple, Union, cast

from ray import ObjectRef, cloudpickle

from autodist_ray.errors import AutodistRayError
from autodist_ray.protocol.messages import Outcome, Steps

if TYPE_CHECKING:
    from autodist_ray.comm.line import Frames

Arguments = Tuple[Union[int, Steps], ...]
Result = Union[Outcome, AutodistRayError, None]
_BY_NAME = ("autodist_ray.", "numpy")
_reading = threading.local()


class Writer(cloudpickle.CloudPickler):
    """Only Ray can hand over an object reference, so one goes by its id, and must be one that the host keeps."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._file, 5, buffer_callback=self._buffers.append)
        self.refs: list[ObjectRef] = []

    def frames(self, message: tuple[str, Arguments] | tuple[bool, Result]) -> Frames:
        self.dump(message)
        return [self._file.getvalue(), *(buffer.raw() for buffer in self._buffers)]

    def reducer_override(self, item: type | ObjectRef) -> tuple[Callable[[bytes], ObjectRef], tuple[bytes]]:
        if isinstance(item, ObjectRef):
            self.refs.append(item)
            return _kept_ref, (item.binary(),)
        # Finding out whether a class can be imported takes longer than all the rest.
        if str(getattr(item, "__module__", None) or type(item).__module__).startswith(_BY_NAME):
            return NotImplemented
        return super().reducer_override(item)


def _kept_ref(key: bytes) -> ObjectRef:
    return _reading.refs[key]


def read(frames: Frames, refs: Mapping[bytes, ObjectRef]) -> tuple[str, Arguments] | tuple[bool, Result]:
    _reading.refs = refs
    try:
        return pickle.loads(frames[0], buffers=frames[1:])
    finally:
        del _reading.refs


def answer(call: Callable[[str, Arguments], Result], refs: Mapping[bytes, ObjectRef], frames: Frames) -> Frames:
    """On a host. `call` runs a method of the engine, and raises only our own errors."""
    try:
        method, arguments = cast("tuple[str, Arguments]", read(frames, refs))
        return Writer().frames((False, call(method, arguments)))
    except AutodistRayError as error:
        return Writer().frames((True, error))
