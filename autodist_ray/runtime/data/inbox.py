"""Takes in a host's shares of a chunk, as they come with its call, or ahead of it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Callable, Sequence

import ray

from autodist_ray.payload.shares import Shares, Stored
from autodist_ray.protocol.messages import Payload
from autodist_ray.runtime.data.shares import ReplicaShares

# The chunk that is about to run, and the one after it.
_MOST_EXPECTED = 2


class Inbox:
    """`sources_of` gives a source for each replica of the host."""

    def __init__(self, sources_of: Callable[[Shares], Sequence[ReplicaShares]]) -> None:
        self._sources_of = sources_of
        self._expected: OrderedDict[bytes, Sequence[ReplicaShares]] = OrderedDict()
        self._taken: bytes | None = None
        self._lock = threading.Lock()

    def expect(self, ref: ray.ObjectRef) -> None:
        shares = ray.get(ref)
        with self._lock:
            if ref.binary() == self._taken:  # The call has overtaken the notice.
                return
            sources = self._expected[ref.binary()] = self._sources_of(shares)
            while len(self._expected) > _MOST_EXPECTED:
                self._expected.popitem(last=False)
            for source in sources:
                source.begin()

    def take(self, payload: Payload) -> Sequence[ReplicaShares]:
        if not isinstance(payload, Stored):
            assert isinstance(payload, Shares)
            return self._sources_of(payload)
        with self._lock:
            self._taken = payload.ref.binary()
            expected = self._expected.pop(payload.ref.binary(), None)
        return expected or self._sources_of(ray.get(payload.ref))
