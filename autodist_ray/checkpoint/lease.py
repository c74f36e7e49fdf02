"""Lets one process at a time hold a folder, on any storage.

An object store has no locks, but it lists a file as soon as that is written. So each process that wants the folder
writes a *claim*, and then looks for others' claims. Of two that come at once, at least one sees the other.

A claim's owner rewrites it every second. One that stays as it is for `SILENCE_S` is a dead process's, and is deleted.
No clocks are compared. On its own machine, a dead process is known at once.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil

from autodist_ray.checkpoint.storage import STORAGE_ERRORS, Folder
from autodist_ray.errors import CheckpointError

SILENCE_S = 20.0
_BEAT_S, _POLL_S = 1.0, 0.1
_CLAIM = re.compile(r"claim-[0-9a-f]{32}\.json")
_held_here: set[tuple[str, str]] = set()
"""The folder and the name of each claim of this process's."""


class _Claim(NamedTuple):
    host: str = "another machine"
    machine: str = ""
    """Equal for processes that number processes alike."""
    process: int = 0
    is_held: bool = False
    beats: int = 0


class Lease:
    """Making it takes the folder, or raises a `CheckpointError`. `check` before each write, and `close` at the end."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, f"claim-{uuid.uuid4().hex}.json"
        self._claim = _Claim(socket.gethostname(), _machine(), os.getpid())
        self._is_closed = threading.Event()
        self._beating = threading.Thread(target=self._beat, name="autodist-lease", daemon=True)
        self._writing = threading.Lock()
        _held_here.add((folder.path, self._name))
        try:
            self._write()
            self._beating.start()
            self._outlast_others()
            self.check()
            self._write(is_held=True)
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        """A process that was frozen for long may have been taken for dead."""
        if not self._folder.has(self._name):
            raise CheckpointError(f"Another run has taken over {self._folder.shown}, as this one gave no sign of life.")

    def close(self) -> None:
        if os.getpid() == self._claim.process:  # A fork of the script's may unwind through here too.
            self._is_closed.set()
            if self._beating.is_alive():
                self._beating.join()
            self._folder.discard(self._name)
            _held_here.discard((self._folder.path, self._name))

    def _outlast_others(self) -> None:
        """Returns when there is no other claim. Of live ones that do not hold the folder yet, the lowest name wins."""
        first_seen: dict[str, tuple[_Claim, float]] = {}
        while others := self._other_claims():
            for name, claim in others.items():
                first, since = first_seen.setdefault(name, (claim, time.monotonic()))
                if claim != first:
                    if claim.is_held or name < self._name:
                        raise CheckpointError(
                            f"{self._folder.shown} is in use by process {claim.process} on {claim.host}. "
                            "Wait for that run to end, or choose another folder."
                        )
                    first_seen[name] = claim, time.monotonic()
                elif self._is_dead(name, claim) or time.monotonic() - since > SILENCE_S:
                    self._folder.delete(name)
            time.sleep(_POLL_S)

    def _other_claims(self) -> dict[str, _Claim]:
        claims = {}
        for name in filter(_CLAIM.fullmatch, set(self._folder.names()) - {self._name}):
            try:
                claims[name] = _Claim(**json.loads(self._folder.read(name)))
            except FileNotFoundError:
                continue
            except (ValueError, TypeError):  # Damaged, so only its silence can tell.
                claims[name] = _Claim()
        return claims

    def _is_dead(self, name: str, claim: _Claim) -> bool:
        if not claim.machine or claim.machine != self._claim.machine:
            return False
        if claim.process == os.getpid():
            return (self._folder.path, name) not in _held_here
        try:
            return psutil.Process(claim.process).status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)

    def _beat(self) -> None:
        while not self._is_closed.wait(_BEAT_S):
            # If storage fails for a moment, the next beat may get through.
            with contextlib.suppress(*STORAGE_ERRORS):
                if not self._folder.has(self._name):
                    return
                self._write()

    def _write(self, is_held: bool = False) -> None:
        with self._writing:
            self._claim = self._claim._replace(is_held=self._claim.is_held or is_held, beats=self._claim.beats + 1)
            self._folder.replace(self._name, json.dumps(self._claim._asdict()).encode())


def _machine() -> str:
    """Containers share a kernel, but each numbers its own processes. Only Linux tells."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
