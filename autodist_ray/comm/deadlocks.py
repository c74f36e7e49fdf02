"""Proves that some replicas wait for each other for good, from what each endpoint says of itself. Pure.

The reports are made at different moments, so a wait counts only if every message that its peer had sent by the time of
the peer's report had been received. A slow link or a slow peer therefore never looks like a deadlock.
"""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Sequence


class Waits(enum.Enum):
    FOR_ANYONE = enum.auto()
    """A parameter server with nothing to do."""
    FOR_NOBODY = enum.auto()
    """A replica that has ended its part of the call."""


class Stall(NamedTuple):
    """An endpoint that will send nothing more until a message wakes it."""

    number: int
    name: str
    waits_for: int | Waits
    sent: Mapping[int, int]
    """How many messages it has sent so far, by peer."""
    received: Mapping[int, int]


def deadlocked(stalls: Sequence[Stall], replicas: Sequence[int]) -> list[Stall]:
    """The replicas that wait for a message which nobody can send."""
    stuck = {stall.number: stall for stall in stalls}

    def may_wake(stall: Stall) -> bool:
        if isinstance(stall.waits_for, int):
            senders: Sequence[int] = [stall.waits_for]
        else:
            senders = replicas if stall.waits_for is Waits.FOR_ANYONE else []
        return any(
            sender not in stuck or stuck[sender].sent.get(stall.number, 0) != stall.received.get(sender, 0)
            for sender in senders
        )

    while waking := [stall.number for stall in stuck.values() if may_wake(stall)]:
        for number in waking:
            del stuck[number]
    return [stall for stall in stuck.values() if isinstance(stall.waits_for, int)]
