"""The ZeroMQ sockets of one process: who may connect, the inboxes, and the pipes that lead to others'."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import uuid
from typing import Any, Sequence

import zmq

from autodist_ray.comm import admission, wire

_COLLECTOR_LOCK = threading.Lock()
# Clouds forget a connection that has been idle for a few minutes.
_KEEPALIVE = {zmq.TCP_KEEPALIVE: 1, zmq.TCP_KEEPALIVE_IDLE: 30, zmq.TCP_KEEPALIVE_INTVL: 30}
# What encryption adds to a frame.
_SEAL_BYTES = 64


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
        self.address, self.timeout_s = address, timeout_s
        _start_collector()
        self.process = uuid.uuid4().hex
        self.admission = admission.for_job(secret, self.process)
        self.context: zmq.Context[Any] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 65_535)
        self.context.setsockopt(zmq.LINGER, 0)
        self.context.setsockopt(zmq.IPV6, ":" in address)
        for option, value in _KEEPALIVE.items():
            self.context.setsockopt(option, value)
        self.watched_at = time.monotonic()
        """When the driver last asked for progress. While it does, its deadline rules and not ours."""
        gate = self.context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._admit, args=(gate,), name="autodist-admit", daemon=True).start()

    def inbox(self, kind: int = zmq.PULL) -> zmq.Socket[Any]:
        inbox = self.context.socket(kind)
        inbox.rcvhwm, inbox.maxmsgsize = 0, wire.MAX_FRAME_BYTES + _SEAL_BYTES
        self.admission.guard(inbox)
        return inbox

    def listen(self, inbox: zmq.Socket[Any]) -> str:
        """Open it to other hosts, and return its URL."""
        inbox.bind(f"tcp://[{self.address}]:0" if ":" in self.address else f"tcp://{self.address}:0")
        return inbox.getsockopt_string(zmq.LAST_ENDPOINT)

    def _admit(self, gate: zmq.Socket[Any]) -> None:
        """Answer ZeroMQ's authentication requests (ZAP, RFC 27)."""
        with gate, contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, request, _, _, _, mechanism, *shown = gate.recv_multipart()
                welcome = self.admission.admits(mechanism, shown)
                gate.send_multipart([version, request, b"200" if welcome else b"400", b"", b"", b""])

    def close(self) -> None:
        """Waits on its sockets raise `zmq.ContextTerminated`. It is gone once all endpoints are closed."""
        threading.Thread(target=self.context.term, name="autodist-close", daemon=True).start()


def outgoing(url: str, credentials: admission.Tickets | admission.Keys, process: str) -> zmq.Socket[bytes]:
    """A two-way connection from a process that has no `Network`. It can be written to only while it is connected."""
    _start_collector()
    socket = _outgoing_context(os.getpid()).socket(zmq.DEALER)
    socket.linger, socket.reconnect_ivl, socket.immediate, socket.ipv6 = 0, -1, 1, "[" in url
    for option, value in _KEEPALIVE.items():
        socket.setsockopt(option, value)
    credentials.present(socket, process)
    socket.connect(url)
    return socket


@functools.lru_cache(maxsize=None)
def _outgoing_context(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """Not the global one, which is the script's to configure and to end."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65_535)
    return context


def inner_url(url: str, number: int) -> str:
    """How an endpoint is reached from its own process."""
    return f"inproc://{url}/{number}"


def take_frames(inbox: zmq.Socket[Any], flags: int = 0) -> list[Any]:
    frames = [inbox.recv(flags, copy=False)]
    while frames[-1].more:
        frames.append(inbox.recv(copy=False))
    return frames


class Pipes:
    """A socket to each inbox that has been sent to. Any thread may send, and that never blocks."""

    def __init__(self, network: Network) -> None:
        self._network, self._lock = network, threading.Lock()
        self._by_url: dict[str, zmq.Socket[Any]] = {}

    def send(self, url: str, process: str, head: bytes | zmq.Frame, rest: Sequence[Any] = ()) -> None:
        """`process` is the one that has the inbox."""
        flags = zmq.DONTWAIT | (zmq.SNDMORE if rest else 0)
        with self._lock:
            while True:
                pipe = self._by_url.get(url) or self._connect(url, process)
                try:
                    pipe.send(head, flags)
                    break
                except zmq.Again:  # Its connection has ended.
                    self._by_url.pop(url).close()
            for index, frame in enumerate(rest, 1):
                pipe.send(frame, zmq.SNDMORE if index < len(rest) else 0, copy=False)

    def close(self) -> None:
        with self._lock:
            while self._by_url:
                self._by_url.popitem()[1].close(linger=5000)

    def _connect(self, url: str, process: str) -> zmq.Socket[Any]:
        try:
            pipe = self._by_url[url] = self._network.context.socket(zmq.PUSH)
        except zmq.ZMQError as error:
            # Only here does ZeroMQ not tell a closed network by the class of its error.
            raise (zmq.ContextTerminated() if error.errno == zmq.ETERM else error) from None
        pipe.sndhwm = 0
        if url.startswith("tcp:"):
            # ZeroMQ would connect again with the ticket that it has used.
            pipe.reconnect_ivl = -1
            self._network.admission.present(pipe, process)
        pipe.connect(url)
        return pipe


class Gateway:
    """One inbox and one set of pipes for all the replicas of a host. It lasts until the network is closed."""

    def __init__(self, network: Network) -> None:
        inbox, self.pipes = network.inbox(), Pipes(network)
        self.url, self._process = network.listen(inbox), network.process
        threading.Thread(target=self._pass_on, args=(inbox,), name="autodist-gateway", daemon=True).start()

    def _pass_on(self, inbox: zmq.Socket[Any]) -> None:
        with inbox, contextlib.closing(self.pipes), contextlib.suppress(zmq.ContextTerminated):
            while True:
                head, *rest = take_frames(inbox)
                for number in wire.decode_route(memoryview(head))[0]:
                    self.pipes.send(inner_url(self.url, number), self._process, head, rest)
                # Or the last message would be kept until the next comes.
                del head, rest
