"""Who may connect to an inbox. Peers prove that they hold the job's secret, and never send it."""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets
from typing import Sequence

import zmq
from zmq.utils import z85


def is_encrypted() -> bool:
    """As Ray's own traffic is. All of a cluster's processes have the same setting."""
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


class Tickets:
    """Without encryption. A ticket opens one connection to one process, so one that was overheard is worthless."""

    def __init__(self, secret: bytes, process: str) -> None:
        self._secret, self._process = secret, process
        self._used: set[bytes] = set()

    def guard(self, inbox: zmq.Socket[bytes]) -> None:
        inbox.plain_server = True

    def present(self, pipe: zmq.Socket[bytes], process: str) -> None:
        """Before it connects to an inbox of that process."""
        serial = secrets.token_hex(16).encode()
        pipe.plain_username, pipe.plain_password = serial, self._signature(serial, process)

    def admits(self, mechanism: bytes, shown: Sequence[bytes]) -> bool:
        if mechanism != b"PLAIN":
            return False
        serial, signature = shown
        if serial in self._used or not hmac.compare_digest(signature, self._signature(serial, self._process)):
            return False
        self._used.add(serial)
        return True

    def _signature(self, serial: bytes, process: str) -> bytes:
        return hmac.new(self._secret, process.encode() + b"/" + serial, hashlib.sha256).hexdigest().encode()


class Keys:
    """With encryption: ZeroMQ's CURVE, on a key pair that everyone derives from the secret."""

    def __init__(self, secret: bytes) -> None:
        self._private = z85.encode(hmac.new(secret, b"curve", hashlib.sha256).digest())
        self._public = zmq.curve_public(self._private)

    def guard(self, inbox: zmq.Socket[bytes]) -> None:
        inbox.curve_server, inbox.curve_secretkey = True, self._private

    def present(self, pipe: zmq.Socket[bytes], process: str) -> None:
        pipe.curve_serverkey, pipe.curve_publickey, pipe.curve_secretkey = self._public, self._public, self._private

    def admits(self, mechanism: bytes, shown: Sequence[bytes]) -> bool:
        return mechanism == b"CURVE" and hmac.compare_digest(shown[0], z85.decode(self._public))


def for_job(secret: bytes, process: str) -> Tickets | Keys:
    return Keys(secret) if is_encrypted() else Tickets(secret, process)
