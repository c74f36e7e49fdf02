"""Messages between the replicas and owners of one job, in order and with none lost."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict, deque
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import zmq

from autodist_ray.comm import wire
from autodist_ray.comm.deadlocks import Stall, Waits
from autodist_ray.comm.sockets import Gateway, Network, Pipes, inner_url, take_frames
from autodist_ray.comm.wire import Message, MessageType, Tag
from autodist_ray.errors import TrainingError, lost

_POLL_MS = 250
_BEAT_S = 1.0


class Contact(NamedTuple):
    """How to reach an endpoint, and what to call it in errors."""

    name: str
    url: str
    process: str


class Endpoint:
    """An inbox, and a pipe to each peer. Sending never blocks. For one thread at a time, but for `beat`.

    When a connection is reset, what was on its way is dropped, and the next message makes another. So the messages to
    each peer are numbered, and a gap is an error.
    """

    def __init__(self, network: Network, number: int, name: str, gateway: Gateway | None = None) -> None:
        self.number = number
        self.bytes_sent = 0
        """To other hosts."""
        self.waiting_for: str | None = None
        self.stall: Stall | None = None
        """Set by the waiting thread itself, once a wait has lasted a moment. Any thread may read it."""
        self.waited_s = 0.0
        """In `receive`, all told."""
        self.waits_in_vain: Callable[[], bool] = lambda: False
        """Asked whenever nothing has come for a moment."""
        self._network = network
        self._inbox = network.inbox()
        self._inbox.rcvtimeo = _POLL_MS
        self.contact = Contact(name, gateway.url if gateway else network.listen(self._inbox), network.process)
        self._inbox.bind(inner_url(self.contact.url, number))
        self.contacts: Mapping[int, Contact] = {}
        self._pipes, self._shares_pipes = gateway.pipes if gateway else Pipes(network), bool(gateway)
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._beats_sent: Counter[int] = Counter()
        self._beats_received: Counter[int] = Counter()
        self._sending = threading.Lock()
        self._beat_at = 0.0
        self._early: dict[tuple[int, Tag], deque[Message]] = defaultdict(deque)

    def send(self, peers: Sequence[int], tag: Tag, arrays: Sequence[np.ndarray] = (), label: int = 0) -> None:
        head, *rest = wire.encode(Message(self.number, tag, arrays, label))
        with self._sending:
            self.bytes_sent += self._post(peers, head, rest)

    def beat(self) -> None:
        """Call it now and then while peers may be waiting: only a later message shows that the last one was lost."""
        if time.monotonic() - self._beat_at > _BEAT_S:
            self._beat_at = time.monotonic()
            (head,) = wire.encode(Message(self.number, Tag(MessageType.BEAT), ()))
            with self._sending:
                peers = [peer for peer in self._sent if self.contacts[peer].process != self._network.process]
                self._beats_sent.update(peers)
                self._post(peers, head)

    def receive(self, peer: int, tag: Tag) -> Message:
        """Wait for one message, keeping any others that come first."""
        key, since = (peer, tag), time.monotonic()
        self.waiting_for = self.contacts[peer].name
        while key not in self._early:
            message = self.wait_a_moment(peer)
            if message is not None:
                self._early[message.sender, message.tag].append(message)
            elif self.waits_in_vain():
                self.stall = None
                raise TrainingError("Another replica has failed.")
            elif time.monotonic() - max(since, self._network.watched_at) > self._network.timeout_s:
                raise lost(f"Nothing came from {self.waiting_for} in {self._network.timeout_s:g} s.")
        self.waiting_for, self.waited_s = None, self.waited_s + time.monotonic() - since
        message = self._early[key].popleft()
        if not self._early[key]:
            del self._early[key]
        return message

    def wait_a_moment(self, waits_for: int | Waits) -> Message | None:
        """As `next_message`, for a thread that can do nothing more until that peer has sent something."""
        message = self.next_message()
        self.stall = None if message else self.describe_stall(waits_for)
        return message

    def describe_stall(self, waits_for: int | Waits) -> Stall:
        """Beats wake nobody, so they are not counted."""
        with self._sending:
            sent = self._sent - self._beats_sent
        return Stall(self.number, self.contact.name, waits_for, sent, self._received - self._beats_received)

    def has(self, peer: int, tag: Tag) -> bool:
        """Whether `receive` would return at once."""
        while (peer, tag) not in self._early:
            message = self.next_message(zmq.NOBLOCK)
            if message is None:
                return False
            self._early[message.sender, message.tag].append(message)
        return True

    def take_arrived(self, tag: Tag) -> list[Message]:
        """Those with this tag that came during waits for others. Any thread may call it, and it reads no socket."""
        return [message for key in list(self._early) if key[1] == tag for message in self._early.pop(key, ())]

    def next_message(self, flags: int = 0) -> Message | None:
        """Whatever comes next, or None after a short wait or a beat."""
        try:
            frames = take_frames(self._inbox, flags)
        except zmq.Again:
            return None
        # Not `frame.buffer`: a frame caches that view, and the cycle would keep its memory until a collection.
        head, *rest = [memoryview(frame) for frame in frames]
        serials, head = wire.decode_route(head)
        message = wire.decode([head, *rest])
        self._received[message.sender] += 1
        if serials.get(self.number) != self._received[message.sender]:
            raise lost(
                f"The connection from {self.contacts[message.sender].name} to {self.contact.name} was reset, "
                "and messages were lost."
            )
        if message.tag.kind == MessageType.BEAT:
            self._beats_received[message.sender] += 1
            return None
        return message

    def close(self) -> None:
        with self._sending:
            self._sent.clear()
            if not self._shares_pipes:
                self._pipes.close()
        self._inbox.close()

    def _post(self, peers: Iterable[int], head: bytes, rest: Sequence[np.ndarray] = ()) -> int:
        """A message travels once to peers that share an inbox. Returns the bytes sent to other hosts."""
        routes: dict[tuple[str, str], dict[int, int]] = {}
        for peer in peers:
            _, url, process = self.contacts[peer]
            self._sent[peer] += 1
            url = inner_url(url, peer) if process == self._network.process else url
            routes.setdefault((url, process), {})[peer] = self._sent[peer]
        nbytes = 0
        for (url, process), serials in routes.items():
            routed = wire.encode_route(serials) + head
            self._pipes.send(url, process, routed, [frame.data for frame in rest])
            nbytes += len(routed) + sum(map(len, rest)) if url.startswith("tcp:") else 0
        return nbytes
