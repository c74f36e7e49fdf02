"""The driver's direct lines to the engines of one run."""

from __future__ import annotations

from typing import Callable, Collection, Iterator, Mapping, Sequence, cast

import zmq
from ray import ObjectRef

from autodist_ray.comm.line import Address, Line
from autodist_ray.protocol.frames import Arguments, Result, Writer, read

_READABLE = int(zmq.POLLIN)


class Lines:
    """One to each host of a run. `keep` has a host hold on to some object references, in place of any earlier ones."""

    def __init__(
        self, addresses: Sequence[Address], secret: bytes, keep: Callable[[Mapping[int, list[ObjectRef]]], None]
    ) -> None:
        self._lines, self._keep = [Line(address, secret) for address in addresses], keep
        self._kept: dict[int, set[bytes]] = {}
        self._is_out = False

    def can_take(self) -> bool:
        """Not after a call that was given up, whose reply would be taken for the next one's."""
        return not self._is_out and all(line.is_up for line in self._lines)

    def send(self, method: str, by_host: Sequence[Arguments]) -> None:
        # Where batches are only described, all hosts get the same arguments, which are then pickled once.
        distinct = {tuple(map(id, arguments)): (Writer(), arguments) for arguments in by_host}
        pickled = {key: writer.frames((method, arguments)) for key, (writer, arguments) in distinct.items()}
        keys = [tuple(map(id, arguments)) for arguments in by_host]
        writers, messages = [distinct[key][0] for key in keys], [pickled[key] for key in keys]
        wanted = {index: {ref.binary() for ref in writer.refs} for index, writer in enumerate(writers)}
        if new := [index for index, refs in wanted.items() if not refs <= self._kept.get(index, set())]:
            self._keep({index: writers[index].refs for index in new})
            self._kept.update((index, wanted[index]) for index in new)
        self._is_out = True
        for line, frames in zip(self._lines, messages):
            line.send(frames)

    def replies(self, pending: Collection[int], timeout_s: float) -> Iterator[tuple[int, bool, Result]]:
        """Those that come first: the host, whether it has raised, and its result or its error."""
        sockets = [(self._lines[index].socket, _READABLE) for index in pending]
        ready = {id(socket) for socket, _ in zmq.zmq_poll(list(sockets), int(timeout_s * 1000))}
        for index in [index for index in pending if id(self._lines[index].socket) in ready]:
            has_raised, result = cast("tuple[bool, Result]", read(self._lines[index].receive(), {}))
            yield index, has_raised, result

    def end_call(self) -> None:
        self._is_out = False

    def broken(self, pending: Collection[int]) -> int | None:
        return next((index for index in pending if not self._lines[index].is_up), None)

    def release_refs(self) -> None:
        """So that the object store can free a finished call's arrays."""
        kept, self._kept = self._kept, {}
        if kept:
            self._keep({index: [] for index in kept})

    def close(self) -> None:
        for line in self._lines:
            line.close()
