"""Counts the bytes of weights and optimizer state that pass through the driver."""

import contextlib
from dataclasses import dataclass
from unittest import mock

from autodist_ray.driver.state import set_aside, state_io
from autodist_ray.driver.state.routes import Routes


@dataclass
class Moved:
    fetched: int = 0
    sent: int = 0


def _bytes_of(blocks):
    """Counters, rates and seeds are not weights."""
    return sum(block.values.nbytes for block in blocks if block.values.ndim and block.values.dtype.kind == "f")


@contextlib.contextmanager
def through_the_driver():
    """Snapshots on the driver count too."""
    moved, read, write, fetched = Moved(), state_io.read, Routes.write, set_aside._fetched

    def counted(stream, way):
        for blocks in stream:
            setattr(moved, way, getattr(moved, way) + _bytes_of(blocks))
            yield blocks

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(state_io, "read", lambda *given: counted(read(*given), "fetched")))
        stack.enter_context(mock.patch.object(Routes, "write", lambda own, stream: write(own, counted(stream, "sent"))))
        stack.enter_context(
            mock.patch.object(set_aside, "_fetched", lambda ref: next(counted([fetched(ref)], "fetched")))
        )
        yield moved
