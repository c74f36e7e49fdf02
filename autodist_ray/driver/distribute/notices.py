"""Names what stays on the driver, once for each thing. Under `strict`, it refuses what would train there."""

from __future__ import annotations

import inspect
import weakref
from types import FrameType
from typing import Iterator, Sequence

import tensorflow as tf

from autodist_ray.common.log import logger
from autodist_ray.common.tracebacks import is_users
from autodist_ray.errors import UnsupportedError

_EAGER = (
    "The loop in {} trains eagerly, so it stays on the driver. To run it on the cluster, put its step, from the "
    "GradientTape to the optimizer's call, in a function, and add @tf.function."
)
_TURNED_OFF = "With tf.config.run_functions_eagerly(True), the loop in {} trains on the driver alone."


class Notices:
    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        self._said: set[str] = set()
        self._named: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        self._differentiated: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()

    def stays(self, text: str, trains: bool) -> None:
        """Call it before the thing runs."""
        if trains and self.is_strict:
            raise UnsupportedError(f"{text} The block is strict, which makes that an error.")
        if text not in self._said:
            self._said.add(text)
            logger.warning(text)

    def trained_here(self, variables: Sequence[tf.Variable], text: str) -> None:
        """Unless one of these variables has been named."""
        is_new = not any(id(variable) in self._named for variable in variables)
        self._named.update({id(variable): variable for variable in variables})
        if is_new or self.is_strict:
            self.stays(text, trains=True)

    def updated_eagerly(self, variables: Sequence[tf.Variable]) -> None:
        if variables and (self.is_strict or id(variables[0]) not in self._named):
            frame = next(_users_frames(), None)
            # A function, and not a line: a loop may have several optimizers.
            place = f"{frame.f_code.co_name} of {frame.f_code.co_filename}" if frame else "a library"
            self.trained_here(variables, (_TURNED_OFF if tf.config.functions_run_eagerly() else _EAGER).format(place))

    def differentiated_eagerly(self, variables: Sequence[tf.Variable]) -> None:
        """The second time, it is a loop, whatever then applies the gradients."""
        if variables and id(variables[0]) in self._differentiated:
            self.updated_eagerly(variables)
        self._differentiated.update({id(variable): variable for variable in variables[:1]})


def frames() -> Iterator[FrameType]:
    """This thread's, from here outwards."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _users_frames() -> Iterator[FrameType]:
    is_own = lambda name: is_users(name) and not name.startswith("<frozen")
    return (frame for frame in frames() if is_own(frame.f_code.co_filename))
