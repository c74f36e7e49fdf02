"""A direct connection from the driver to one host's engine, for the calls that a script waits for at every step.

A Ray call costs each side about a millisecond, which is as much as a small step. The driver connects, with the job's
ticket as any replica does, and never listens. The payload is a pickle, so each message is signed as well: nothing is
unpickled unless it comes from a holder of the job's secret, and in its turn.
"""

from __future__ import annotations

import contextlib
import hmac
import threading
from typing import Callable, NamedTuple, Sequence, Union

import zmq

from autodist_ray.comm import admission, sockets
from autodist_ray.comm.sockets import Network
from autodist_ray.errors import MessageError

Frame = Union[bytes, memoryview]
Frames = Sequence[Frame]
"""A pickle, and then the arrays that it refers to."""
_SIGNATURE_BYTES = 32
# Arithmetic on the enumerations themselves is slow.
_MORE, _AT_ONCE, _WRITABLE = int(zmq.SNDMORE), int(zmq.DONTWAIT), int(zmq.POLLOUT)


class Address(NamedTuple):
    url: str
    process: str


class _Signer:
    """For one direction of one connection."""

    def __init__(self, secret: bytes, process: str, direction: str) -> None:
        self._key, self._count = hmac.digest(secret, f"line/{process}/{direction}".encode(), "sha256"), 0

    def signed(self, frames: Frames) -> list[Frame]:
        return [self._next_signature(frames[0]) + frames[0], *frames[1:]]

    def checked(self, frames: Sequence[zmq.Frame]) -> Frames:
        head, *rest = [frame.buffer for frame in frames]
        signature, pickled = head[:_SIGNATURE_BYTES], head[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._next_signature(pickled)):
            raise MessageError("A message between the driver and a host was altered on its way.")
        return [pickled, *rest]

    def _next_signature(self, pickled: Frame) -> bytes:
        self._count += 1
        return hmac.digest(self._key, self._count.to_bytes(8, "big") + pickled, "sha256")


def _send(socket: zmq.Socket[bytes], frames: Frames, flags: int) -> None:
    """As copies: a frame that is not copied wakes another thread of Python's when it has gone."""
    for frame in frames[:-1]:
        socket.send(frame, flags | _MORE)
    socket.send(frames[-1], flags)


def serve(network: Network, secret: bytes, answer: Callable[[Frames], Frames]) -> Address:
    """Answer the driver's calls on a thread, until the network is closed."""
    socket = network.inbox(zmq.DEALER)
    address = Address(network.listen(socket), network.process)
    calls, replies = (_Signer(secret, network.process, direction) for direction in ("call", "reply"))

    def run() -> None:
        # After a message that was altered, the connection ends, which the driver sees.
        with socket, contextlib.suppress(zmq.ContextTerminated, MessageError):
            while True:
                reply = answer(calls.checked(sockets.take_frames(socket)))
                _send(socket, replies.signed(reply), 0)

    threading.Thread(target=run, name="autodist-line", daemon=True).start()
    return address


class Line:
    """The driver's end. A firewall or Ray Client may keep it from ever being up."""

    def __init__(self, address: Address, secret: bytes) -> None:
        self._calls, self._replies = (_Signer(secret, address.process, direction) for direction in ("call", "reply"))
        self.socket = sockets.outgoing(address.url, admission.for_job(secret, address.process), address.process)

    @property
    def is_up(self) -> bool:
        """Once a connection has ended, it stays down, since messages may have been lost with it."""
        return bool(self.socket.getsockopt(zmq.EVENTS) & _WRITABLE)  # type: ignore[operator]

    def send(self, frames: Frames) -> None:
        with contextlib.suppress(zmq.Again):  # It has just gone down, which whoever waits will find.
            _send(self.socket, self._calls.signed(frames), _AT_ONCE)

    def receive(self) -> Frames:
        return self._replies.checked(sockets.take_frames(self.socket))

    def close(self) -> None:
        self.socket.close()
