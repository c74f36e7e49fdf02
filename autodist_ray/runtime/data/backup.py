"""Copies the hashes of a replica's rows to where they outlive its process, until its call has returned them."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Iterator

import numpy as np

from autodist_ray.comm.tcp import Endpoint
from autodist_ray.comm.wire import MessageType, Tag
from autodist_ray.protocol.messages import RankMarks
from autodist_ray.protocol.position import Marks, merged

_TAG, _HEAD = Tag(MessageType.ROW_HASHES), 6


class Backup:
    """The copies go to `peer`, a replica on another host. With none, they go to a file that the next runner finds."""

    def __init__(self, endpoint: Endpoint, peer: int | None, secret: bytes) -> None:
        self._endpoint, self._peer, self._is_wanted = endpoint, peer, True
        self._file = Path(tempfile.gettempdir(), f"autodist_ray-{hashlib.sha256(secret).hexdigest()}-{endpoint.number}")

    def add(self, stream: int, marks: Marks) -> None:
        if not self._is_wanted:
            return
        head = self._endpoint.number, stream, marks.passes, marks.first, len(marks.sizes), len(marks.hashes)
        record = np.concatenate([head, marks.sizes, marks.hashes.view(np.int64)])
        if self._peer is not None:
            self._endpoint.send([self._peer], _TAG, [record])
            return
        with contextlib.suppress(OSError), self._file.open("ab") as file:  # A full disk must not end a sound run.
            file.write(record.tobytes())

    @contextlib.contextmanager
    def for_one_call(self, is_wanted: bool) -> Iterator[None]:
        """The driver has the hashes of earlier calls, and gets those of this one unless the process dies inside it."""
        self._is_wanted = is_wanted
        self._endpoint.take_arrived(_TAG)
        try:
            yield
        finally:
            if self._peer is None:
                self._file.unlink(missing_ok=True)

    def take(self) -> RankMarks:
        """What a replica that has died left here."""
        records = [message.arrays[0] for message in self._endpoint.take_arrived(_TAG)]
        with contextlib.suppress(OSError):
            records.append(np.fromfile(self._file, np.int64))
            self._file.unlink()
        found: dict[int, dict[int, list[Marks]]] = defaultdict(lambda: defaultdict(list))
        for numbers in records:
            while len(numbers) > _HEAD and len(numbers) >= _HEAD + numbers[4] + numbers[5]:
                rank, stream, passes, first, batches, rows = numbers[:_HEAD].tolist()
                _, sizes, hashes, numbers = np.split(numbers, np.cumsum([_HEAD, batches, rows]))
                found[rank][stream].append(Marks(passes, first, sizes, hashes.view(np.uint64)))
        return {rank: {stream: merged(own) for stream, own in streams.items()} for rank, streams in found.items()}
