"""ZeroMQ sockets between the replicas and owners of one job."""

from __future__ import annotations

import contextlib
import hmac
import struct
import threading
import time
import uuid
from collections import Counter, defaultdict, deque
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import zmq

from autodist_ray.comm import wire
from autodist_ray.comm.wire import Kind, Message, Tag
from autodist_ray.errors import TrainingError

_POLL_MS = 250
_BEAT_S = 1.0
_SERIAL = struct.Struct("<Q")
_COLLECTOR_LOCK = threading.Lock()


class Contact(NamedTuple):
    """How to reach an endpoint, and what to call it in errors."""

    name: str
    url: str
    process: str


def _start_collector() -> None:
    """Have pyzmq make, now and on one thread, the socket on which zero-copy frames report that they are done.

    It does so with no lock. Of two threads that send their first frames at once, one is left with a socket that is
    closed or never connected. Its report then blocks for good, holding the mutex that freeing any frame needs.
    """
    with _COLLECTOR_LOCK:
        zmq.Frame(bytes(1), copy=False, copy_threshold=0)


class Network:
    """One process's sockets. It admits only peers that hold the job's secret."""

    def __init__(self, address: str, secret: bytes, timeout_s: float) -> None:
        self.address, self.secret, self.timeout_s = address, secret, timeout_s
        _start_collector()
        self.process = uuid.uuid4().hex
        self.context: zmq.Context[Any] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 65_535)
        self.context.setsockopt(zmq.LINGER, 0)
        self.context.setsockopt(zmq.IPV6, ":" in address)
        self.watched_at = time.monotonic()
        """When the driver last asked for progress. While it does, its deadline rules and not ours."""
        gate = self.context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._admit, args=(gate,), name="autodist-admit", daemon=True).start()

    def _admit(self, gate: zmq.Socket[Any]) -> None:
        """Answer ZeroMQ's authentication requests (ZAP, RFC 27)."""
        with gate, contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, request, *_, password = frames = gate.recv_multipart()
                welcome = frames[5] == b"PLAIN" and hmac.compare_digest(password, self.secret)
                gate.send_multipart([version, request, b"200" if welcome else b"400", b"", b"", b""])

    def close(self) -> None:
        """Waits on its sockets raise `zmq.ContextTerminated`. It is gone once all endpoints are closed."""
        threading.Thread(target=self.context.term, name="autodist-close", daemon=True).start()


class Endpoint:
    """An inbox, and a pipe to each peer. Sending never blocks. For one thread at a time, but for `beat`.

    When a connection is reset, ZeroMQ makes another and drops what was on its way. So each pipe numbers its messages,
    and a gap is an error.
    """

    def __init__(self, network: Network, number: int, name: str) -> None:
        self.number = number
        self.bytes_sent = 0
        """To other hosts."""
        self.waiting_for: str | None = None
        self.waits_in_vain: Callable[[], bool] = lambda: False
        """Asked whenever nothing has come for a moment."""
        self._network = network
        self._inbox = network.context.socket(zmq.PULL)
        self._inbox.plain_server = True
        self._inbox.rcvhwm = 0
        self._inbox.rcvtimeo = _POLL_MS
        self._inbox.maxmsgsize = wire.MAX_FRAME_BYTES
        host = f"[{network.address}]" if ":" in network.address else network.address
        self._inbox.bind(f"tcp://{host}:0")
        self.contact = Contact(name, self._inbox.last_endpoint.decode(), network.process)
        self._inbox.bind(f"inproc://{self.contact.url}")
        self.contacts: Mapping[int, Contact] = {}
        self._pipes: dict[int, zmq.Socket[Any]] = {}
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._sending = threading.Lock()
        self._beat_at = 0.0
        self._early: dict[tuple[int, Tag], deque[Message]] = defaultdict(deque)

    def send(self, peers: Sequence[int], tag: Tag, arrays: Sequence[np.ndarray] = (), label: int = 0) -> None:
        frames = wire.encode(Message(self.number, tag, arrays, label))
        size = _SERIAL.size + sum(map(len, frames))
        with self._sending:
            for peer in peers:
                self._send_frames(peer, *frames)
                if self.contacts[peer].process != self._network.process:
                    self.bytes_sent += size

    def beat(self) -> None:
        """Call it now and then while peers may be waiting: only a later message shows that the last one was lost."""
        if time.monotonic() - self._beat_at > _BEAT_S:
            self._beat_at = time.monotonic()
            (head,) = wire.encode(Message(self.number, Tag(Kind.BEAT), ()))
            with self._sending:
                for peer in self._pipes:
                    if self.contacts[peer].process != self._network.process:
                        self._send_frames(peer, head)

    def receive(self, peer: int, tag: Tag) -> Message:
        """Wait for one message, keeping any others that come first."""
        key, since = (peer, tag), time.monotonic()
        self.waiting_for = self.contacts[peer].name
        while key not in self._early:
            message = self.next_message()
            if message is not None:
                self._early[message.sender, message.tag].append(message)
            elif self.waits_in_vain():
                raise TrainingError("Another replica has failed.")
            elif time.monotonic() - max(since, self._network.watched_at) > self._network.timeout_s:
                raise TrainingError(f"Nothing came from {self.waiting_for} in {self._network.timeout_s:g} s.")
        self.waiting_for = None
        message = self._early[key].popleft()
        if not self._early[key]:
            del self._early[key]
        return message

    def has(self, peer: int, tag: Tag) -> bool:
        """Whether `receive` would return at once."""
        while (peer, tag) not in self._early:
            message = self.next_message(zmq.NOBLOCK)
            if message is None:
                return False
            self._early[message.sender, message.tag].append(message)
        return True

    def next_message(self, flags: int = 0) -> Message | None:
        """Whatever comes next, or None after a short wait or a beat."""
        try:
            frames = [self._inbox.recv(flags, copy=False)]
        except zmq.Again:
            return None
        while frames[-1].more:
            frames.append(self._inbox.recv(copy=False))
        # Not `frame.buffer`: a frame caches that view, and the cycle would keep its memory until a collection.
        head, *rest = [memoryview(frame) for frame in frames]
        message = wire.decode([head[_SERIAL.size :], *rest])
        self._received[message.sender] += 1
        if _SERIAL.unpack_from(head)[0] != self._received[message.sender]:
            raise TrainingError(
                f"The connection from {self.contacts[message.sender].name} to {self.contact.name} was reset, "
                "and messages were lost."
            )
        return None if message.tag.kind == Kind.BEAT else message

    def close(self) -> None:
        with self._sending:
            while self._pipes:
                self._pipes.popitem()[1].close(linger=5000)
        self._inbox.close()

    def _send_frames(self, peer: int, head: bytes, *rest: np.ndarray) -> None:
        pipe = self._pipes.get(peer) or self._connect(peer)
        self._sent[peer] += 1
        pipe.send(_SERIAL.pack(self._sent[peer]) + head, zmq.SNDMORE if rest else 0)
        for index, frame in enumerate(rest, 1):
            pipe.send(frame.data, zmq.SNDMORE if index < len(rest) else 0, copy=False)

    def _connect(self, peer: int) -> zmq.Socket[Any]:
        contact = self.contacts[peer]
        pipe = self._pipes[peer] = self._network.context.socket(zmq.PUSH)
        pipe.sndhwm = 0
        if contact.process == self._network.process:
            pipe.connect(f"inproc://{contact.url}")
        else:
            pipe.plain_username, pipe.plain_password = b"autodist_ray", self._network.secret
            pipe.connect(contact.url)
        return pipe
